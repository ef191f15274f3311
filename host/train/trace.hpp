// From an experiment to blueprints: trace, differentiate, fuse and plan. No device is touched.
#pragma once

#include "graph/passes.hpp"
#include "train/data.hpp"

namespace lathe::host {

// The experiment's quantize and backward tables, applied to a graph.
class LayerRules {
public:
    LayerRules(const Experiment& experiment, Graph& graph);

    SchemeFor schemes() const;
    // After the forward pass: gives the router its last word.
    void finish_routing(Graph& graph) const;
    // Calls the schemes that edit the fused graph, in which the backward pass starts at that position.
    void apply_after_fusion(Graph& graph, int64_t backward_start) const;
    // After the forward pass: refuses a table that selects nothing.
    void require_matches() const;
    // After the backward pass: refuses a quantizer that nothing called.
    void require_use() const;
    // Rejects the table of the linear layer that was being traced, if it has one.
    void blame(const BadInput& error) const;

private:
    const QuantizeTable* table_for(const std::string& layer) const;
    Strings region_names(const std::string& kind) const;

    const Experiment& experiment_;
    const Graph& graph_;
    std::set<std::pair<std::string, std::string>> called_;
    Strings routed_;
};

struct ParameterCounts {
    int64_t total = 0;
    int64_t non_embedding = 0;  // without the embedding and the head
    int64_t active = 0;         // that act on each token
};

ParameterCounts count_parameters(const std::vector<Variable>& variables);
std::vector<Variable> parameters_of(const Graph& graph);

// What every graph of an experiment is built for, on a device with these facts, among which "rank" may be.
Record graph_settings(const Experiment& experiment, const Record& device, int64_t samples, bool training);

// For each parameter whose optimizer state is younger than the run, the updates that came before that state.
using OptimizerStarts = std::map<std::string, int64_t>;

class Tracer {
public:
    Tracer(const Experiment& experiment, const Data& data, Record device)
        : experiment_(experiment), data_(data), device_(std::move(device)) {}

    // Sums each scalar that the model returns into total.NAME, each loss term into mean.NAME, and each gradient into
    // PARAMETER.gradient. The finish phase fills squared_norms and metric.NAME; the update phase reads
    // `update_scalars`.
    Blueprint training(int64_t micro_batch) const;
    Blueprint evaluation(int64_t micro_batch) const;
    Blueprint variables() const;
    // From `cut_tokens`, of `shape`, it keeps the "cut.logits" at the `slots` flat "cut.positions"; or else, for the
    // "cut.wanted" ids there, "cut.losses" and "cut.hits".
    Blueprint prediction(const Shape& shape, int64_t slots, bool scoring) const;
    static constexpr const char* cut_tokens = "cut.tokens";
    // One sample, with `output` kept as probe.OUTPUT.
    Blueprint probe(const std::string& output) const;
    // `choose` receives every named tensor, each linear layer's ".input" and ".weight", then the gradients in the order
    // of the backward pass, and the names of the "linear layers". What it returns is kept under `prefix`.
    using Choose = std::function<Record(LatheGraph*, const Record& tensors)>;
    Blueprint inspection(int64_t micro_batch, const Record& settings, const std::string& prefix = "inspected.",
                         const Choose& choose = {}) const;

    // The schedule's factor, what the gradients are multiplied by, and the number of this update from 1.
    static constexpr std::array update_scalars{"factor", "gradient_scale", "update"};
    OptimizerStarts optimizer_starts;

private:
    // With a `cut`, every field has that shape.
    Record forward(Graph& graph, const LayerRules& rules, const Shape& cut = {}) const;
    Tensor output_of(const Record& outputs, const std::string& name) const;
    // In optimise.cpp.
    void optimise(Graph& graph) const;

    const Experiment& experiment_;
    const Data& data_;
    Record device_;
};

}  // namespace lathe::host
