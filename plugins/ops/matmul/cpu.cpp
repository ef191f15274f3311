// oneDNN's threaded product changes bits with the thread count. Its single-threaded one, on tiles that the shape
// fixes, does not.
#include <oneapi/dnnl/dnnl.h>

#include <atomic>
#include <lathe/kernel.hpp>

#include "shape.hpp"

namespace lathe {
namespace {

bool needs_copy(const Signature& call, MatmulInput input) {
    return call.input(input).dtype != f32 || call.get<bool>("tf32");
}

// The operand as fp32, converted into `scratch` where it is not.
const float* as_floats(const Call& call, MatmulInput input, float*& scratch) {
    const Array x = call.in(input);
    if (!needs_copy(call.signature, input)) return x.as<float>();
    const Array copy{std::exchange(scratch, scratch + x.size()), f32};
    const bool tf32 = call.get<bool>("tf32");
    for_packs(call, x.size(), [=](int64_t at, int count) {
        const Pack<> values = load(x, at, count);
        store(copy, at, count, tf32 ? make_pack([&](int i) { return round_to_tf32(values[i]); }) : values);
    });
    return copy.as<float>();
}

struct Tiling {
    int64_t rows, columns;
};

// Each tile packs its operands anew, so the longer side is halved only until a few threads have work.
Tiling choose_tiles(const MatmulShape& shape) {
    Tiling tile{shape.m, shape.n};
    for (int64_t count = shape.batch;; count *= 2) {
        int64_t& longer = tile.rows >= tile.columns ? tile.rows : tile.columns;
        if (longer <= (count < 2 ? 64 : 512)) return tile;
        longer = round_up(ceil_div(longer, 2), 16);
    }
}

void matmul_kernel(const Call& call) {
    const MatmulShape shape(call.signature);
    float* scratch = call.workspace<float>();
    const float* a = as_floats(call, a_input, scratch);
    const float* b = as_floats(call, b_input, scratch);
    const Array addend = call.in(addend_input), y = call.out(0);
    float* wide = y.dtype == f32 ? y.as<float>() : scratch;
    const float alpha = shape.alpha * call.in(a_scale_input).value_or(1) * call.in(b_scale_input).value_or(1);

    const Tiling tile = choose_tiles(shape);
    const int64_t down = ceil_div(shape.m, tile.rows), across = ceil_div(shape.n, tile.columns);
    std::atomic<bool> failed = false;
    cpu::parallel(shape.batch * down * across, [=, &failed](int64_t task) {
        const int64_t item = task / (down * across);
        const int64_t top = task / across % down * tile.rows, left = task % across * tile.columns;
        const int64_t rows = std::min(tile.rows, shape.m - top), columns = std::min(tile.columns, shape.n - left);
        const int64_t corner = (item * shape.m + top) * shape.n + left;
        const auto copy_tile = [&](const Array& from, const Array& to) {
            for (int64_t at = corner; at < corner + rows * shape.n; at += shape.n) {
                Team().packs(columns, [&](int64_t column, int count) {
                    store(to, at + column, count, load(from, at + column, count));
                });
            }
        };
        if (addend && addend.data != wide) copy_tile(addend, {wide, f32});
        const dnnl_status_t status =
            dnnl_sgemm(shape.transpose_a ? 'T' : 'N', shape.transpose_b ? 'T' : 'N', rows, columns, shape.k, alpha,
                       a + item * shape.m * shape.k + top * (shape.transpose_a ? 1 : shape.k), shape.a_columns,
                       b + item * shape.k * shape.n + left * (shape.transpose_b ? shape.k : 1), shape.b_columns,
                       addend ? 1 : 0, wide + corner, shape.n);
        if (status != dnnl_success) failed = true;
        if (y.dtype != f32) copy_tile({wide, f32}, y);
    });
    if (failed) throw Error("oneDNN could not run a matrix product");
}

Survey survey_matmul(const Signature& call) {
    int64_t floats = call.outputs[0].dtype != f32 ? call.outputs[0].size() : 0;
    for (const MatmulInput input : {a_input, b_input}) floats += needs_copy(call, input) ? call.input(input).size() : 0;
    const DType dtype = call.input(a_input).dtype;
    const char* emulated = is_fp8(dtype) ? "FP8" : dtype == bf16 ? "bf16" : call.get<bool>("tf32") ? "tf32" : nullptr;
    return {4 * floats, emulated != nullptr ? text("oneDNN in fp32, emulating ", emulated) : "oneDNN in fp32"};
}

LATHE_PLUGIN(kernel({"matmul", matmul_kernel, survey_matmul}));

}  // namespace
}  // namespace lathe
