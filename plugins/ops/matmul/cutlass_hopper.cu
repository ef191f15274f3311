// CUTLASS's grouped matmul on Hopper's own instructions, which exist only in code for sm_90a.
#include <cutlass/cutlass.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
// After the kernel's headers, on which it relies.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <lathe/error.hpp>

#include "cutlass.hpp"

namespace lathe {
namespace {

using cutlass::arch::OpClassTensorOp;
using cutlass::arch::Sm90;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

using Problem = cute::Shape<int, int, int>;
using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;

// Each tile of a result belongs to one block, so the bits do not depend on the schedule. The epilogue must depend on a
// template parameter, or nvcc 13.0 hands the host compiler a type that it cannot read.
template <class Element, int tile_columns = 128>
struct Grouped {
    using Tile = cute::Shape<cute::_128, cute::Int<tile_columns>, cute::_64>;
    using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
        Sm90, OpClassTensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float, float,
        RowMajor*, 4, float, RowMajor*, 4, cutlass::epilogue::PtrArrayTmaWarpSpecializedPingpong,
        cutlass::epilogue::fusion::LinearCombination<float, float>>::CollectiveOp;
    using Stages = cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>;
    using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
        Sm90, OpClassTensorOp, Element, ColumnMajor*, 8, Element, RowMajor*, 8, float, Tile, Cluster, Stages,
        cutlass::gemm::KernelPtrArrayTmaWarpSpecializedPingpong>::CollectiveOp;
    using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Problem>, Mainloop, Epilogue>;
    using Matmul = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
};

// A stride has one entry that is not a constant: the leading dimension.
template <class Stride>
Stride* as_strides(int64_t* leading) {
    static_assert(sizeof(Stride) == sizeof(int64_t));
    return reinterpret_cast<Stride*>(leading);
}

template <class Element>
void run(const OuterProducts& products, void* workspace, cudaStream_t stream) {
    using Kernel = typename Grouped<Element>::Kernel;
    using Matmul = typename Grouped<Element>::Matmul;
    static_assert(sizeof(OuterSize) == sizeof(Problem));
    cutlass::KernelHardwareInfo gpu;
    cudaGetDevice(&gpu.device_id);
    gpu.sm_count = cutlass::KernelHardwareInfo::query_device_multiprocessor_count(gpu.device_id);
    auto* const y_strides = as_strides<typename Kernel::InternalStrideD>(products.n);
    typename Matmul::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGrouped,
                                         {products.count, reinterpret_cast<Problem*>(products.sizes), nullptr},
                                         {const_cast<const Element**>(reinterpret_cast<Element**>(products.a)),
                                          as_strides<typename Kernel::InternalStrideA>(products.m),
                                          const_cast<const Element**>(reinterpret_cast<Element**>(products.b)),
                                          as_strides<typename Kernel::InternalStrideB>(products.n)},
                                         {{}, const_cast<const float**>(products.y), y_strides, products.y, y_strides},
                                         gpu};
    arguments.epilogue.thread.alpha = products.factor;
    arguments.epilogue.thread.beta = 1;
    if (static_cast<int64_t>(Matmul::get_workspace_size(arguments)) > hopper_workspace)
        throw Error("CUTLASS wants more workspace than was planned");
    const cutlass::Status status = Matmul().run(arguments, workspace, stream);
    if (status != cutlass::Status::kSuccess)
        throw Error(text("CUTLASS could not run a grouped product: ", cutlassGetStatusString(status)));
}

}  // namespace

void add_outer_products_on_hopper(const OuterProducts& products, void* workspace, void* stream) {
    run<cutlass::bfloat16_t>(products, workspace, static_cast<cudaStream_t>(stream));
}

bool driver_has_tensor_maps() {
    static const bool found = [] {
        void* function = nullptr;
        if (cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault) !=
            cudaSuccess)
            cudaGetLastError();
        return function != nullptr;
    }();
    return found;
}

}  // namespace lathe
