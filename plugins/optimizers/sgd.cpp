#include "common.hpp"

namespace lathe {
namespace {

// As in PyTorch, the decay joins the gradient.
class Sgd {
public:
    explicit Sgd(Options& options)
        : rate_(options.amount("lr", 0.1, "The peak learning rate")),
          momentum_(read_momentum(options, 0)),
          nesterov_(options.get("nesterov", false, "Look ahead along the velocity")),
          decay_(options, 0) {
        if (nesterov_ && momentum_ == 0) options.reject("nesterov", "needs a momentum above 0");
    }

    Record facts() const { return {{"lr", rate_}}; }

    Record build(const Record& request) const {
        const Update update(request);
        decay_.note_if_idle(update);
        for (const Parameter& parameter : update.parameters) {
            Tensor step = update.clipped(parameter);
            if (decay_.of(parameter) > 0) step = step + parameter.value * decay_.of(parameter);
            if (momentum_ > 0) {
                const Tensor old = parameter.moment("velocity");
                const Tensor velocity = old * momentum_ + step;
                assign(old, velocity, Each::update);
                step = nesterov_ ? step + velocity * momentum_ : velocity;
            }
            update.move(parameter, step * -rate_);
        }
        return {};
    }

private:
    double rate_;
    double momentum_;
    bool nesterov_;
    WeightDecay decay_;
};

LATHE_PLUGIN(builder<Sgd>("optimizer", {"sgd", "Gradient descent, with optional momentum"}));

}  // namespace
}  // namespace lathe
