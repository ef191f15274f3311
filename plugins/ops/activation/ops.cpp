// Activation functions, alone or gating the other half of their input.
#include <lathe/encoder.hpp>
#include <lathe/layers.hpp>

#include "../by_products.hpp"
#include "../matmul/grouped.hpp"
#include "operands.hpp"

namespace lathe::activation {
namespace {

const Strings names{"silu", "gelu", "swiglu", "geglu"};

bool is_backward(const Found& node) {
    return std::ranges::any_of(names, [&](const std::string& name) { return node.op == name + "_backward"; });
}

bool is_activation(const Found& node) { return is_backward(node) || std::ranges::count(names, node.op) > 0; }

template <bool gated>
Types infer(const Signature& call) {
    const Type x = call.input(x_input).as(call.attributes.get("dtype", call.input(x_input).dtype));
    require(!gated || x.columns() % 2 == 0, x, " has no halves");
    const Type y = gated ? x.with_columns(x.columns() / 2) : x, result = call.input(dy_input) ? x : y;
    const Type strips{result.dtype, {ceil_div(x.rows(), strip_rows), result.columns()}};
    const auto wanted = [&](const char* name, const Type& type) {
        return call.attributes.get(name, false) ? type : Type();
    };
    return {result, wanted("peaks", strips), wanted("sums", strips.as(f32)), wanted("again", y)};
}

Tensors gradient(const Node& node) {
    const std::string op = producer(node.outputs[result_output]).op + "_backward";
    return {emit(op, {node.inputs[x_input], node.gradients[result_output]}, node.attributes)[result_output]};
}

template <bool of_silu>
Tensors compose_gated(const Node& node) {
    const Type type = node.inputs[x_input].type();
    const Tensors halves = split(node.inputs[x_input], type.rank() - 1, Ints(2, type.columns() / 2));
    return {(of_silu ? silu(halves[0]) : gelu(halves[0])) * halves[1]};
}

void fuse_peaks(const Found& bound) {
    auto [source, values] = writer_of(bound.inputs[0]);
    if (!is_activation(source) || values != source.outputs[result_output]) return;
    source.attributes.set("peaks", true);
    reduce_from(bound, source, peaks_output);
}

void fuse_sums(Found sums) {
    Found source = producer(sums.inputs[0]);
    if (!is_backward(source) || sums.inputs[0] != source.outputs[result_output] || source.outputs[sums_output]) return;
    if (source.input(tiles_input) && source.input(tiles_input) != sums.input(3)) return;
    source.attributes.set("sums", true);
    source.set_input(tiles_input, sums.input(3));
    sums.attributes.set("strip_rows", strip_rows);
    reduce_from(sums, source, sums_output);
}

void spare_result(Found backward) {
    if (backward.outputs[again_output]) return;
    backward.attributes.set("again", true);
    for (const Found& forward : users(backward.inputs[x_input])) {
        if (forward.op + "_backward" == backward.op &&
            forward.attributes.get("tanh", false) == backward.attributes.get("tanh", false))
            return write_again(forward.outputs[result_output], backward.inputs[dy_input], backward, again_output);
    }
}

// Has the activations that read an experts' matmul, if nothing else does, apply its scales and its bias.
void take_epilogue(Found matmul) {
    const Tensor result = matmul.outputs[0], tiles = matmul.inputs[lathe::tiles_input], bias = matmul.input(bias_input);
    const Tensors scales{matmul.inputs[a_scale_input], matmul.inputs[b_scale_input]};
    Signature blocks;
    blocks.attributes = matmul.attributes;
    const std::vector<Found> readers = users(result);
    const auto can_take = [&](const Found& reader) {
        const bool same_rows =
            reader.input(tiles_input) ? reader.input(tiles_input) == tiles : !reader.outputs[sums_output];
        return same_rows && (reader.inputs[x_input] == result ? reader.input(dy_input) != result : !bias);
    };
    if ((!bias && !scales[0] && !scales[1]) || !has_group_scales(blocks) || use_count(result) != readers.size() ||
        !std::ranges::all_of(readers, is_activation) || !std::ranges::all_of(readers, can_take))
        return;

    place_at(matmul);
    matmul.inputs[a_scale_input] = matmul.inputs[b_scale_input] = matmul.inputs[bias_input] = {};
    // fp16 could not hold a result that is yet to be scaled.
    const DType dtype = result.dtype() == f16 && is_fp8(matmul.inputs[a_input].dtype()) ? bf16 : result.dtype();
    const Tensor raw = emit(matmul.op, matmul.inputs,
                            matmul.attributes.merge({{"a_block", Ints()}, {"b_block", Ints()}, {"dtype", dtype}}))[0];
    for (const Found& stale : readers) {
        Found reader = node_at(stale.id);
        const bool is_x = reader.inputs[x_input] == result;
        reader.attributes.set("dtype", reader.outputs[result_output].dtype());
        reader.inputs[is_x ? x_input : dy_input] = raw;
        reader.set_input(tiles_input, tiles);
        if (is_x) reader.set_input(size_t{tiles_input} + epilogue_bias, bias);
        for (const size_t i : {0, 1})
            reader.set_input(size_t{tiles_input} + (is_x ? x_scales : dy_scales) + i, scales[i]);
        rebuild(reader);
    }
}

// Between two layers, so that the gradient writes the bias's sums and the result again.
Tensors mlp_case(Tensor (*function)(Tensor), int64_t rows, int64_t width) {
    const Tensor y = function(Linear({"up"}, 8, width, 0.5).biased()(probe("x", {rows, 8})));
    return {Linear({"down"}, y.dim(-1), 8, 0.5)(y)};
}

Tensors peaks_case() {
    const Tensor x = cast(normal("x", {75, 86}), compute_dtype());
    const auto bound = [](Tensor values) {
        return emit("absmax_scale", {values}, {{"factor", 1.0}, {"exact", true}})[0];
    };
    const Tensor dy = cast(normal("dy", {75, 43}), compute_dtype());
    return {bound(swiglu(x)), bound(emit("swiglu_backward", {x, dy})[result_output])};
}

// The padding of each expert's last tile gets a gradient that must stay out of the bias's.
Tensors experts_case() {
    const Tensors sorted = emit("sort_choices", {random_ids("choices", {150, 1}, 0, 2)}, {{"experts", 3}});
    const Tensor rows = emit("dispatch", {probe("x", {150, 16}), {}, sorted[0], sorted[1]})[0];
    return {swiglu(add_bias(rows, probe("bias", {3, 16}, f32), {sorted[2], sorted[3]}))};
}

// Between two layers of experts, so that the activation adds the first one's bias.
Tensors epilogue_case(Tensor (*function)(Tensor), int64_t width) {
    const Tensors sorted = emit("sort_choices", {random_ids("choices", {150, 1}, 0, 2)}, {{"experts", 3}});
    const Groups groups{sorted[2], sorted[3]};
    const auto layer = [&](const char* name, Tensor rows, int64_t out) {
        return grouped_matmul(rows, probe(name, {3, out, rows.dim(-1)}) * 0.25, groups, {.transpose_b = true});
    };
    const Tensor rows = emit("dispatch", {probe("x", {150, 8}), {}, sorted[0], sorted[1]})[0];
    const Tensor hidden = function(add_bias(layer("up", rows, width), probe("bias", {3, width}, f32), groups));
    return {emit("combine", {layer("down", hidden, 8), {}, sorted[0], sorted[1]})[0]};
}

template <bool gated>
Plugins activation(const std::string& name, const char* help, Tensor (*function)(Tensor),
                   Tensors (*compose)(const Node&) = nullptr) {
    return op({.name = name,
               .help = help,
               .infer = infer<gated>,
               .gradient = gradient,
               .compose = compose,
               .flags = gated ? LATHE_OP_FUSED : 0}) +
           op({.name = name + "_backward",
               .infer = infer<gated>,
               .in_place = {result_output, x_input, again_output, dy_input}}) +
           late_rewrite({name + "_again", "Has the gradient write the result again, which then need not be kept"},
                        name + "_backward", spare_result) +
           op_cases_with_fp16(name + "/aligned", std::bind_front(mlp_case, function, 70, 128)) +
           op_cases(name + "/ragged", std::bind_front(mlp_case, function, 9, 86));
}

LATHE_PLUGIN(activation<false>("silu", "x * sigmoid(x)", silu),
             activation<false>("gelu", "x times the normal distribution function, or its tanh form",
                               [](Tensor x) { return gelu(x); }),
             activation<true>("swiglu", "silu(a) * b for the halves (a, b) of the last axis", swiglu,
                              compose_gated<true>),
             activation<true>("geglu", "gelu(a) * b for the halves (a, b) of the last axis", geglu,
                              compose_gated<false>),
             late_rewrite({"activation_peaks", "Finds a quantizer's bound while an activation writes"}, "absmax_scale",
                          fuse_peaks),
             late_rewrite({"activation_sums", "Sums a bias's gradient while an activation's is written"}, "column_sums",
                          fuse_sums),
             op_cases("gelu/tanh", std::bind_front(
                                       mlp_case, +[](Tensor x) { return gelu(x, true); }, 40, 64)),
             late_rewrite({"activation_epilogue", "Applies the experts' scales and bias while an activation reads"},
                          "grouped_matmul", take_epilogue),
             op_cases_with_fp16("swiglu/epilogue", std::bind_front(epilogue_case, swiglu, 32)),
             op_cases("gelu/epilogue", std::bind_front(
                                           epilogue_case, +[](Tensor x) { return gelu(x); }, 11)),
             op_cases("swiglu/peaks", peaks_case), op_cases("swiglu/experts", experts_case));

}  // namespace
}  // namespace lathe::activation
