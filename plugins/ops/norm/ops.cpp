#include <lathe/layers.hpp>
#include <lathe/rewrite.hpp>

#include "operands.hpp"

namespace lathe {
namespace {

Types infer_norm(const Signature& call) {
    const Type x = call.input(norm_forward::x);
    require_same_shape(call.input(norm_forward::gain), {f32, {x.columns()}});
    return {x.as(call.get<DType>("dtype")), x.per_row(f32), call.input(norm_forward::branch) ? x.as(f32) : Type()};
}

Types infer_norm_backward(const Signature& call) {
    const Type x = call.input(norm_backward::x);
    return {x.as(f32), {f32, {x.columns()}}, x.as(call.attributes.get("also", absent))};
}

Tensors norm_gradient(const Node& node) {
    using namespace norm_forward;
    const Tensors results =
        emit("rms_norm_backward", {node.inputs[x], node.inputs[gain], node.outputs[inverse], node.gradients[y]});
    return {results[norm_backward::dx], results[norm_backward::dgain]};
}

void fuse_residual(Found norm) {
    const Tensor stream = norm.inputs[norm_forward::x];
    const Found sum = producer(stream);
    if (sum.op != "add" || norm.input(norm_forward::branch) || stream.dtype() != f32) return;
    if (depends_on(norm.inputs[norm_forward::gain], sum)) return;
    norm.inputs[norm_forward::x] = sum.inputs[0];
    norm.set_input(norm_forward::branch, sum.inputs[1]);
    replace(stream, rebuild(norm)[norm_forward::stream]);
}

void fuse_cast(const Found& cast) {
    const Tensor wide = cast.inputs[0];
    Found source = producer(wide);
    if (!source || wide != source.outputs[0] || cast.input(1) || cast.get<DType>("dtype") != bf16) return;
    if (source.op == "rms_norm" && use_count(wide) == 1 && wide.dtype() == f32) {
        source.attributes.set("dtype", bf16);
        replace(cast.outputs[0], rebuild(source)[norm_forward::y]);
    } else if (source.op == "rms_norm_backward") {
        source.attributes.set("also", bf16);
        replace(cast.outputs[0], rebuild(source)[norm_backward::narrow_dx]);
    }
}

// Two residual steps, so that every rewrite applies.
Tensors residual_case(int64_t rows, int64_t width) {
    Tensor x = probe("x", {rows, width}, f32);
    for (const char* name : {"first", "second"}) {
        const Tensor normed = rms_norm(x, probe(text(name, ".gain"), {width}, f32), 1e-5);
        x = x + Linear({name}, width, width, 0.1)(normed);
    }
    return {x};
}

LATHE_PLUGIN(op({.name = "rms_norm",
                 .help = "gain * x / rms(x) over the last axis",
                 .infer = infer_norm,
                 .gradient = norm_gradient}),
             op({.name = "rms_norm_backward",
                 .infer = infer_norm_backward,
                 .in_place = {norm_backward::dx, norm_backward::addend}}),
             rewrite({"add_rms_norm", "Adds a branch to the residual stream while normalising it"}, "rms_norm",
                     fuse_residual),
             rewrite({"rms_norm_cast", "Lets a norm, or its gradient, write bf16"}, "cast", fuse_cast),
             accumulating_rewrite("rms_norm_backward", norm_backward::addend),
             op_cases("rms_norm/residual", [] { return residual_case(37, 64); }),
             op_cases("rms_norm/ragged", [] { return residual_case(5, 43); }), op_cases("rms_norm/wide", [] {
                 return Tensors{rms_norm(probe("x", {3, 4200}), probe("gain", {4200}, f32), 1e-5)};
             }));

}  // namespace
}  // namespace lathe
