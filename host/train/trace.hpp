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
    // After the forward pass: refuses a table that selects nothing.
    void require_matches() const;
    // After the backward pass: refuses a quantizer that nothing called.
    void require_use() const;

private:
    const QuantizeTable* table_for(const std::string& layer) const;
    Strings region_names(const std::string& kind) const;

    const Experiment& experiment_;
    const Graph& graph_;
    std::set<std::pair<std::string, std::string>> called_;
};

// What every graph of an experiment is built for, on a device with these facts.
Record graph_settings(const Experiment& experiment, const Record& device, int64_t samples, bool training);

class Tracer {
public:
    Tracer(const Experiment& experiment, const Data& data, Record device)
        : experiment_(experiment), data_(data), device_(std::move(device)) {}

    // Sums each scalar that the model returns into total.NAME, and each gradient into PARAMETER.gradient. The finish
    // phase fills squared_norms; the update phase reads `update_scalars`.
    Blueprint training(int64_t micro_batch) const;
    Blueprint evaluation(int64_t micro_batch) const;
    // One sample, with `output` kept as probe.OUTPUT.
    Blueprint probe(const std::string& output) const;
    // Keeps every named tensor, then every gradient in the order of the backward pass, as inspected.NAME.
    Blueprint inspection(int64_t micro_batch, bool fused) const;

    // The rate, what the gradients are multiplied by, and the number of this update from 1.
    static constexpr std::array update_scalars{"lr", "gradient_scale", "update"};

private:
    Record forward(Graph& graph) const;

    const Experiment& experiment_;
    const Data& data_;
    Record device_;
};

}  // namespace lathe::host
