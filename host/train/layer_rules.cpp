#include "trace.hpp"

namespace lathe::host {

LayerRules::LayerRules(const Experiment& experiment, Graph& graph) : experiment_(experiment), graph_(graph) {
    graph.slots = [this](const std::string& layer, const std::string& slot) -> const Instance* {
        const QuantizeTable* table = table_for(layer);
        if (table == nullptr || !table->slots.contains(slot)) return nullptr;
        called_.emplace(layer, slot);
        return &table->slots.at(slot);
    };
}

const QuantizeTable* LayerRules::table_for(const std::string& layer) const {
    const QuantizeTable* found = nullptr;
    for (const QuantizeTable& table : experiment_.quantize) {
        if (!table.selector.selects(layer)) continue;
        if (found != nullptr)
            table.section->reject(
                "match", text("selects ", layer, ", and so does [", found->section->path(), "]; use `except` in one"));
        found = &table;
    }
    return found;
}

SchemeFor LayerRules::schemes() const {
    return [this](const MarkedRegion& region) {
        const auto serves = [&](const Instance& scheme) {
            return scheme.facts().get<std::string>("region") == region.kind;
        };
        return owner_of(region.name, experiment_.backward, serves, "claims the gradient of ");
    };
}

Strings LayerRules::region_names(const std::string& kind) const {
    Strings names;
    for (const MarkedRegion& region : graph_.regions()) {
        if (region.kind == kind) names.push_back(region.name);
    }
    return names;
}

void LayerRules::require_matches() const {
    for (const QuantizeTable& table : experiment_.quantize)
        table.selector.require_use(region_names("linear"), "linear layer");
    for (const auto& [selector, scheme] : experiment_.backward) {
        const auto kind = scheme.facts().get<std::string>("region");
        selector.require_use(region_names(kind), kind + " layer");
    }
}

void LayerRules::blame(const BadInput& error) const {
    const MarkedRegion* region = graph_.open_region();
    const QuantizeTable* table = region != nullptr && region->kind == "linear" ? table_for(region->name) : nullptr;
    if (table != nullptr)
        table->section->reject(table->slots.contains("weight") ? "weight" : "activation", error.what());
}

void LayerRules::require_use() const {
    for (const std::string& layer : region_names("linear")) {
        const QuantizeTable* table = table_for(layer);
        if (table == nullptr) continue;
        for (const auto& [slot, quantizer] : table->slots) {
            if (called_.contains({layer, slot}) || quantizer.facts().get("identity", false)) continue;
            table->section->reject(slot, text("would have no effect on ", layer,
                                              ": no [backward] table gives that layer a scheme that reads it"));
        }
    }
}

}  // namespace lathe::host
