// The router of today's Megatron, of Mixtral and of DeepSeek-V3.
#include <lathe/groups.hpp>
#include <lathe/router.hpp>

namespace lathe {
namespace {

Tensor shares(Tensor x) { return emit("shares", {x})[0]; }

class TopK {
public:
    explicit TopK(Options& options)
        : k_(options.count("k", 2, "Experts for each token")),
          score_(options.choice("score", {"softmax", "softmax_first", "sigmoid"},
                                "The gates; softmax is over the chosen experts, and softmax_first over all")),
          gate_scale_(options.amount("gate_scale", 1, "Multiplies the gates")),
          balance_(options.amount("balance_loss", 0, "The weight of the load-balancing loss; 1e-2 is usual")),
          pooled_(options.choice("balance_over", {"layer", "model"},
                                 "Where loads are compared; Mixtral in transformers pools the model") == "model"),
          z_loss_(options.amount("z_loss", 0, "The weight of the logits' squared log-sum-exp; 1e-3 is usual")),
          bias_rate_(options.amount("bias_rate", 0,
                                    "Loss-free balancing: each update's change to an expert's bias; 1e-3 is usual")),
          capacity_(
              options.amount("capacity", 0, "The most choices that an expert takes, over the mean; 0 drops none")),
          drop_lowest_(options.choice("drop", {"lowest", "last"}, "Which choices a full expert drops") == "lowest") {
        if (k_ == 1 && score_ == "softmax")
            options.reject("score", "gives a constant gate for k = 1; use softmax_first or sigmoid");
        if (bias_rate_ > 0 && score_ != "sigmoid") options.reject("bias_rate", "needs score = \"sigmoid\"");
        if (pooled_ && balance_ == 0) options.reject("balance_over", "has no effect without a balance_loss");
        if (!drop_lowest_ && capacity_ == 0) options.reject("drop", "has no effect without a capacity");
        if (gate_scale_ == 0) options.reject("gate_scale", "must be positive");
    }

    Record facts() const {
        return {{"depends_on_layout", balance_ > 0 || capacity_ > 0},
                {"changeable_keys", Strings{"balance_loss", "balance_over", "z_loss", "capacity", "drop"}}};
    }

    Routing route(const std::string& layer, Tensor logits) const {
        const int64_t experts = logits.dim(1);
        const Tensor scores = score_ == "sigmoid"   ? sigmoid(logits)
                              : score_ == "softmax" ? logits
                                                    : softmax(logits, false, f32);
        const Tensor bias = bias_rate_ > 0 ? state(layer + ".balance_bias", fill({experts}, 0)) : Tensor();
        Routing routing{top_k(scores, k_, bias)};
        routing.gates = pick(scores, routing.choices);
        if (score_ == "softmax") routing.gates = softmax(routing.gates, false, f32);
        if (score_ == "sigmoid" && k_ > 1) routing.gates = shares(routing.gates);
        if (gate_scale_ != 1) routing.gates = routing.gates * gate_scale_;

        if (training()) add_losses(layer, logits, scores, bias ? top_k(scores, k_) : routing.choices);
        if (capacity_ > 0) {
            const double most =
                std::ceil(capacity_ * static_cast<double>(k_ * logits.dim(0)) / static_cast<double>(experts));
            routing.choices = emit("limit_choices", {routing.choices, drop_lowest_ ? routing.gates : Tensor()},
                                   {{"experts", experts}, {"capacity", static_cast<int64_t>(std::min(most, 1e18))}})[0];
        }
        if (bias && training()) {
            const Tensor loads =
                pool(layer + ".sent", count_choices(routing.choices, experts), Reduction::sum, Each::update);
            assign(bias, emit("balance_bias", {bias, loads}, {{"rate", bias_rate_}})[0], Each::update);
        }
        return routing;
    }

    void finish(const Strings& layers) const {
        if (!pooled_ || !training()) return;
        Tensor loads, masses;
        double rows = 0;
        for (const std::string& layer : layers) {
            loads = loads ? loads + find(layer + ".wanted") : find(layer + ".wanted");
            masses = masses ? masses + find(layer + ".mass") : find(layer + ".mass");
            rows += static_cast<double>(find(layer + ".logits").dim(0));
        }
        add_balance_loss(loads, masses, rows * rows);
    }

private:
    // `wanted` is the choice without the bias, and before any drop.
    void add_losses(const std::string& layer, Tensor logits, Tensor scores, Tensor wanted) const {
        const auto tokens = static_cast<double>(logits.dim(0));
        if (z_loss_ > 0) {
            const Tensor level = emit("logsumexp", {logits})[0];
            add_loss("z_loss", sum(level * level) * (z_loss_ / tokens));
        }
        if (balance_ == 0) return;
        const Tensor probabilities = score_ == "sigmoid"   ? shares(scores)
                                     : score_ == "softmax" ? softmax(logits, false, f32)
                                                           : scores;
        const Tensor loads = named(layer + ".wanted", count_choices(wanted, logits.dim(1)));
        const Tensor masses = named(layer + ".mass", column_sums(probabilities));
        if (!pooled_) add_balance_loss(loads, masses, static_cast<double>(k_) * tokens * tokens);
    }

    void add_balance_loss(Tensor loads, Tensor masses, double divisor) const {
        add_loss("balance_loss", sum(loads * masses) * (balance_ * static_cast<double>(loads.dim(0)) / divisor));
    }

    int64_t k_;
    std::string score_;
    double gate_scale_, balance_;
    bool pooled_;
    double z_loss_, bias_rate_, capacity_;
    bool drop_lowest_;
};

LATHE_PLUGIN(router<TopK>({"top_k", "Each token's best experts, with optional balancing and capacity"}));

}  // namespace
}  // namespace lathe
