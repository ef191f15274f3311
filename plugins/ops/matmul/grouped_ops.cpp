#include <lathe/rewrite.hpp>

#include "grouped.hpp"
#include "widening.hpp"

namespace lathe {
namespace {

Types infer_grouped_matmul(const Signature& call) {
    return {call.input(a_input).with_columns(GroupedShape(call).n).as(call.get<DType>("dtype"))};
}

Types infer_grouped_outer(const Signature& call) {
    const Type a = call.input(a_input), b = call.input(b_input);
    require(a.rows() == b.rows() && a.dtype == b.dtype && !is_fp8(a.dtype), "cannot multiply ", a, " transposed by ",
            b);
    return {{f32, {call.input(outer_spans_input).dim(0), a.columns(), b.columns()}}};
}

double flops_of_rows(const Signature& call, int64_t row_products) {
    return 2 * static_cast<double>(call.get<int64_t>("mean_rows")) * static_cast<double>(row_products);
}

Tensors grouped_matmul_gradient(const Node& node) {
    const Tensor a = widened(node, a_input), b = widened(node, b_input);
    const Tensor g = cast(node.gradients[0], a.dtype());
    const Groups groups{node.inputs[spans_input], node.inputs[tiles_input], {}, node.get<int64_t>("mean_rows")};
    const bool turned = node.get<bool>("transpose_b");
    require(b.dim(-1) == (turned ? a : g).dim(-1), "matrices that lie side by side have no gradient");
    const Tensor da = grouped_matmul(
        g, b, groups, {.transpose_b = !turned, .a_factor = node.get<double>("b_factor"), .dtype = a.dtype()});
    return {da, grouped_outer(turned ? g : a, turned ? a : g, groups, node.get<double>("a_factor"))};
}

// Experts with several tiles, and one with no token. The last product has its matrices side by side.
Tensors experts_case(int64_t in, int64_t out) {
    constexpr int64_t tokens = 300, count = 3;
    const Tensors sorted =
        emit("sort_choices", {random_ids("choices", {tokens, 1}, -1, count - 1)}, {{"experts", count}});
    const Groups groups{sorted[2], sorted[3]};
    const auto dispatched = [&](Tensor x) { return emit("dispatch", {x, {}, sorted[0], sorted[1]})[0]; };
    const auto constant = [](const char* name, const Shape& shape) {
        return cast(normal(name, shape), compute_dtype());
    };
    const Tensor weight = cast(probe("w", {count, out, in}, f32), compute_dtype()),
                 bias = probe("bias", {count, out}, f32);
    const auto layer = [&](Tensor rows) {
        return add_bias(grouped_matmul(rows, weight, groups, {.transpose_b = true}), bias, groups);
    };
    // As an output, the padding gets a gradient, which must stay out of the weight's and the bias's. The gradient of
    // the rows is defined only where that of the padding is zero, as it is after `combine`.
    const Tensor fixed = dispatched(constant("fixed", {tokens, in}));
    return {layer(fixed), emit("combine", {layer(dispatched(probe("x", {tokens, in}))), {}, sorted[0], sorted[1]})[0],
            grouped_matmul(fixed, constant("beside", {out, count * in}), groups, {.transpose_b = true})};
}

LATHE_PLUGIN(op({.name = "grouped_matmul",
                 .help = "Each group of rows times its own matrix",
                 .infer = infer_grouped_matmul,
                 .flops =
                     [](const Signature& call) {
                         return flops_of_rows(call, call.input(b_input).size() / GroupedShape(call).groups);
                     },
                 .gradient = grouped_matmul_gradient,
                 .compose = [](const Node& node) { return on_widened_operands("grouped_matmul", node); }}),
             op({.name = "grouped_outer",
                 .help = "aᵀ b over each group of rows",
                 .infer = infer_grouped_outer,
                 .flops =
                     [](const Signature& call) {
                         return flops_of_rows(call, call.input(a_input).columns() * call.input(b_input).columns());
                     },
                 .in_place = {0, outer_addend_input}}),
             accumulating_rewrite("grouped_outer", outer_addend_input),
             op_cases_with_fp16("grouped_matmul/aligned", [] { return experts_case(32, 48); }),
             op_cases("grouped_matmul/ragged", [] { return experts_case(5, 11); }));

}  // namespace
}  // namespace lathe
