// Products through cuBLASLt. It is column-major, so it is asked for yᵀ = bᵀ aᵀ: its A is our b, and its B our a.
#include <cublasLt.h>

#include <chrono>
#include <lathe/kernel/call.hpp>
#include <lathe/kernel/cuda_status.hpp>
#include <optional>

#include "shape.hpp"

namespace lathe {
namespace {

constexpr size_t workspace_bytes = size_t{32} << 20U;
constexpr int autotune_candidates = 8;

void check(cublasStatus_t status, const char* doing) {
    if (status != CUBLAS_STATUS_SUCCESS) {
        throw Error(text("cuBLASLt failed while ", doing, ": ", cublasLtGetStatusString(status)));
    }
}

// Never destroyed: CUDA may be gone by the time static destructors run.
cublasLtHandle_t handle() {
    static cublasLtHandle_t shared = [] {
        cublasLtHandle_t created = nullptr;
        check(cublasLtCreate(&created), "starting");
        return created;
    }();
    return shared;
}

cudaDataType_t library_type(DType dtype) {
    switch (dtype) {
        case f32:
            return CUDA_R_32F;
        case bf16:
            return CUDA_R_16BF;
        case f8_e4m3:
            return CUDA_R_8F_E4M3;
        default:
            return CUDA_R_8F_E5M2;
    }
}

// Why the card's FP8 tensor cores cannot take a product; empty if they can.
std::string fp8_refusal(const Signature& call) {
    const MatmulShape shape(call);
    if (!call.settings.get<bool>("fp8_products")) return "FP8 products need sm_89";
    if (shape.transpose_a || !shape.transpose_b || shape.batch > 1) return "FP8 products sum over the last axes alone";
    if (call.input(a_input).dtype == f8_e5m2 && call.input(b_input).dtype == f8_e5m2) return "there is no E5M2 x E5M2";
    if (shape.m % 16 != 0 || shape.n % 16 != 0 || shape.k % 16 != 0) return "FP8 sizes must be multiples of 16";
    return {};
}

Survey survey_matmul(const Signature& call) {
    const DType dtype = call.input(a_input).dtype;
    if (is_fp8(dtype)) return {workspace_bytes, "cuBLASLt on FP8 tensor cores", fp8_refusal(call)};
    return {workspace_bytes, text("cuBLASLt in ", dtype == bf16 ? "bf16" : call.get<bool>("tf32") ? "tf32" : "fp32")};
}

class Product {
public:
    explicit Product(const Signature& call) : shape_(call), autotune_(call.settings.get<bool>("autotune")) {
        cublasLtMatmulDesc_t description = nullptr;
        const cublasComputeType_t compute = call.get<bool>("tf32") && call.input(a_input).dtype == f32
                                                ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                : CUBLAS_COMPUTE_32F;
        check(cublasLtMatmulDescCreate(&description, compute, CUDA_R_32F), "describing a product");
        description_.reset(description, cublasLtMatmulDescDestroy);
        describe(CUBLASLT_MATMUL_DESC_TRANSA, shape_.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
        describe(CUBLASLT_MATMUL_DESC_TRANSB, shape_.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
        a_ = layout(call.input(a_input).dtype, shape_.a_columns, shape_.m * shape_.k);
        b_ = layout(call.input(b_input).dtype, shape_.b_columns, shape_.k * shape_.n);
        y_ = layout(call.outputs[0].dtype, shape_.n, shape_.m * shape_.n);
        for (const Type& type : {call.input(a_input), call.input(b_input), call.outputs[0]}) {
            // The heuristic does not look at the distance between the matrices of a batch.
            while (shape_.batch > 1 && type.bytes() / shape_.batch % alignment_ != 0) alignment_ /= 2;
        }
    }

    // The algorithm is chosen at the first launch, which is never recorded, because it can depend on the scales.
    void operator()(const Call& call) {
        if (call.in(b_scale_input)) describe(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, call.in(b_scale_input).data);
        if (call.in(a_scale_input)) describe(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, call.in(a_scale_input).data);
        if (!algorithm_) algorithm_ = choose(call);
        multiply(call, *algorithm_, call.out(0).data);
    }

private:
    using Layout = std::shared_ptr<cublasLtMatrixLayoutOpaque_t>;

    template <class T>
    void describe(cublasLtMatmulDescAttributes_t attribute, const T& value) {
        check(cublasLtMatmulDescSetAttribute(description_.get(), attribute, &value, sizeof(T)), "describing a product");
    }

    Layout layout(DType dtype, int64_t columns, int64_t size) const {
        cublasLtMatrixLayout_t created = nullptr;
        check(cublasLtMatrixLayoutCreate(&created, library_type(dtype), columns, size / columns, columns),
              "describing a matrix");
        Layout owned(created, cublasLtMatrixLayoutDestroy);
        if (shape_.batch == 1) return owned;
        const auto batch = static_cast<int32_t>(shape_.batch);
        check(cublasLtMatrixLayoutSetAttribute(created, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch, sizeof batch),
              "describing a batch");
        check(
            cublasLtMatrixLayoutSetAttribute(created, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &size, sizeof size),
            "describing a batch");
        return owned;
    }

    std::vector<cublasLtMatmulHeuristicResult_t> candidates(int wanted) const {
        cublasLtMatmulPreference_t preference = nullptr;
        check(cublasLtMatmulPreferenceCreate(&preference), "choosing an algorithm");
        const std::shared_ptr<cublasLtMatmulPreferenceOpaque_t> owner(preference, cublasLtMatmulPreferenceDestroy);
        const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
            check(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value),
                  "choosing an algorithm");
        };
        prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_bytes});
        // A split sum must be finished in fp32 and in a fixed order.
        prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
        for (const auto matrix :
             {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
              CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
            prefer(matrix, alignment_);
        }
        std::vector<cublasLtMatmulHeuristicResult_t> found(wanted);
        int count = 0;
        check(cublasLtMatmulAlgoGetHeuristic(handle(), description_.get(), b_.get(), a_.get(), y_.get(), y_.get(),
                                             preference, wanted, found.data(), &count),
              "choosing an algorithm");
        if (count == 0) throw Error(text("cuBLASLt has no algorithm for ", shape_.m, " x ", shape_.n, " x ", shape_.k));
        found.resize(count);
        return found;
    }

    cublasLtMatmulAlgo_t choose(const Call& call) const {
        const auto found = candidates(autotune_ ? autotune_candidates : 1);
        if (found.size() == 1) return found[0].algo;
        // Trials must not add to the addend.
        void* trial = call.out(0).data;
        std::shared_ptr<void> aside;
        if (trial == call.in(addend_input).data) {
            cuda::check(cudaMalloc(&trial, call.signature.outputs[0].bytes()), "making room for train.autotune");
            aside.reset(trial, cudaFree);
        }
        std::vector<std::chrono::steady_clock::duration> times;
        for (const cublasLtMatmulHeuristicResult_t& candidate : found) {
            const auto finish = [&](int repeats) {
                for (int i = 0; i < repeats; ++i) multiply(call, candidate.algo, trial);
                cuda::check(cudaStreamSynchronize(static_cast<cudaStream_t>(call.stream())), "timing a product");
                return std::chrono::steady_clock::now();
            };
            const auto warm = finish(1);
            times.push_back(finish(5) - warm);
        }
        return found[std::min_element(times.begin(), times.end()) - times.begin()].algo;
    }

    void multiply(const Call& call, const cublasLtMatmulAlgo_t& algorithm, void* y) const {
        const Array addend = call.in(addend_input);
        const float beta = addend ? 1 : 0;
        check(cublasLtMatmul(handle(), description_.get(), &shape_.alpha, call.in(b_input).data, b_.get(),
                             call.in(a_input).data, a_.get(), &beta, addend ? addend.data : y, y_.get(), y, y_.get(),
                             &algorithm, call.workspace<void>(), workspace_bytes,
                             static_cast<cudaStream_t>(call.stream())),
              "multiplying");
    }

    MatmulShape shape_;
    bool autotune_;
    uint32_t alignment_ = 16;
    std::shared_ptr<cublasLtMatmulDescOpaque_t> description_;
    Layout a_, b_, y_;
    std::optional<cublasLtMatmulAlgo_t> algorithm_;
};

LATHE_PLUGIN(kernel({.op = "matmul", .survey = survey_matmul, .prepare = [](const Signature& call) {
                         return Launch(Product(call));
                     }}));

}  // namespace
}  // namespace lathe
