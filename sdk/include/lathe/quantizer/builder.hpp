// The graph side of every block quantizer: which nodes a request becomes, and the rules of the quantizer's op.
#pragma once

#include <lathe/op.hpp>
#include <lathe/operand.hpp>
#include <lathe/quantizer/block.hpp>

namespace lathe::detail {

// What the graph needs to know of a block quantizer.
struct BlockQuantizer {
    std::string name;
    Record attributes;  // its options
    BlockFormat format;
    Rotation rotation;
    double factor;
    bool stochastic;
    bool masked;

    std::string op() const { return "quantize." + name; }

    Quantized apply(const QuantizeRequest& request) const {
        const Type type = request.x.values.type();
        if (request.rows) require_whole_spans(request, type.columns(), "its last axis");
        if (request.columns) {
            require_whole_spans(request, type.rows(), request.role == "weight" ? "its outputs" : "its token count");
        }
        const Tensor drawn = drawn_rotation(request);
        Operand form{.factor = factor, .basis = rotation.size == 1 ? "" : text("Hadamard ", rotation.size)};
        if (drawn) form.basis = text("the rotation of ", rotation.size, " drawn for ", request.layer);
        const DType dtype = carrier(request);
        if (is_fp8(dtype)) form.scale = carrier_scale(request.x, dtype);

        Record call = attributes;
        const int64_t samples = settings().get<int64_t>("samples");
        call.merge({{"name", request.name},
                    {"rows_per_sample", request.role == "weight" ? 0 : type.rows() / samples},
                    {"dtype", dtype},
                    {"masked", masked}});
        Quantized result{form, form};
        if (fits_one_kernel(request, drawn)) {
            call.merge({{"rotation", rotation.size},
                        {"x_factor", request.x.factor},
                        {"rows", request.rows},
                        {"columns", request.columns}});
            const Tensor key = stochastic ? step_clock() : Tensor();
            const Tensors outputs = emit(op(), {request.x.values, request.x.scale, drawn, key, {}, form.scale}, call);
            result.rows.values = outputs[rows_output];
            result.columns.values = outputs[columns_output];
        } else {
            if (request.rows) result.rows.values = composed(request, false, drawn, form.scale, call);
            if (request.columns) result.columns.values = composed(request, true, drawn, form.scale, call);
        }
        return result;
    }

private:
    void require_whole_spans(const QuantizeRequest& request, int64_t length, const char* axis) const {
        const int multiple = std::max(span, rotation.size);
        require(length % multiple == 0, request.layer, ": ", name, " cannot quantize the ", request.role, " along ",
                axis, ", because ", length, " is not a multiple of ", multiple);
    }

    // Signs, or a whole matrix. All operands of a layer's backward pass find the first one's draw.
    Tensor drawn_rotation(const QuantizeRequest& request) const {
        if (rotation.redraw == Rotation::Redraw::none) return {};
        if (!request.redraw) {
            note(name + ": rerotate has no effect on an operand that no backward scheme redraws");
            return {};
        }
        const std::string key = request.layer + ".rotation";
        if (const Tensor known = find(key)) return known;
        const char* source = rotation.redraw == Rotation::Redraw::signs ? "random_signs" : "random_orthogonal";
        return named(key, emit(source, {step_clock()}, {{"name", key}, {"size", rotation.size}})[0]);
    }

    // An E2M1 value times a power of two is exact in FP8, as long as the scales of a tensor lie close enough.
    DType carrier(const QuantizeRequest& request) const {
        const Record run = settings();
        const auto wanted = run.get<std::string>("carrier");
        const bool fits = format.element == e2m1 && format.scale == e8m0;
        require(fits || wanted != "fp8", name, ": train.carrier = \"fp8\" needs E2M1 elements under E8M0 scales");
        const bool fast = fits && compute_dtype() == bf16 && run.get("fp8_products", false);
        if (wanted == "fp8" || (wanted == "auto" && fast)) {
            note(name + ": carried in FP8 (E4M3; E5M2 for gradients) under one scale per tensor");
            return request.role == "gradient" ? f8_e5m2 : f8_e4m3;
        }
        note(text(name, ": carried in ", compute_dtype() == bf16 ? "bf16" : "fp32"));
        return compute_dtype();
    }

    // A rotation grows no value by more than sqrt(size), and rounding crosses no power of two.
    Tensor carrier_scale(const Operand& x, DType dtype) const {
        const double top = dtype == f8_e4m3 ? 256 : 32768;
        const double factor_to_top = std::abs(x.factor) * std::sqrt(static_cast<double>(rotation.size)) / top;
        return emit("absmax_scale", {x.values, x.scale}, {{"factor", factor_to_top}})[0];
    }

    bool fits_one_kernel(const QuantizeRequest& request, Tensor drawn) const {
        const bool bound = find(request.name + ".rows.uniform") || find(request.name + ".columns.uniform");
        if (bound || !settings().get<bool>("fuse")) return false;
        if (rotation.size <= span && (!drawn || drawn.type().rank() == 1)) return true;
        note(name + ": rotated by a separate fp32 product, as the fused kernel takes only Hadamard sizes up to 32");
        return false;
    }

    // Transposition, rotation and draws as nodes of their own.
    Tensor composed(const QuantizeRequest& request, bool along_columns, Tensor drawn, Tensor scale, Record call) const {
        const Type type = request.x.values.type();
        Tensor z = request.x.as(f32).values;
        if (along_columns) z = transpose(reshape(z, {type.rows(), type.columns()}));
        if (rotation.size > 1) {
            const bool dense = drawn && drawn.type().rank() == 2;
            const Tensor matrix = dense ? drawn : emit("hadamard_matrix", {drawn}, {{"size", rotation.size}})[0];
            const Tensor blocks = reshape(z, {type.size() / rotation.size, rotation.size});
            z = reshape(matmul(blocks, matrix, {.dtype = f32, .exact = true}), z.shape());
        }
        call.merge({{"rotation", 1}, {"x_factor", request.x.factor}, {"rows", true}, {"columns", false}});
        Tensor draws;
        if (stochastic) {
            const Record layout = Record(call).merge({{"shape", z.shape()}, {"along_columns", along_columns}});
            draws = named(request.name + (along_columns ? ".columns.uniform" : ".rows.uniform"),
                          emit("rounding_draws", {step_clock()}, layout)[0]);
        }
        return emit(op(), {z, {}, {}, {}, draws, scale}, call)[rows_output];
    }
};

inline Types infer_quantized(const Signature& call) {
    const Type x = call.input(x_input);
    const auto dtype = call.get<DType>("dtype");
    const bool rows = call.get<bool>("rows");
    return {rows ? x.as(dtype) : Type(), rows && call.get<bool>("masked") ? Type{i32, {x.size() / span}} : Type(),
            call.get<bool>("columns") ? Type{dtype, {x.columns(), x.rows()}} : Type()};
}

// Straight through the rounding where the mask allows, and back through the rotation.
inline Tensors quantized_gradient(const Node& node) {
    require(!node.gradients[columns_output], "an operand that is quantized along its columns has no gradient");
    const Tensor gradient = node.gradients[rows_output];
    const Tensor mask = node.outputs[mask_output];
    if (!mask && node.get<int>("rotation") == 1) return {gradient};
    return emit("unrotate", {gradient, mask, node.input(signs_input)}, {{"size", node.get<int>("rotation")}});
}

template <class Q>
BlockQuantizer summarise(const std::string& name, Options& options) {
    [[maybe_unused]] const Q quantizer = construct<Q>(options);
    BlockQuantizer summary{name, {}, Q::format, {}, 1, TakesDraws<Q>, HasMask<Q>};
    for (const auto& [key, value] : options.values()) summary.attributes.set(text(option_prefix, key), value);
    if constexpr (requires { quantizer.rotation; }) summary.rotation = quantizer.rotation;
    if constexpr (requires { quantizer.factor; }) summary.factor = quantizer.factor;
    if constexpr (requires { quantizer.stochastic; }) summary.stochastic = quantizer.stochastic;
    return summary;
}

template <class Q>
class BlockQuantizerPlugin {
public:
    BlockQuantizerPlugin(Options& options, const std::string& name) : summary_(summarise<Q>(name, options)) {}

    Record facts() const {
        return {{"depends_on_layout", summary_.stochastic || summary_.rotation.redraw != Rotation::Redraw::none}};
    }
    Record build(const Record& request) const { return summary_.apply(QuantizeRequest::from(request)).record(); }

private:
    BlockQuantizer summary_;
};

// Both orientations over more than one tile, a ragged edge, and the gradient.
template <class Q>
Tensors quantizer_case(const std::string& name) {
    Options options(Record{{"rerotate", "signs"}});
    const BlockQuantizer quantizer = summarise<Q>(name, options);
    const int64_t unit = std::max(span, quantizer.rotation.size);
    const Operand x{probe("x", {5 * unit, 3 * unit})};
    const Operand e{cast(normal("e", {5 * unit, 3 * unit}), compute_dtype())};
    const Operand ragged{normal("ragged", {unit, 43})};
    const Quantized forward = quantizer.apply({"layer", "x", "activation", x, true, false, true});
    const Quantized both = quantizer.apply({"layer", "e", "gradient", e, true, true, true});
    const Quantized turned = quantizer.apply({"layer", "w", "weight", ragged, false, true, true});
    Tensors outputs;
    for (const Operand& operand : {forward.rows, both.rows, both.columns, turned.columns}) {
        outputs.push_back(operand.as(f32).values);
    }
    return outputs;
}

template <class Q>
Plugins quantizer_graph_side(const About& about) {
    const auto outputs = [name = about.name] { return quantizer_case<Q>(name); };
    Plugins all = builder<BlockQuantizerPlugin<Q>>("quantizer", about, about.name) +
                  op({.name = "quantize." + about.name, .infer = infer_quantized, .gradient = quantized_gradient}) +
                  op_case({about.name + "/fp32", outputs, "fp32", false, 0.002}) +
                  op_case({about.name + "/bf16", outputs, "bf16", false, 0.002, "bf16"});
    if (Q::format.element == e2m1 && Q::format.scale == e8m0) {
        all = all + op_case({about.name + "/fp8", outputs, "bf16", false, 0.002, "fp8"});
    }
    return all;
}

}  // namespace lathe::detail
