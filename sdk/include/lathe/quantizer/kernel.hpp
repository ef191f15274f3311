// The one kernel behind every block quantizer. It reads its input once, rotates, rounds, and writes the operand along
// the rows, along the columns or both.
#pragma once

#include <lathe/kernel.hpp>
#include <lathe/quantizer/block.hpp>

namespace lathe {
namespace detail {

template <class Q>
struct SpanQuantizer {
    Q quantizer;
    Array x, x_scale, signs, clock, given_draws, carrier_scale, statistics;
    Array rows, mask, columns;
    RoundingDraws row_draws, column_draws;
    int rotation;
    float gain;  // x's factor over sqrt(rotation)
    float factor;
    bool flag_clipped;

    LATHE_DEVICE Pack<span> draw(const RoundingDraws& source, int64_t row, int64_t column) const {
        if (given_draws) return load_whole<span>(given_draws, row * x.columns + column);
        return clock ? source.at(*clock.as<Clock>(), row, column) : splat<span>(0);
    }

    LATHE_DEVICE void write_along_row(const Pack<span>& values, const Pack<span>& draws, int64_t row,
                                      int64_t column) const {
        const int64_t offset = row * x.columns + column;
        uint32_t flags = 0;
        store_whole(rows, offset,
                    rounded(values, draws, {statistics.as<float>(), row, column, x.columns, flag_clipped}, flags));
        if (mask) mask.as<uint32_t>()[offset / span] = flags;
    }

    LATHE_DEVICE void write_along_column(const Pack<span>& values, const Pack<span>& draws, int64_t row,
                                         int64_t column) const {
        uint32_t unused = 0;
        store_whole(columns, column * x.rows + row,
                    rounded(values, draws, {statistics.as<float>(), column, row, x.rows, false}, unused));
    }

private:
    LATHE_DEVICE Pack<span> rounded(Pack<span> z, const Pack<span>& draws, const Site& site, uint32_t& flags) const {
        if (signs) z = z * repeated_signs(signs);
        hadamard(z, rotation);
        z = z * (gain * x_scale.value_or(1));
        // NaN unless every input is finite, so that saturation cannot hide an overflow.
        const float to_carrier = 1 / carrier_scale.value_or(1) + sum(z * 0.F);
        if constexpr (requires { Q::format; }) {
            return by_blocks(z, draws, site, flags) * to_carrier;
        } else {
            return quantizer.quantize_span(z, draws, site, flags) * to_carrier;
        }
    }

    LATHE_DEVICE Pack<span> by_blocks(const Pack<span>& z, const Pack<span>& draws, const Site& site,
                                      uint32_t& flags) const {
        using Element = Minifloat<Q::format.element.exponent_bits, Q::format.element.mantissa_bits,
                                  static_cast<int>(Q::format.element.max)>;
        constexpr int block = Q::format.block;
        Element q[span];
        float scales[span / block];
        LATHE_UNROLL
        for (int first = 0; first < span; first += block) {
            if constexpr (TakesDraws<Q>) {
                scales[first / block] = quantizer.quantize({&z[first], block}, {&q[first], block}, Rng{&draws[first]});
            } else {
                scales[first / block] = quantizer.quantize({&z[first], block}, {&q[first], block});
            }
        }
        const Pack<span> y = make_pack<span>([&](int i) { return q[i].value * scales[i / block]; });
        if constexpr (HasMask<Q>)
            flags = bits_where([&](int i) { return quantizer.passes(z[i], y[i], scales[i / block]); });
        if (site.flag_clipped)
            flags = bits_where([&](int i) { return fabsf(z[i]) > Element::max * scales[i / block] * factor; });
        return y;
    }
};

#ifdef LATHE_CUDA

inline constexpr int tile_rows = 128;
inline constexpr int tile_columns = 64;
inline constexpr int tile_threads = tile_rows * tile_columns / span;

template <class Q>
static __global__ void __launch_bounds__(tile_threads) quantize_rows_kernel(SpanQuantizer<Q> work) {
    const int64_t offset = (int64_t{blockIdx.x} * tile_threads + threadIdx.x) * span;
    if (offset >= work.x.size()) return;
    const int64_t row = offset / work.x.columns;
    const int64_t column = offset - row * work.x.columns;
    work.write_along_row(load_whole<span>(work.x, offset), work.draw(work.row_draws, row, column), row, column);
}

// Each thread takes one span along a row, and then one along a column.
template <class Q>
static __global__ void __launch_bounds__(tile_threads) quantize_tile_kernel(SpanQuantizer<Q> work, int tiles_across) {
    // One word of padding after each span keeps both directions free of bank conflicts.
    __shared__ float tile[tile_rows][tile_columns / span][span + 1];
    const int64_t first_row = int64_t{blockIdx.x / tiles_across} * tile_rows;
    const int64_t first_column = int64_t{blockIdx.x % tiles_across} * tile_columns;
    const int thread = static_cast<int>(threadIdx.x);

    const int tile_row = thread / (tile_columns / span);
    const int tile_span = thread % (tile_columns / span);
    int64_t row = first_row + tile_row;
    int64_t column = first_column + int64_t{tile_span} * span;
    if (row < work.x.rows && column < work.x.columns) {
        // Only an operand that is wanted along its columns alone can have rows that end within a span.
        const int count = static_cast<int>(smaller<int64_t>(span, work.x.columns - column));
        const Pack<span> values = load<span>(work.x, row * work.x.columns + column, count);
        LATHE_UNROLL
        for (int i = 0; i < span; ++i) tile[tile_row][tile_span][i] = values[i];
        if (work.rows) work.write_along_row(values, work.draw(work.row_draws, row, column), row, column);
    }
    __syncthreads();

    const int top = thread / tile_columns * span;
    const int tile_column = thread % tile_columns;
    row = first_row + top;
    column = first_column + tile_column;
    if (row >= work.x.rows || column >= work.x.columns) return;
    const auto down = [&](int i) { return tile[top + i][tile_column / span][tile_column % span]; };
    work.write_along_column(make_pack<span>(down), work.draw(work.column_draws, row, column), row, column);
}

template <class Q>
void run_spans(const Call& call, const SpanQuantizer<Q>& work) {
    if (!work.columns) {
        const int64_t blocks = ceil_div(work.x.size(), int64_t{span} * tile_threads);
        return cuda::launch(call, quantize_rows_kernel<Q>, blocks, tile_threads, work);
    }
    const int64_t across = ceil_div(work.x.columns, tile_columns);
    cuda::launch(call, quantize_tile_kernel<Q>, ceil_div(work.x.rows, tile_rows) * across, tile_threads, work,
                 static_cast<int>(across));
}

#else

template <class Q>
void run_spans(const Call& /*call*/, const SpanQuantizer<Q>& work) {
    cpu::parallel(ceil_div(work.x.rows, span), [work](int64_t strip) {
        const int64_t top = strip * span;
        const int64_t height = smaller<int64_t>(span, work.x.rows - top);
        for (int64_t left = 0; left < work.x.columns; left += span) {
            const int width = static_cast<int>(smaller<int64_t>(span, work.x.columns - left));
            alignas(64) float tile[span * span];
            alignas(64) float transposed[span * span];
            alignas(64) uint32_t bits[span * RoundingDraws::words_per_span];
            const auto draws = [&](int64_t index) {
                return work.clock ? RoundingDraws::uniforms(bits + index * RoundingDraws::words_per_span)
                                  : work.draw(work.row_draws, top + index, left);
            };
            if (work.clock && work.rows)
                work.row_draws.template fill<span>(*work.clock.template as<Clock>(), top, left, bits);
            for (int64_t r = 0; r < height; ++r) {
                const Pack<span> values = load<span>(work.x, (top + r) * work.x.columns + left, width);
                store_whole({tile, f32}, r * span, values);
                if (work.rows) work.write_along_row(values, draws(r), top + r, left);
            }
            if (!work.columns) continue;
            if (work.clock) work.column_draws.template fill<span>(*work.clock.template as<Clock>(), top, left, bits);
            transpose_tile(tile, transposed);
            for (int64_t c = 0; c < width; ++c) {
                work.write_along_column(load_whole<span>({transposed, f32}, c * span), draws(c), top, left + c);
            }
        }
    });
}

#endif

template <class Q>
Launch prepare_quantizer(const Signature& signature) {
    Options options(quantizer_options(signature.attributes));
    return [quantizer = construct<Q>(options)](const Call& call) {
        const Array x = call.in(x_input);
        const int rotation = call.get<int>("rotation");
        const double gain = call.get<double>("x_factor") / std::sqrt(static_cast<double>(rotation));
        run_spans(call,
                  SpanQuantizer<Q>{quantizer, x, call.in(x_scale_input), call.in(signs_input), call.in(clock_input),
                                   call.in(draws_input), call.in(carrier_scale_input), call.in(statistics_input),
                                   call.out(rows_output), call.out(mask_output), call.out(columns_output),
                                   RoundingDraws(call.signature.attributes, false, x.columns),
                                   RoundingDraws(call.signature.attributes, true, x.columns), rotation,
                                   static_cast<float>(gain), call.get<float>("factor"),
                                   call.signature.attributes.get("flag_clipped", false)});
    };
}

}  // namespace detail

// The kernel of a quantizer's op. Q is a block quantizer, or has `Pack<span> quantize_span(z, draws, Site, flags&)`.
template <class Q>
Plugins quantizer_kernel(const std::string& op) {
    static_assert(std::is_trivially_copyable_v<Q>, "a quantizer is copied to the device");
    return kernel({.op = op, .prepare = detail::prepare_quantizer<Q>});
}

}  // namespace lathe
