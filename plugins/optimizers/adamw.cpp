#include "common.hpp"

namespace lathe {
namespace {

class AdamW {
public:
    explicit AdamW(Options& options)
        : rate_(options.amount("lr", 1e-3, "The peak learning rate")), adam_(options), decay_(options, 0.1) {}

    Record facts() const { return {{"lr", rate_}}; }

    Record build(const Record& request) const {
        const Update update(request);
        decay_.note_if_idle(update);
        adam_.apply(update, update.parameters, rate_, decay_);
        return {};
    }

private:
    double rate_;
    Adam adam_;
    WeightDecay decay_;
};

Tensors update_case() {
    const Record attributes{{"beta1", 0.9}, {"beta2", 0.95}, {"epsilon", 1e-8}, {"decay", 0.1}};
    const Shape shape{13, 171};
    const Tensor spread = normal("v", shape);
    return emit("adamw",
                {normal("p", shape), normal("m", shape), spread * spread, normal("g", shape), fill({}, 0.3),
                 fill({}, 0.5), emit("adam_corrections", {fill({}, 3)}, attributes)[0]},
                attributes);
}

LATHE_PLUGIN(builder<AdamW>("optimizer", {"adamw", "Adam with bias correction and decoupled weight decay"}),
             op({.name = "adam_corrections",
                 .infer =
                     [](const Signature&) {
                         return Types{{f32, {2}}};
                     }}),
             op({.name = "adamw",
                 .help = "One update of a parameter and its two moments",
                 .infer = [](const Signature& call) { return Types(3, call.input(0)); },
                 .in_place = {0, 0, 1, 1, 2, 2}}),
             op_case({"adamw/update", update_case}));

}  // namespace
}  // namespace lathe
