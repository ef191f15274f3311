// The thin interface to CUTLASS's grouped product. cuBLASLt has none whose summed length differs by group.
#pragma once

#include <cstdint>

namespace lathe {

struct OuterSize {
    int m, n, k;
};

// y[m, n] += factor x a[k, m]ᵀ b[k, n] for each group. The lists are on the device. a and b hold 16-bit floats, with m
// and n multiples of 8; y holds fp32.
struct OuterProducts {
    int count;
    bool fp16;
    float factor;
    OuterSize* sizes;
    void **a, **b;
    float** y;
    int64_t *m, *n;
};

void add_outer_products(const OuterProducts& products, void* stream);

// The same for bf16 on sm_90, in a build that defines LATHE_HOPPER. The workspace holds each SM's descriptors of the
// operands.
inline constexpr int64_t hopper_workspace = int64_t{256} << 10U;
void add_outer_products_on_hopper(const OuterProducts& products, void* workspace, void* stream);
// It makes those descriptors through the driver, and CUTLASS would crash on one that lacks the call.
bool driver_has_tensor_maps();

}  // namespace lathe
