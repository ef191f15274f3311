find_plain_library(dnnl oneapi/dnnl/dnnl.h) # its CMake package needs the OpenCL headers

if(CMAKE_CUDA_COMPILER_LOADED)
  find_library(CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 HINTS ${CUDAToolkit_LIBRARY_DIR} ${LATHE_TOOLS}/cudnn/nvidia/cudnn/lib)
  find_path(CUDNN_INCLUDE cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${LATHE_TOOLS}/cudnn/nvidia/cudnn/include)
  find_path(CUDNN_FRONTEND_INCLUDE cudnn_frontend.h HINTS ${LATHE_TOOLS}/cudnn-frontend/include)
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${CUDAToolkit_LIBRARY_DIR} ${LATHE_TOOLS}/nccl/nvidia/nccl/lib)
  find_path(NCCL_INCLUDE nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${LATHE_TOOLS}/nccl/nvidia/nccl/include)
  find_path(CUTLASS_INCLUDE cutlass/cutlass.h HINTS ${LATHE_TOOLS}/cutlass/cutlass_library/source/include)
  foreach(needed CUDNN_LIBRARY CUDNN_INCLUDE CUDNN_FRONTEND_INCLUDE NCCL_LIBRARY NCCL_INCLUDE CUTLASS_INCLUDE)
    if(NOT ${needed})
      message(FATAL_ERROR "The CUDA build lacks ${needed}. Run scripts/setup, or set LATHE_CUDA=OFF.")
    endif()
  endforeach()
  get_filename_component(cudnn_folder ${CUDNN_LIBRARY} DIRECTORY)
  get_filename_component(nccl_folder ${NCCL_LIBRARY} DIRECTORY)
  add_library(cutlass INTERFACE)
  target_include_directories(cutlass SYSTEM INTERFACE ${CUTLASS_INCLUDE})
  add_library(cudnn INTERFACE)
  target_include_directories(cudnn SYSTEM INTERFACE ${CUDNN_INCLUDE} ${CUDNN_FRONTEND_INCLUDE})
  target_compile_definitions(cudnn INTERFACE CUDNN_FRONTEND_SKIP_JSON_LIB)
  target_link_libraries(cudnn INTERFACE ${CUDNN_LIBRARY} CUDA::nvrtc)
endif()

add_custom_target(cpu_only) # all that a machine without a GPU needs
add_dependencies(cpu_only lathe)

function(builtin name)
  lathe_add_plugin(${name} DIRECTORY "${LATHE_PLUGIN_DIRECTORY}" ${ARGN})
  if(TARGET ${name})
    add_dependencies(cpu_only ${name})
    install_binary(${name} lib/lathe)
  endif()
  if(TARGET ${name}-cuda)
    install_binary(${name}-cuda lib/lathe ${cudnn_folder} ${nccl_folder})
  endif()
endfunction()

builtin(device SOURCES devices/cpu/cpu.cpp CUDA devices/cuda/cuda.cpp)

find_library(GLOO_LIBRARY gloo)
if(GLOO_LIBRARY)
  builtin(gloo SOURCES collectives/gloo.cpp LIBRARIES ${GLOO_LIBRARY})
else()
  message(WARNING "Gloo was not found: a run on the CPU will have one rank")
endif()
if(CMAKE_CUDA_COMPILER_LOADED)
  builtin(nccl CUDA collectives/nccl.cpp CUDA_LIBRARIES ${NCCL_LIBRARY})
  target_include_directories(nccl-cuda SYSTEM PRIVATE ${NCCL_INCLUDE})
endif()

foreach(family activation bias layout loss norm packing pointwise random reduce rotation)
  builtin(${family} SOURCES ops/${family}/ops.cpp KERNELS ops/${family}/kernels.cpp)
endforeach()
builtin(fp8 SOURCES ops/fp8/ops.cpp KERNELS ops/fp8/kernels.cpp ops/fp8/rescale.cpp)
builtin(embedding SOURCES ops/embedding/ops.cpp KERNELS ops/embedding/kernels.cpp CUDA ops/embedding/sort.cu)
builtin(matmul SOURCES ops/matmul/ops.cpp ops/matmul/cpu.cpp ops/matmul/grouped_ops.cpp ops/matmul/grouped_cpu.cpp
        ops/matmul/axial/ops.cpp KERNELS ops/matmul/axial/attention.cpp LIBRARIES dnnl
        CUDA ops/matmul/cublaslt.cpp ops/matmul/cuda.cu ops/matmul/cutlass.cu ops/matmul/grouped_cuda.cu
        CUDA_LIBRARIES CUDA::cublasLt cutlass)
if(TARGET matmul-cuda AND CMAKE_CUDA_ARCHITECTURES MATCHES "90|all" AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.5)
  add_library(cutlass_hopper OBJECT ops/matmul/cutlass_hopper.cu)
  target_link_libraries(cutlass_hopper PRIVATE lathe::sdk cutlass)
  target_compile_options(cutlass_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr)
  target_compile_definitions(cutlass_hopper PRIVATE NDEBUG) # an assertion would serialise its tensor-core instructions
  set_target_properties(cutlass_hopper PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden
                                                  POSITION_INDEPENDENT_CODE ON)
  target_sources(matmul-cuda PRIVATE $<TARGET_OBJECTS:cutlass_hopper>)
  target_compile_definitions(matmul-cuda PRIVATE LATHE_HOPPER)
endif()
builtin(experts SOURCES ops/experts/ops.cpp KERNELS ops/experts/all_to_all.cpp ops/experts/kernels.cpp)
foreach(family selection sinusoids)
  builtin(${family} SOURCES ops/${family}/ops.cpp KERNELS ops/${family}/kernels.cpp)
endforeach()
builtin(routing SOURCES ops/routing/ops.cpp routers/sinkhorn.cpp routers/top_k.cpp
        KERNELS ops/routing/kernels.cpp ops/routing/load.cpp ops/routing/sinkhorn.cpp)
builtin(attention SOURCES ops/attention/ops.cpp ops/attention/cpu.cpp KERNELS ops/attention/masks.cpp ops/attention/softmax.cpp
        CUDA ops/attention/cuda.cpp ops/attention/cudnn.cpp CUDA_LIBRARIES cudnn)
set_source_files_properties(ops/matmul/cpu.cpp ops/matmul/grouped_cpu.cpp ops/attention/cpu.cpp
                            PROPERTIES COMPILE_OPTIONS "${LATHE_KERNEL_OPTIONS}")

builtin(msa_transformer SOURCES models/msa_transformer.cpp)
builtin(llama SOURCES models/llama.cpp)
builtin(gpt SOURCES models/gpt.cpp)
builtin(crammed_bert SOURCES models/crammed_bert.cpp)
builtin(masked SOURCES objectives/masked.cpp LIBRARIES nlohmann_json::nlohmann_json)
builtin(quantizers SOURCES quantizers/fp8.cpp quantizers/none.cpp KERNELS quantizers/mxfp4.cpp)
builtin(catalogue SOURCES quantizers/learned.cpp quantizers/rows.cpp quantizers/surrogates.cpp
        KERNELS quantizers/learned_kernels.cpp quantizers/rows_kernel.cpp quantizers/surrogates_kernels.cpp)
builtin(custom SOURCES quantizers/custom.cpp KERNELS quantizers/custom_kernels.cpp)
builtin(schemes SOURCES backward/fp8.cpp backward/quartet.cpp backward/recompute.cpp)
builtin(zbp SOURCES backward/zbp/branch.cpp backward/zbp/estimates.cpp backward/zbp/ops.cpp backward/zbp/scheme.cpp
        KERNELS backward/zbp/activation_kernels.cpp backward/zbp/attention_kernel.cpp backward/zbp/probe_kernels.cpp
        LIBRARIES dnnl)
builtin(weight_probes SOURCES backward/weight_probes/schemes.cpp KERNELS backward/weight_probes/kernels.cpp)
find_package(ZLIB REQUIRED)
find_plain_library(bz2 bzlib.h)
find_plain_library(lzma lzma.h)
find_plain_library(zstd zstd.h)
add_library(compression STATIC data/compression.cpp)
target_link_libraries(compression PUBLIC lathe::sdk PRIVATE ZLIB::ZLIB bz2 lzma zstd)
add_library(data_files STATIC data/content.cpp data/files.cpp data/hashing.cpp data/stage.cpp)
set_source_files_properties(data/hashing.cpp PROPERTIES COMPILE_OPTIONS -O3)
set_target_properties(compression data_files PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_link_libraries(data_files PUBLIC lathe::sdk xxhash)
builtin(data SOURCES data/windows.cpp data/text.cpp data/tokens.cpp data/manifest.cpp data/npy.cpp data/token_layout.cpp
        LIBRARIES compression data_files nlohmann_json::nlohmann_json)
set(megatron_sources blend.cpp cache.cpp claim.cpp indexed.cpp megatron.cpp order.cpp split.cpp table.cpp tokenizer.cpp)
list(TRANSFORM megatron_sources PREPEND data/megatron/)
builtin(megatron SOURCES ${megatron_sources} LIBRARIES data_files nlohmann_json::nlohmann_json)
set_source_files_properties(data/megatron/blend.cpp data/megatron/order.cpp PROPERTIES COMPILE_OPTIONS -O3)
# What needs no host, so that tests can call it.
add_library(proteins STATIC data/msa/fasta.cpp data/msa/parse.cpp data/msa/rows.cpp
            data/msa/sample.cpp data/msa/stockholm.cpp evaluators/contacts/maps.cpp evaluators/contacts/precision.cpp
            evaluators/contacts/regression.cpp evaluators/contacts/structure.cpp)
set_target_properties(proteins PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_include_directories(proteins INTERFACE .)
target_compile_options(proteins PRIVATE -O3)
target_link_libraries(proteins PUBLIC lathe::sdk PRIVATE compression)
builtin(msa SOURCES data/megatron/indexed.cpp data/megatron/split.cpp data/msa/corpus.cpp
        data/msa/find.cpp data/msa/items.cpp data/msa/msa.cpp data/msa/pack.cpp evaluators/contacts/contacts.cpp
        evaluators/contacts/map_file.cpp evaluators/contacts/protein.cpp
        LIBRARIES proteins data_files nlohmann_json::nlohmann_json)
builtin(optimizers SOURCES optimizers/adamw.cpp optimizers/muon.cpp optimizers/sgd.cpp KERNELS optimizers/kernels.cpp)
builtin(schedules SOURCES schedules/cramming.cpp schedules/schedules.cpp)
builtin(loggers SOURCES loggers/console.cpp loggers/csv.cpp loggers/metrics.cpp loggers/tensorboard.cpp
        loggers/wandb.cpp LIBRARIES Boost::headers nlohmann_json::nlohmann_json)
builtin(sample SOURCES evaluators/sample.cpp)
builtin(tensor_stats SOURCES evaluators/tensor_stats.cpp KERNELS evaluators/tensor_stats_kernel.cpp)
