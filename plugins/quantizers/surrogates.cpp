// Quantizers whose gradient is that of a smooth stand-in: AdaBin's signs, and plain noise.
#include "composed.hpp"

namespace lathe {
namespace {

class Noise : public ComposedQuantizer {
public:
    explicit Noise(Options& options)
        : level_(std::exp2(-options.amount("bits", 4, "The noise is 2^-bits of each row's deviation"))) {}

    static Record facts() { return {{"depends_on_layout", true}}; }

private:
    Rounded round(const QuantizeRequest& /*request*/, Tensor z, const std::string& name) const override {
        return {emit("row_noise", {z, named(name + ".noise", normal(name, z.shape()))}, {{"level", level_}})[0]};
    }

    double level_;
};

class AdaBinWeight : public ComposedQuantizer {
public:
    explicit AdaBinWeight(Options& options)
        : attributes_{{"k", options.amount("k", 10, "The height of the stand-in k tanh(t u)")},
                      {"t", options.amount("t", 0.1, "Its steepness")}} {}

private:
    Rounded round(const QuantizeRequest& /*request*/, Tensor z, const std::string& /*name*/) const override {
        return {emit("row_signs", {z}, attributes_)[0]};
    }

    Record attributes_;
};

class AdaBinActivation : public ComposedQuantizer {
public:
    explicit AdaBinActivation(Options& options) {
        const double alpha = options.amount("alpha", 1, "Half the distance between the two levels");
        const double beta = options.get("beta", 0.0, "Their centre");
        if (alpha == 0) options.reject("alpha", "must be positive");
        attributes_ = {{"alpha", alpha},
                       {"beta", beta},
                       {"centre", read_upstream(options, "centre, beta x alpha") ? alpha * beta : beta}};
    }

private:
    Rounded round(const QuantizeRequest& /*request*/, Tensor z, const std::string& /*name*/) const override {
        return {emit("fixed_signs", {z}, attributes_)[0]};
    }

    Record attributes_;
};

Tensors noise_gradient(const Node& node) {
    return emit("row_noise_backward", {node.inputs[0], node.inputs[1], node.gradients[0]}, node.attributes);
}
Tensors signs_gradient(const Node& node) {
    return emit("row_signs_backward", {node.inputs[0], node.gradients[0]}, node.attributes);
}

LATHE_PLUGIN(
    composed_quantizer<Noise>({"NoiseQuantizer", "Adds Gaussian noise instead of rounding; the gradient is exact"}),
    composed_quantizer<AdaBinWeight>({"AdaBinWeightQuantizer", "Each row's mean, plus or minus its deviation"}),
    composed_quantizer<AdaBinActivation>({"AdaBinActivationQuantizer", "Two fixed levels, with a triangular gradient"}),
    op({.name = "row_noise", .infer = like_first, .gradient = noise_gradient}),
    op({.name = "row_noise_backward", .infer = like_first}),
    op({.name = "row_signs", .infer = like_first, .gradient = signs_gradient}),
    op({.name = "row_signs_backward", .infer = like_first}),
    op({.name = "fixed_signs",
        .infer = [](const Signature& call) { return Types(2, call.input(0)); },
        .gradient = gradient_by_slope}),
    op_case({"row_noise/ragged", [] {
                 return emit("row_noise", {probe("x", {5, 43}), normal("noise", {5, 43})}, {{"level", 0.5}});
             }}));

}  // namespace
}  // namespace lathe
