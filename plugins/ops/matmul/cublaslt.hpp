// The thin interface to cuBLASLt, in row-major terms.
#pragma once

#include <cublasLt.h>

#include <lathe/signature.hpp>
#include <memory>
#include <optional>

namespace lathe {

inline constexpr int64_t cublaslt_workspace = int64_t{32} << 20U;

struct StoredMatrix {
    DType dtype;
    int64_t rows, columns, leading;
    bool transposed = false;
    cublasLtMatmulMatrixScale_t scaling = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
    int64_t stride = rows * columns;  // from one matrix of a batch to the next
};

struct ProductShape {
    StoredMatrix a, b, y;
    float alpha;
    int64_t batch = 1;
    bool pointer_arrays = false;  // a, b and y are lists of the batch's addresses, on the device
};

struct ProductOperands {
    const void *a, *b;
    void* y;
    const void *a_scale = nullptr, *b_scale = nullptr, *addend = nullptr, *bias = nullptr;
};

// Why the card's FP8 tensor cores cannot take a product; empty if they can.
std::string fp8_refusal(const ProductShape& shape, const Record& settings);
std::string cublaslt_path(const Signature& call);

class Product {
public:
    Product(const ProductShape& shape, const Signature& call);

    bool has_algorithm() const;

    // The algorithm is chosen at the first launch, which is never recorded, because it can depend on the scales.
    void operator()(const ProductOperands& operands, void* workspace, void* stream);

private:
    using Layout = std::shared_ptr<cublasLtMatrixLayoutOpaque_t>;

    template <class T>
    void describe(cublasLtMatmulDescAttributes_t attribute, const T& value);
    Layout layout(const StoredMatrix& matrix) const;
    std::vector<cublasLtMatmulHeuristicResult_t> candidates(int wanted) const;
    cublasLtMatmulAlgo_t choose(ProductOperands operands, void* workspace, void* stream) const;
    void multiply(const ProductOperands& operands, const cublasLtMatmulAlgo_t& algorithm, void* workspace,
                  void* stream) const;

    ProductShape shape_;
    bool autotune_;
    uint32_t alignment_ = 16;
    std::shared_ptr<cublasLtMatmulDescOpaque_t> description_;
    Layout a_, b_, y_;
    std::optional<cublasLtMatmulAlgo_t> algorithm_;
};

}  // namespace lathe
