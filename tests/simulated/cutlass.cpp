// Plain loops in place of the CUTLASS wrapper, with its limits.
#include "../../plugins/ops/matmul/cutlass.hpp"

#include "halves.hpp"
#include "runtime.hpp"

namespace lathe {
namespace {

void add_one(const OuterProducts& products, int group) {
    const OuterSize size = products.sizes[group];
    if (size.m > 0 && size.k == 0) simulated::fault("CUTLASS was given a summed length of 0");
    const auto *a = static_cast<const uint16_t*>(products.a[group]),
               *b = static_cast<const uint16_t*>(products.b[group]);
    if (reinterpret_cast<uintptr_t>(a) % 16 != 0 || reinterpret_cast<uintptr_t>(b) % 16 != 0 ||
        products.m[group] % 8 != 0 || products.n[group] % 8 != 0)
        simulated::fault("CUTLASS was given rows that are not aligned");
    for (int64_t row = 0; row < size.m; ++row) {
        for (int64_t column = 0; column < size.n; ++column) {
            float total = 0;
            for (int64_t i = 0; i < size.k; ++i) {
                total += simulated::from_half(a[i * products.m[group] + row], products.fp16) *
                         simulated::from_half(b[i * products.n[group] + column], products.fp16);
            }
            products.y[group][row * products.n[group] + column] += products.factor * total;
        }
    }
}

}  // namespace

void add_outer_products(const OuterProducts& products, void* stream) {
    simulated::enqueue_kernel(static_cast<cudaStream_t>(stream), [products] {
        for (int group = 0; group < products.count; ++group) add_one(products, group);
    });
}

}  // namespace lathe
