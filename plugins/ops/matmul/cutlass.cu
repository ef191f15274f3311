// CUTLASS's grouped matmul for Ampere, which runs on every later GPU too.
#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_grouped.h>
#include <cutlass/gemm/kernel/default_gemm_grouped.h>

#include <lathe/error.hpp>

#include "cutlass.hpp"

namespace lathe {
namespace {

using cutlass::gemm::GemmCoord;
using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

constexpr auto as_is = cutlass::ComplexTransform::kNone;
constexpr int access = 8, stages = 4;
using Epilogue = cutlass::epilogue::thread::LinearCombination<float, 4, float, float>;

// Each tile of a result belongs to one block, so the bits do not depend on the schedule.
template <class Element>
using Grouped = cutlass::gemm::device::GemmGrouped<typename cutlass::gemm::kernel::DefaultGemmGrouped<
    Element, ColumnMajor, as_is, access, Element, RowMajor, as_is, access, float, RowMajor, float,
    cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, GemmShape<128, 128, 32>, GemmShape<64, 64, 32>,
    GemmShape<16, 8, 16>, Epilogue, cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, stages,
    cutlass::gemm::kernel::GroupScheduleMode::kDeviceOnly>::GemmKernel>;

static_assert(sizeof(OuterSize) == sizeof(GemmCoord));

template <class Element>
void run(const OuterProducts& products, cudaStream_t stream) {
    static const int blocks = Grouped<Element>::sufficient();
    const typename Grouped<Element>::Arguments arguments(
        reinterpret_cast<GemmCoord*>(products.sizes), products.count, blocks, Epilogue::Params(products.factor, 1.F),
        reinterpret_cast<Element**>(products.a), reinterpret_cast<Element**>(products.b), products.y, products.y,
        products.m, products.n, products.n, products.n);
    const cutlass::Status status = Grouped<Element>()(arguments, nullptr, stream);
    if (blocks == 0 || status != cutlass::Status::kSuccess)
        throw Error(text("CUTLASS could not run a grouped product: ", cutlassGetStatusString(status)));
}

}  // namespace

void add_outer_products(const OuterProducts& products, void* stream) {
    (products.fp16 ? run<cutlass::half_t> : run<cutlass::bfloat16_t>)(products, static_cast<cudaStream_t>(stream));
}

}  // namespace lathe
