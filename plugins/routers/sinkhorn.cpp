// Megatron's router of 2023. It has no loss of its own, and learns through the gate alone.
#include <lathe/router.hpp>

namespace lathe {
namespace {

class Sinkhorn {
public:
    explicit Sinkhorn(Options& options)
        : k_(options.count("k", 1, "Experts for each token; the gate is a sigmoid for one, and a softmax for more")),
          attributes_{{"tolerance", options.amount("tolerance", 1e-4, "Of the mean change in the experts' factors")},
                      {"rounds", options.count("max_rounds", 1000, "Where the iteration stops even so")}} {}

    // Training balances the tokens of one micro-batch against each other.
    static Record facts() {
        return {{"depends_on_layout", true}, {"changeable_keys", Strings{"tolerance", "max_rounds"}}};
    }

    Routing route(const std::string& layer, Tensor logits) const {
        const Tensor choices =
            top_k(training() ? named(layer + ".plan", emit("sinkhorn", {logits}, attributes_)[0]) : logits, k_);
        return {choices, k_ == 1 ? sigmoid(pick(logits, choices)) : pick(softmax(logits, false, f32), choices)};
    }

private:
    int64_t k_;
    Record attributes_;
};

LATHE_PLUGIN(router<Sinkhorn>({"sinkhorn", "Balances each micro-batch over the experts in training"}));

}  // namespace
}  // namespace lathe
