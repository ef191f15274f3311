// Number formats and rounding, without branches, so that loops over them vectorise.
#pragma once

#include <cmath>
#include <cstdint>
#include <lathe/portable.hpp>

namespace lathe {

LATHE_HOST_DEVICE inline uint32_t to_bits(float value) {
#ifdef __CUDA_ARCH__
    return __float_as_uint(value);
#else
    return __builtin_bit_cast(uint32_t, value);
#endif
}

LATHE_HOST_DEVICE inline float from_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
    return __uint_as_float(bits);
#else
    return __builtin_bit_cast(float, bits);
#endif
}

// Each returns `b` when either is NaN.
template <class T>
LATHE_HOST_DEVICE constexpr T larger(T a, T b) {
    return a > b ? a : b;
}

template <class T>
LATHE_HOST_DEVICE constexpr T smaller(T a, T b) {
    return a < b ? a : b;
}

LATHE_HOST_DEVICE inline float power_of_two(int exponent) {
    return from_bits(static_cast<uint32_t>(exponent + 127) << 23U);
}

// E8M0 has no zero, and these stop at 2^-126 so that the reciprocal is finite too.
LATHE_HOST_DEVICE inline float floor_to_e8m0(float value) {
    return from_bits(larger(to_bits(value) & 0x7F800000U, 0x00800000U));
}

LATHE_HOST_DEVICE inline float ceil_to_e8m0(float value) {
    return floor_to_e8m0(from_bits(to_bits(value) + 0x007FFFFFU));
}

// The larger of an amax so far and |value|. It passes over a NaN.
LATHE_HOST_DEVICE inline float raise_amax(float amax, float value) {
#ifdef __CUDA_ARCH__
    return fmaxf(fabsf(value), amax);
#else
    return larger(fabsf(value), amax);
#endif
}

// smaller(limit, value), in one instruction on a GPU.
LATHE_HOST_DEVICE inline float at_most(float limit, float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
    return value;
#else
    return smaller(limit, value);
#endif
}

// Within 1 ulp, where x and its reciprocal are normal numbers. A GPU's exact division is a subroutine.
LATHE_HOST_DEVICE inline float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return 1 / x;
#endif
}

// It is 0 below about -87 and stops growing at 88, so it never overflows. Within 2 ulp on the CPU.
LATHE_HOST_DEVICE inline float fast_exp(float x) {
#ifdef __CUDA_ARCH__
    float result = at_most(88.F, x) * 1.44269504F;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(result));
    return result;
#else
    const float bounded = smaller(88.F, larger(-87.F, x));
    const float shifted = bounded * 1.44269504F + 12582912.F;  // adding 1.5 x 2^23 rounds to a whole number
    const float whole = shifted - 12582912.F;
    const float r = bounded - whole * 0.693359375F + whole * 2.12194440e-4F;
    const float tail = 1.F / 24 + r * (1.F / 120 + r * (1.F / 720 + r * (1.F / 5040)));
    const float series = 1 + r * (1 + r * (0.5F + r * (1.F / 6 + r * tail)));
    return x < -87.F ? 0.F : series * from_bits((to_bits(shifted) + 127U) << 23U);
#endif
}

struct FloatFormat {
    int exponent_bits;
    int mantissa_bits;
    float max;

    constexpr bool operator==(const FloatFormat&) const = default;
};

inline constexpr FloatFormat e2m1{2, 1, 6.F};
inline constexpr FloatFormat e4m3{4, 3, 448.F};
inline constexpr FloatFormat e5m2{5, 2, 57344.F};
inline constexpr FloatFormat e8m0{8, 0, 0x1p127F};
inline constexpr FloatFormat e8m23{8, 23, 0x1.fffffep127F};  // fp32, as a scale

// A value of a small float format, held as the float that it equals. Rounding saturates, and keeps NaN.
template <int exponent_bits, int mantissa_bits, int largest>
struct Minifloat {
    static constexpr float max = largest;
    static constexpr int bias = (1 << (exponent_bits - 1)) - 1;
    float value;

    // Ties go to the even code.
    LATHE_HOST_DEVICE static Minifloat nearest(float v) {
        return on_grid(v, [](float steps) { return rintf(steps); });
    }
    LATHE_HOST_DEVICE static Minifloat nearest_ties_to_zero(float v) {
        return on_grid(v, [](float steps) { return ceilf(steps - 0.5F); });
    }
    // Unbiased within the range, for `uniform` drawn from [0, 1).
    LATHE_HOST_DEVICE static Minifloat stochastic(float v, float uniform) {
#ifdef LATHE_CUDA
        const float clamped = clamp(v);
        return {stochastic_in_range(clamped, uniform).value + 0 * clamped};
#else
        return on_grid(v, [uniform](float steps) {
            const float below = floorf(steps);
            return uniform < steps - below ? below + 1 : below;
        });
#endif
    }
    // The same for a value that is known to lie within the range, which is faster on a GPU.
    LATHE_HOST_DEVICE static Minifloat stochastic_in_range(float v, float uniform) {
#ifdef LATHE_CUDA
        // Scaled so that the format's subnormals are fp32's, the grid is fp32's with the low bits cleared. Adding
        // 1 - uniform in those bits carries just when the value should round up. A CPU is slow on subnormals.
        constexpr float unit = 1 << mantissa_bits;
        const uint32_t noise = to_bits(unit + 1 - uniform) - to_bits(unit) - 1;
        const uint32_t bits = (to_bits(v * power_of_two(bias - 127)) + noise) & ~0U << (23 - mantissa_bits);
        return {from_bits(bits) * power_of_two(127 - bias)};
#else
        return stochastic(v, uniform);
#endif
    }

    // The format's own bits. Infinity and NaN both become NaN, so that they are not clamped out of sight.
    LATHE_HOST_DEVICE static uint8_t encode(float v) {
        const float magnitude = fabsf(nearest(v).value);
        const uint32_t normal = (to_bits(magnitude) >> (23 - mantissa_bits)) - ((127 - bias) << mantissa_bits);
        const float steps = smaller(magnitude, 1.F) * power_of_two(bias - 1 + mantissa_bits);
        const uint32_t code = magnitude < power_of_two(1 - bias) ? static_cast<int32_t>(steps) : normal;
        return (v - v == 0 ? code : sign_bit - 1) | ((to_bits(v) >> 31U) * sign_bit);
    }
    // Codes above the largest value are NaN.
    LATHE_HOST_DEVICE static float decode(uint8_t code) {
        const uint32_t bits = code & (sign_bit - 1);
        const float normal = from_bits((bits + ((127 - bias) << mantissa_bits)) << (23 - mantissa_bits));
        const float subnormal = static_cast<float>(bits) * power_of_two(1 - bias - mantissa_bits);
        const float magnitude = bits < (1U << mantissa_bits) ? subnormal : normal;
        return magnitude > max ? NAN : ((code & sign_bit) != 0 ? -magnitude : magnitude);
    }

private:
    static constexpr uint32_t sign_bit = 1U << (exponent_bits + mantissa_bits);

    LATHE_HOST_DEVICE static float clamp(float v) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
        asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(v) : "f"(static_cast<float>(largest)));
        return v;
#else
        return copysignf(at_most(static_cast<float>(largest), fabsf(v)), v);
#endif
    }

    template <class Round>
    LATHE_HOST_DEVICE static Minifloat on_grid(float v, Round round) {
        const float magnitude = at_most(static_cast<float>(largest), fabsf(v));
        const uint32_t binade = larger(to_bits(magnitude) & 0x7F800000U, uint32_t{128 - bias} << 23U);
        const uint32_t step = binade - (uint32_t{mantissa_bits} << 23U);
        return {copysignf(round(magnitude * from_bits(0x7F000000U - step)) * from_bits(step), v)};
    }
};

using E2M1 = Minifloat<2, 1, 6>;
using E4M3 = Minifloat<4, 3, 448>;
using E5M2 = Minifloat<5, 2, 57344>;

LATHE_HOST_DEVICE inline uint16_t to_bf16(float value) {
    const uint32_t bits = to_bits(value);
    return value != value ? 0x7FC0U : (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
}

LATHE_HOST_DEVICE inline float from_bf16(uint16_t bits) { return from_bits(uint32_t{bits} << 16U); }

// Overflows to infinity, which is how a loss scale learns that it is too large.
LATHE_HOST_DEVICE inline uint16_t to_f16(float value) {
    const uint32_t magnitude = to_bits(value) & 0x7FFFFFFFU;
    const uint32_t normal = (magnitude - (112U << 23U) + 0xFFFU + ((magnitude >> 13U) & 1U)) >> 13U;
    const uint32_t subnormal = to_bits(from_bits(magnitude) + 0.5F) - to_bits(0.5F);  // the sum's ulp is 2^-24
    const uint32_t code = magnitude < (113U << 23U) ? subnormal : smaller(normal, 0x7C00U);
    return (magnitude > 0x7F800000U ? 0x7E00U : code) | ((to_bits(value) >> 16U) & 0x8000U);
}

LATHE_HOST_DEVICE inline float from_f16(uint16_t bits) {
    const uint32_t code = bits & 0x7FFFU;
    const uint32_t normal = (code << 13U) + ((code >= 0x7C00U ? 224U : 112U) << 23U);
    const uint32_t subnormal = to_bits(static_cast<float>(static_cast<int32_t>(code)) * 0x1p-24F);
    return from_bits((code < 0x400U ? subnormal : normal) | (uint32_t{bits} & 0x8000U) << 16U);
}

// The ten mantissa bits that a tensor core keeps of an fp32 operand.
LATHE_HOST_DEVICE inline float round_to_tf32(float value) {
    return value != value ? value : from_bits((to_bits(value) + 0x1000U) & 0xFFFFE000U);
}

}  // namespace lathe
