// The steps of scaled FP8: peaks, scales from peaks, and the cast. plugins/quantizers/fp8.cpp puts them together, and
// holds their cases.
#include <lathe/rewrite.hpp>

#include "../activation/operands.hpp"
#include "blocks.hpp"

namespace lathe {
namespace {

Types infer_rescale(const Signature& call) {
    const Blocks blocks(call);
    const auto dtype = call.attributes.get("dtype", absent);
    const auto wanted = [&](const char* output, const Type& type) {
        return call.attributes.get(output, false) ? type : Type();
    };
    Type turned{dtype, {blocks.columns, blocks.rows}};
    if (blocks.matrices > 1) turned.shape.insert(turned.shape.begin(), blocks.matrices);
    return {wanted("rows", rescaled_type(call).as(dtype)), wanted("columns", turned),
            wanted("peaks",
                   {f32, {blocks.matrices, ceil_div(blocks.rows, peak_side), ceil_div(blocks.columns, peak_side)}}),
            wanted("sums", {f32, {ceil_div(blocks.rows, summed_rows), blocks.columns}})};
}

// An operand's gradient is with respect to what it stands for, so it passes both ways unchanged.
Tensors rescale_gradient(const Node& node) {
    require(!node.gradients[columns_output], "an operand that is quantized along its columns has no gradient");
    return {node.gradients[rows_output]};
}

// A forward pass offers its transposed values before it knows whether a scheme will want them.
void drop_unused_columns(Found node) {
    if (!node.outputs[columns_output] || use_count(node.outputs[columns_output]) > 0) return;
    node.attributes.set("columns", false);
    rebuild(node);
}

void fuse_swiglu(Found cast) {
    const Tensor values = cast.inputs[values_input];
    const Found source = producer(values);
    if ((source.op != "swiglu" && source.op != "swiglu_backward") || cast.attributes.has("swiglu")) return;
    static_assert(summed_rows == activation::strip_rows);
    const Tensor sums = source.outputs[activation::sums_output];
    if (use_count(values) != 1 || source.outputs[activation::peaks_output] || source.outputs[activation::again_output])
        return;
    // No pack of any device may span both halves, and the rows must be those of one matrix.
    const bool stacked = cast.attributes.get<int64_t>("matrices", 1) > 1 ||
                         (cast.input(scales_input) && !cast.attributes.get("block", Ints()).empty() &&
                          cast.inputs[scales_input].dim(0) > 1);
    if (source.inputs[0].dim(-1) % 64 != 0 || stacked) return;
    cast.inputs[values_input] = source.inputs[activation::x_input];
    for (size_t i = activation::dy_input; i < source.inputs.size(); ++i)
        cast.set_input(dy_input + i - activation::dy_input, source.inputs[i]);
    cast.attributes.merge({{"swiglu", values.dtype()}, {"sums", bool(sums)}});
    const Tensors outputs = rebuild(cast);
    if (sums) replace(sums, outputs[sums_output]);
}

Tensors swiglu_case(int64_t rows) {
    const Tensor x = cast(normal("x", {rows, 320}), compute_dtype()),
                 dy = cast(normal("dy", {rows, 160}), compute_dtype());
    Tensors outputs;
    for (const Tensor values : {emit("swiglu", {x})[0], emit("swiglu_backward", {x, dy})[0]}) {
        const Record how{{"rows", true}, {"columns", true}, {"peaks", true}};
        const Record own = Record(how).set("dtype", outputs.empty() ? f8_e4m3 : f8_e5m2);
        for (const Tensor output : emit("rescale", {values, fill({1}, 8)}, own)) {
            if (output) outputs.push_back(cast(output, f32));
        }
    }
    return outputs;
}

// SwiGLU between FP8 experts, where the cast also applies their scales and bias, and sums the bias's gradient.
Tensors experts_case() {
    const Tensors sorted = emit("sort_choices", {random_ids("choices", {150, 1}, 0, 2)}, {{"experts", 3}});
    const Groups groups{sorted[2], sorted[3]};
    const auto scales = [](const std::string& name, const Shape& shape) { return sigmoid(normal(name, shape)); };
    const auto layer = [&](const std::string& name, int64_t out) {
        const Tensor rows = emit("dispatch", {normal(name, {150, 16}), {}, sorted[0], sorted[1]})[0];
        return grouped_matmul(cast(rows, f8_e4m3), cast(normal(name + ".weight", {3, out, 16}), f8_e4m3), groups,
                              {.transpose_b = true,
                               .a_scale = scales(name + ".a", {1, groups.tiles.dim(0)}),
                               .b_scale = scales(name + ".b", {3}),
                               .a_block = {group_tile, 0},
                               .b_block = {0, 0}});
    };
    const Tensor x = add_bias(layer("up", 64), normal("bias", {3, 64}), groups);
    const Tensor dx = emit("swiglu_backward", {x, layer("down", 32)})[0];
    const auto through = [](Tensor values, DType dtype) {
        return cast(emit("rescale", {values, fill({1}, 8)}, {{"dtype", dtype}, {"rows", true}})[rows_output], f32);
    };
    return {through(emit("swiglu", {x})[0], f8_e4m3), through(dx, f8_e5m2), column_sums(dx, groups)};
}

Types infer_line_peaks(const Signature& call) {
    const Blocks blocks(call);
    require(blocks.block_rows == 1 || blocks.block_columns == 1, "a line is one row or one column thick");
    return {{f32, {blocks.matrices, blocks.down, blocks.across}}};
}

// Operands: the peaks of squares, and the spans if their rows are sorted by expert.
Types infer_group_peaks(const Signature& call) { return {{f32, {call.input(call.input(1) ? 1 : 0).dim(0)}}}; }

// With tiles as a second operand, each tile gets its group's.
Types infer_scales(const Signature& call) {
    return Types(2, call.input(1) ? Type{f32, {1, call.input(1).dim(0)}} : call.input(0));
}

LATHE_PLUGIN(
    op({.name = "rescale",
        .help = "x times its blocks' scales in another type, as it lies and transposed, and its peaks",
        .infer = infer_rescale,
        .gradient = rescale_gradient}),
    rewrite({"rescale_once", "Writes no transposed operand that nothing reads"}, "rescale", drop_unused_columns),
    late_rewrite({"swiglu_rescale", "Casts SwiGLU, or its gradient, without storing it first"}, "rescale", fuse_swiglu),
    op_case({"rescale/swiglu.bf16", [] { return swiglu_case(144); }, "bf16", false, 0.05}),
    op_case({"rescale/experts.bf16", experts_case, "bf16", false, 0.05}),
    op_case({"rescale/experts.fp16", experts_case, "fp16", false, 0.05}),
    op_case({"rescale/experts.fp32", experts_case, "fp32", false, 0.002}),
    op_case({"rescale/swiglu.fp32", [] { return swiglu_case(37); }, "fp32", false, 0.002}),
    op({.name = "line_peaks", .help = "max|x| over short stretches of rows or columns", .infer = infer_line_peaks}),
    op({.name = "group_peaks",
        .help = "The largest peak of each matrix, or of each group of rows",
        .infer = infer_group_peaks}),
    op({.name = "fp8_scales", .help = "Scales and their inverses", .infer = infer_scales}),
    op({.name = "delayed_scales",
        .help = "The next scales and histories, from the latest peaks",
        .infer =
            [](const Signature& call) {
                return Types{call.input(0), call.input(1)};
            },
        .in_place = {0, 0, 1, 1}}));

}  // namespace
}  // namespace lathe
