// A few consecutive values in registers, as floats whatever their type in memory.
#pragma once

#include <lathe/kernel/call.hpp>
#include <lathe/numbers.hpp>

namespace lathe {

// Two AVX-512 vectors, or one 16-byte access of bf16 on a GPU.
#ifdef LATHE_CUDA
inline constexpr int lanes = 8;
#else
inline constexpr int lanes = 32;
#endif

template <int N = lanes>
struct Pack {
    float values[N];

    LATHE_HOST_DEVICE float& operator[](int lane) { return values[lane]; }
    LATHE_HOST_DEVICE const float& operator[](int lane) const { return values[lane]; }
};

template <int N = lanes, class Function>
LATHE_HOST_DEVICE Pack<N> make_pack(Function of_lane) {
    Pack<N> pack;
    LATHE_LANES
    for (int lane = 0; lane < N; ++lane) pack.values[lane] = of_lane(lane);
    return pack;
}

template <int N = lanes>
LATHE_HOST_DEVICE Pack<N> splat(float value) {
    return make_pack<N>([value](int) { return value; });
}

template <int N>
LATHE_HOST_DEVICE Pack<N> operator+(const Pack<N>& a, const Pack<N>& b) {
    return make_pack<N>([&](int i) { return a[i] + b[i]; });
}

template <int N>
LATHE_HOST_DEVICE Pack<N> operator*(const Pack<N>& a, const Pack<N>& b) {
    return make_pack<N>([&](int i) { return a[i] * b[i]; });
}

template <int N>
LATHE_HOST_DEVICE Pack<N> operator*(const Pack<N>& a, float factor) {
    return make_pack<N>([&](int i) { return a[i] * factor; });
}

template <int N>
LATHE_HOST_DEVICE Pack<N> larger(const Pack<N>& a, const Pack<N>& b) {
    return make_pack<N>([&](int i) { return larger(a[i], b[i]); });
}

template <int N>
LATHE_HOST_DEVICE Pack<N> raise_amax(const Pack<N>& amax, const Pack<N>& values) {
    return make_pack<N>([&](int i) { return raise_amax(amax[i], values[i]); });
}

// Combines halves, so the order is fixed and each level is one vector operation.
template <int N, class Combine>
LATHE_HOST_DEVICE float fold(const Pack<N>& pack, Combine combine) {
    if constexpr (N == 1) {
        return pack[0];
    } else {
        return fold(make_pack<N / 2>([&](int i) { return combine(pack[i], pack[i + N / 2]); }), combine);
    }
}

template <int N>
LATHE_HOST_DEVICE float sum(const Pack<N>& pack) {
    return fold(pack, [](float a, float b) { return a + b; });
}

template <int N>
LATHE_HOST_DEVICE float max(const Pack<N>& pack) {
    return fold(pack, [](float a, float b) { return larger(a, b); });
}

LATHE_HOST_DEVICE inline float load_one(const Array& array, int64_t index) {
    switch (array.dtype) {
        case f32:
            return array.as<float>()[index];
        case f16:
            return from_f16(array.as<uint16_t>()[index]);
        case bf16:
            return from_bf16(array.as<uint16_t>()[index]);
        case f8_e4m3:
            return E4M3::decode(array.as<uint8_t>()[index]);
        default:
            return E5M2::decode(array.as<uint8_t>()[index]);
    }
}

LATHE_HOST_DEVICE inline void store_one(const Array& array, int64_t index, float value) {
    switch (array.dtype) {
        case f32:
            array.as<float>()[index] = value;
            break;
        case f16:
            array.as<uint16_t>()[index] = to_f16(value);
            break;
        case bf16:
            array.as<uint16_t>()[index] = to_bf16(value);
            break;
        case f8_e4m3:
            array.as<uint8_t>()[index] = E4M3::encode(value);
            break;
        default:
            array.as<uint8_t>()[index] = E5M2::encode(value);
            break;
    }
}

}  // namespace lathe
