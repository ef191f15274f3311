// Matrices in the order in which a warp's tensor-core instruction takes them, and products of their tiles.
//
// A unit is 8 rows x 16 channels of bf16. Lane 4 r + t holds channels 4 t to 4 t + 3 of row r, so a warp loads a unit
// in one access. A wider type is stored as several terms of bf16 whose sum it is.
#pragma once

#include <lathe/kernel.hpp>

namespace lathe::zbp {

inline constexpr int unit_rows = 8, unit_channels = 16;
inline constexpr int tile_rows = 16, tile_columns = 64, tile_units = tile_columns / unit_rows;

using Fragment = cuda::Access<2>;

// A lane's share of 16 x 64 products. With r and t as above, [unit][2 h + c] is row r + 8 h, column 8 unit + 2 t + c.
struct Tile {
    float at[tile_units][4];
};

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x) % cuda::warp_size; }
__device__ inline int row_in_tile(int half) { return lane_index() / 4 + unit_rows * half; }

// Calls visit(unit, index, half, column) for each of the lane's elements.
template <class Visit>
__device__ void for_tile(Visit visit) {
    LATHE_UNROLL
    for (int unit = 0; unit < tile_units; ++unit) {
        LATHE_UNROLL
        for (int index = 0; index < 4; ++index)
            visit(unit, index, index / 2, unit_rows * unit + 2 * (lane_index() % 4) + index % 2);
    }
}

// Over the four lanes that share a row.
__device__ inline float row_sum(float value) {
    value += __shfl_xor_sync(0xFFFFFFFFU, value, 1);
    return value + __shfl_xor_sync(0xFFFFFFFFU, value, 2);
}

__device__ inline float row_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(0xFFFFFFFFU, value, 1));
    return fmaxf(value, __shfl_xor_sync(0xFFFFFFFFU, value, 2));
}

__device__ inline float channel_of(const Fragment& fragment, int index) {
    return from_bf16(static_cast<uint16_t>(fragment.words[index / 2] >> (index % 2 * 16)));
}

// sums += [upper; lower] x otherᵀ, by the whole warp.
__device__ inline void multiply_units(const Fragment& upper, const Fragment& lower, const Fragment& other,
                                      float (&sums)[4]) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper.words[0]), "r"(lower.words[0]), "r"(upper.words[1]), "r"(lower.words[1]), "r"(other.words[0]),
          "r"(other.words[1]));
#else
    __shared__ Fragment shown[3][cuda::block_threads];
    const int thread = static_cast<int>(threadIdx.x), warp = thread - lane_index();
    shown[0][thread] = upper;
    shown[1][thread] = lower;
    shown[2][thread] = other;
    __syncwarp();
    for (int index = 0; index < 4; ++index) {
        const Fragment* row = &shown[index / 2][warp + lane_index() / 4 * 4];
        const Fragment* column = &shown[2][warp + (2 * (lane_index() % 4) + index % 2) * 4];
        for (int c = 0; c < unit_channels; ++c)
            sums[index] += channel_of(row[c / 4], c % 4) * channel_of(column[c / 4], c % 4);
    }
    __syncwarp();
#endif
}

// [sample, head, padded rows, channels] as units, padded with zeros.
struct Fragments {
    Fragment* data = nullptr;
    int64_t matrices = 0, rows = 0;
    int steps = 0, terms = 0;  // units along the channels, and terms of each value

    static Fragments shaped(int64_t matrices, int64_t rows, int64_t channels, DType dtype) {
        return {nullptr, matrices, round_up(rows, tile_columns), static_cast<int>(ceil_div(channels, unit_channels)),
                dtype == bf16  ? 1
                : dtype == f32 ? 3
                               : 2};
    }

    __host__ __device__ int unit_stride() const { return steps * terms * cuda::warp_size; }
    __host__ __device__ int64_t count() const { return matrices * rows / unit_rows * unit_stride(); }

    // The units that start at a row, for lane 0. The lane is added to them.
    __device__ const Fragment* from(int64_t matrix, int64_t row) const {
        return data + (matrix * rows + row) / unit_rows * unit_stride();
    }
    __device__ int offset(int step, int term) const { return (step * terms + term) * cuda::warp_size; }
};

// From x, which is [samples, length, heads, channels].
inline void pack(const Call& call, const Array& x, int64_t length, int64_t heads, const Fragments& packed) {
    for_each(call, packed.count() / packed.terms, [=] LATHE_DEVICE(int64_t item) {
        const auto lane = static_cast<int>(item % cuda::warp_size);
        const auto step = static_cast<int>(item / cuda::warp_size % packed.steps);
        const int64_t units = item / cuda::warp_size / packed.steps, matrix = units * unit_rows / packed.rows;
        const int64_t token = units * unit_rows % packed.rows + lane / 4;
        const int64_t channel = step * unit_channels + lane % 4 * 4;
        const int64_t first = ((matrix / heads * length + token) * heads + matrix % heads) * x.columns + channel;
        Pack<4> rest =
            make_pack<4>([&](int i) { return token < length && channel + i < x.columns ? load_one(x, first + i) : 0; });
        for (int term = 0; term < packed.terms; ++term) {
            const auto pair = [&](int i) { return uint32_t{to_bf16(rest[i])} | uint32_t{to_bf16(rest[i + 1])} << 16U; };
            const Fragment fragment{{pair(0), pair(2)}};
            packed.data[units * packed.unit_stride() + packed.offset(step, term) + lane] = fragment;
            rest = make_pack<4>([&](int i) { return rest[i] - channel_of(fragment, i); });
        }
    });
}

// Rows that `own(step, term, half)` gives, times 64 rows of `other`. Products below fp32's last bit are left out.
template <class Own>
__device__ Tile multiply(Own own, int own_terms, const Fragments& other, int64_t matrix, int64_t first_row) {
    Tile tile{};
    const Fragment* units = other.from(matrix, first_row) + lane_index();
    LATHE_UNROLL
    for (int step = 0; step < other.steps; ++step) {
        for (int own_term = 0; own_term < own_terms; ++own_term) {
            const Fragment upper = own(step, own_term, 0), lower = own(step, own_term, 1);
            for (int term = 0; term < other.terms && own_term + term < 3; ++term) {
                LATHE_UNROLL
                for (int unit = 0; unit < tile_units; ++unit)
                    multiply_units(upper, lower, units[unit * other.unit_stride() + other.offset(step, term)],
                                   tile.at[unit]);
            }
        }
    }
    return tile;
}

// 16 rows of one matrix times 64 rows of another.
__device__ inline Tile multiply(const Fragments& own, int64_t own_matrix, int64_t top, const Fragments& other,
                                int64_t matrix, int64_t first_row) {
    const Fragment* units = own.from(own_matrix, top) + lane_index();
    const auto rows = [&](int step, int term, int half) {
        return units[half * own.unit_stride() + own.offset(step, term)];
    };
    return multiply(rows, own.terms, other, matrix, first_row);
}

}  // namespace lathe::zbp
