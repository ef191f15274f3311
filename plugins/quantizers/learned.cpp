// Integer grids whose step, and perhaps offset, are parameters: LSQ, LSQ+ and PACT.
#include "composed.hpp"

namespace lathe {
namespace {

enum class Method { lsq, lsq_plus_weight, lsq_plus_activation, pact };

class Learned : public ComposedQuantizer {
public:
    Learned(Options& options, Method method) : has_offset_(method == Method::lsq_plus_activation) {
        const int64_t bits = read_bits(options);
        const bool raised = options.get("raise_zero", true, "Levels lie at halves, so that zero is not one");
        const bool positive = options.get("all_positive", false, "Levels start at zero");
        if (bits == 1 && !positive)
            options.reject(
                "bits", "must be at least 2 without all_positive, since the step's gradient divides by the top level");
        const auto n = static_cast<double>(int64_t{1} << bits);
        const bool plus = method == Method::lsq_plus_weight || has_offset_;
        attributes_ = {{"low", positive ? 0 : -n / 2},
                       {"high", positive ? n - 1 : n / 2 - 1},
                       {"raise", raised ? 0.5 : 0.0},
                       {"bound", plus ? gaussian_bound(static_cast<double>(bits)) : 0.0},
                       {"pact", method == Method::pact},
                       {"passes", method != Method::pact || !read_upstream(options, "zero gradient for the input")}};
    }

    static Record facts() { return {{"depends_on_layout", true}, {"spans_samples", true}}; }

private:
    static Tensor declared(const std::string& name, bool trained) {
        if (const Tensor known = find(name)) return known;
        return trained ? parameter(name, fill({}, 0)) : state(name, fill({}, 0));
    }

    // The first training batch sets the parameters, and the flag that says so is checkpointed with them.
    Rounded round(const QuantizeRequest& request, Tensor z, const std::string& /*name*/) const override {
        require(!request.columns && request.role != "gradient", request.layer,
                ": a learned quantizer cannot serve the backward pass, where nothing would train it");
        const Tensors stored{declared(request.name + ".step", true),
                             has_offset_ ? declared(request.name + ".offset", true) : Tensor(),
                             declared(request.name + ".started", false)};
        const Tensors current = emit("learned_start", {stored[0], stored[1], stored[2], z}, attributes_);
        for (size_t i = 0; i < stored.size(); ++i) {
            if (stored[i]) assign(stored[i], current[i], Each::micro_batch);
        }
        const Tensors outputs =
            emit("learned_round", {z, current[0], current[1]}, Record(attributes_).set("clipped", inspecting()));
        return {outputs[0], outputs[1]};
    }

    bool has_offset_;
    Record attributes_;
};

Types infer_start(const Signature& call) { return {call.input(0), call.input(1), call.input(2)}; }
Types infer_round(const Signature& call) { return {call.input(0), call.get<bool>("clipped") ? call.input(0) : Type()}; }

// dx, and each row's share of the step's and the offset's gradient.
Types infer_round_backward(const Signature& call) {
    return {call.input(0), call.input(0).per_row(f32), call.input(0).per_row(f32)};
}

Tensors round_gradient(const Node& node) {
    const Tensors parts = emit("learned_round_backward",
                               {node.inputs[0], node.inputs[1], node.inputs[2], node.gradients[0]}, node.attributes);
    const double damping = node.get<bool>("pact")
                               ? 1
                               : 1 / std::sqrt(node.get<double>("high") * static_cast<double>(parts[0].type().size()));
    return {parts[0], sum(parts[1]) * damping, sum(parts[2]) * damping};
}

LATHE_PLUGIN(
    composed_quantizer<Learned>({"LSQQuantizer", "Integer grid with a learned step"}, Method::lsq),
    composed_quantizer<Learned>({"LSQPlusWeightQuantizer", "LSQ, with the step started from the RMS"},
                                Method::lsq_plus_weight),
    composed_quantizer<Learned>({"LSQPlusActivationQuantizer", "LSQ+, with a learned offset too"},
                                Method::lsq_plus_activation),
    composed_quantizer<Learned>({"PACTQuantizer", "Integer grid whose step learns from the clipped values alone"},
                                Method::pact),
    op({.name = "learned_start", .infer = infer_start, .gradient = [](const Node& node) { return node.gradients; }}),
    op({.name = "learned_round", .infer = infer_round, .gradient = round_gradient}),
    op({.name = "learned_round_backward", .infer = infer_round_backward}));

}  // namespace
}  // namespace lathe
