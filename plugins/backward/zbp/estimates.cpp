#include "estimates.hpp"

namespace lathe::zbp {
namespace {

Record attributes_of(const Probing& probing, const Input& input) {
    return probing.record().merge(
        {{"name", input.name}, {"site", input.site}, {"rows_per_sample", input.rows_per_sample}});
}

}  // namespace

Tensors directions(const Probing& probing, const std::string& name, int64_t site) {
    return emit("zbp_directions", {step_clock()}, probing.record().merge({{"name", name}, {"site", site}}));
}

Tensor perturbed(const Probing& probing, const Input& input, Tensor directions, int64_t index, double sign,
                 int64_t part, int64_t parts) {
    const Record which{{"index", index}, {"sign", sign}, {"part", part}, {"parts", parts}};
    return emit("zbp_perturb", {input.x, step_clock(), input.origins, directions},
                attributes_of(probing, input).merge(which))[0];
}

Tensor by_evaluating(const Probing& probing, const Input& input, const Evaluate& box, Tensor gradient, Readout readout,
                     int64_t parts) {
    const Tensor shared = directions(probing, input.name, input.site)[0];
    const Tensor unmoved = probing.central ? Tensor() : box(perturbed(probing, input, shared, 0, 0));
    const int64_t sites = input.x.type().size() / input.site / parts;
    require(gradient.type().size() % sites == 0, input.name, ": ", sites, " sites cannot share out ", gradient.type());
    Tensor total;
    for (int64_t part = 0; part < parts; ++part) {
        for (int64_t index = 0; index < probing.count; ++index) {
            const auto moved = [&](double sign) {
                return box(perturbed(probing, input, shared, index, sign, part, parts));
            };
            const Tensor above = moved(1), below = probing.central ? moved(-1) : unmoved;
            Tensor changes =
                emit("zbp_read", {gradient, above, below}, {{"outputs_each", gradient.type().size() / sites}})[0];
            if (readout != Readout::own_token) {
                const Shape by_token{input.x.dim(0), input.x.dim(1), sites / input.x.dim(0) / input.x.dim(1)};
                changes = emit("zbp_suffix", {reshape(changes, by_token)},
                               {{"whole", readout == Readout::whole_sequence}})[0];
            }
            const Record which{{"index", index}, {"part", part}, {"parts", parts}};
            total = emit("zbp_gather", {input.x, step_clock(), input.origins, shared, changes, total},
                         attributes_of(probing, input).merge(which))[0];
        }
    }
    return total;
}

Tensor by_projecting(const Probing& probing, const Input& input) {
    const Tensors shared = directions(probing, input.name, input.site);
    return emit("zbp_project", {input.x, step_clock(), input.origins, shared[0], shared[1]},
                attributes_of(probing, input))[0];
}

bool is_fused_activation(const std::string& op) {
    return op == "silu" || op == "swiglu" || op == "gelu" || op == "geglu";
}

Tensor through_activation(const Probing& probing, const Input& input, const std::string& op, const Record& attributes,
                          Tensor gradient) {
    const Tensors shared = directions(probing, input.name, input.site);
    return emit("zbp_activation", {input.x, step_clock(), input.origins, shared[0], shared[1], gradient},
                attributes_of(probing, input).merge(attributes).set("function", op))[0];
}

Tensors through_attention(const Probing& probing, const Attention& box, Tensor gradient) {
    Tensors operands;
    for (const Tensor x : box.qkv) operands.push_back(cast(x, gradient.dtype()));
    operands.insert(operands.end(), {gradient, step_clock()});
    const int64_t site = gradient.dim(-1);
    // One probe along each channel gives the values' exact gradient.
    const Probing of_values = box.exact_v ? Probing{site, "axes"} : probing;
    operands.push_back(directions(probing, box.name + ".q", site)[0]);
    operands.push_back(directions(probing, box.name + ".k", site)[0]);
    operands.push_back(directions(of_values, box.name + ".v", site)[0]);
    operands.push_back(box.documents);
    return emit("zbp_attention", operands,
                probing.record().merge({{"name", box.name},
                                        {"causal", box.causal},
                                        {"scale", box.scale},
                                        {"exact_v", box.exact_v},
                                        {"window", box.window}}));
}

}  // namespace lathe::zbp
