# A project of its own, since libFuzzer comes with Clang. scripts/fuzz builds and runs it.
cmake_minimum_required(VERSION 3.22)
project(LatheFuzzers LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
get_filename_component(root ../.. ABSOLUTE)
find_package(fmt REQUIRED)
find_package(tomlplusplus REQUIRED)
find_package(ZLIB REQUIRED)

include_directories(${root}/sdk/include ${root}/host ${root}/plugins)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_compile_options(-O1 -gline-tables-only -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)

set(parsers host/config/parse.cpp host/config/setting.cpp host/store/files.cpp host/store/safetensors.cpp
            plugins/data/megatron/indexed.cpp)
foreach(file compression content files hashing manifest npy stage token_layout windows)
  list(APPEND parsers plugins/data/${file}.cpp)
endforeach()
foreach(file fasta items pack parse rows stockholm)
  list(APPEND parsers plugins/data/msa/${file}.cpp)
endforeach()
list(TRANSFORM parsers PREPEND ${root}/)
add_library(parsers STATIC ${parsers} harness.cpp)
target_link_libraries(parsers PUBLIC fmt::fmt tomlplusplus::tomlplusplus xxhash ZLIB::ZLIB bz2 lzma zstd)
# The sanitizer cannot see a read just past a mapped file.
set_source_files_properties(${root}/plugins/data/files.cpp PROPERTIES COMPILE_DEFINITIONS
                            "mmap=map_to_heap;munmap=unmap_from_heap;madvise=advise_nothing")

foreach(fuzzer alignments megatron overrides safetensors tokens)
  add_executable(${fuzzer} ${fuzzer}.cpp)
  target_link_libraries(${fuzzer} PRIVATE parsers)
endforeach()
target_sources(tokens PRIVATE ${root}/plugins/data/tokens.cpp)
