#include <lathe/op.hpp>

namespace lathe {
namespace {

class AdamW {
public:
    explicit AdamW(Options& options)
        : rate_(options.amount("lr", 1e-3, "The peak learning rate")),
          betas_(options.get("betas", Floats{0.9, 0.95}, "Decay of the first and second moment")),
          epsilon_(options.amount("epsilon", 1e-8, "Added outside the square root")),
          decay_(options.amount("weight_decay", 0.1, "Decoupled; on matrices, not on embeddings, the head or gains")) {
        const auto valid = [](double beta) { return beta >= 0 && beta < 1; };
        if (betas_.size() != 2 || !valid(betas_[0]) || !valid(betas_[1])) {
            options.reject("betas", "must be two numbers from 0 up to, but not including, 1");
        }
    }

    Record facts() const { return {{"lr", rate_}}; }

    Record build(const Record& request) const {
        const auto names = request.get<Strings>("names");
        const auto roles = request.get<Strings>("roles");
        const auto parameters = request.get<Tensors>("parameters");
        const auto gradients = request.get<Tensors>("gradients");
        Record attributes{{"beta1", betas_[0]}, {"beta2", betas_[1]}, {"epsilon", epsilon_}};
        const Tensor corrections = emit("adam_corrections", {request.get<Tensor>("update")}, attributes)[0];
        for (size_t i = 0; i < parameters.size(); ++i) {
            const Tensors updated{parameters[i], state(names[i] + ".adam_m", fill(parameters[i].shape(), 0)),
                                  state(names[i] + ".adam_v", fill(parameters[i].shape(), 0))};
            Tensors operands = updated;
            operands.insert(operands.end(), {gradients[i], request.get<Tensor>("lr"),
                                             request.get<Tensor>("gradient_scale"), corrections});
            const Tensors results =
                emit("adamw", operands, attributes.set("decay", roles[i] == "matrix" ? decay_ : 0.0));
            for (size_t k = 0; k < updated.size(); ++k) assign(updated[k], results[k], Each::update);
        }
        return {};
    }

private:
    double rate_;
    Floats betas_;
    double epsilon_;
    double decay_;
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
