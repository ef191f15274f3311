// What moving one query or key does to <g, attention>. A probe shifts the score of query t and key j by ±z, which
// multiplies their weight P by 1 + expm1(±z). "Pull" is P A, with A = g_t . (v_j - o_t).
#pragma once

#include <lathe/numbers.hpp>

namespace lathe::zbp {

// expm1(±z) is even ± odd. Kept apart, both signs share the work, and a small z loses no digits.
struct Growth {
    float odd;   // sinh z
    float even;  // cosh z - 1
};

inline constexpr float largest_small_square = 0.25F;

// `small` promises that z * z is at most largest_small_square.
template <bool small>
LATHE_HOST_DEVICE inline Growth growth(float z) {
    const float square = z * z;
    const Growth series{z + z * square * (1.F / 6 + square * (1.F / 120 + square * (1.F / 5040))),
                        square * (0.5F + square * (1.F / 24 + square * (1.F / 720)))};
    if constexpr (small) {
        return series;
    } else {
        const float up = 0.5F * fast_exp(z), down = 0.5F * fast_exp(-z);
        const bool near = square <= largest_small_square;
        return {near ? series.odd : up - down, near ? series.even : up + down - 1};
    }
}

// A query's slope times its step, from the sums over its keys of each part of the growth times the pull and the weight.
LATHE_HOST_DEVICE inline float query_change(Growth pulled, Growth weighted, bool central) {
    const float above = (pulled.even + pulled.odd) / (1 + weighted.even + weighted.odd);
    const float below = (pulled.even - pulled.odd) / (1 + weighted.even - weighted.odd);
    return central ? (above - below) / 2 : above;
}

// One query's part of a key's slope times its step. The central form is the two signs over one denominator.
template <bool central>
LATHE_HOST_DEVICE inline float key_change(Growth growth, float weight, float pull) {
    const float both = growth.even + growth.odd;
    const float numerator = pull * (central ? growth.odd : both);
    const float denominator = 1 + weight * (central ? (2 - 2 * weight) * growth.even : both);
#ifdef __CUDA_ARCH__
    return numerator * fast_reciprocal(denominator);
#else
    return numerator / denominator;
#endif
}

}  // namespace lathe::zbp
