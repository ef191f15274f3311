#include <lathe/ops.hpp>

#include "passes.hpp"

namespace lathe::host {
namespace {

struct Claim {
    MarkedRegion region;
    const Instance* scheme;
};

// By the node after each claimed region.
std::map<int64_t, Claim> find_claims(const Graph& graph, const SchemeFor& scheme_for) {
    std::map<int64_t, Claim> claims;
    for (const MarkedRegion& region : graph.regions()) {
        const Instance* scheme = scheme_for ? scheme_for(region) : nullptr;
        if (scheme == nullptr || region.first_node == region.end_node) continue;
        // Regions come outermost first, so an overlap is with the latest claim.
        if (!claims.empty() && region.first_node < claims.rbegin()->first) {
            const Claim& outer = claims.rbegin()->second;
            scheme->section().reject(
                "match", text("claims the gradient of ", region.name, ", which [", outer.scheme->section().path(),
                              "] already replaces as part of ", outer.region.name));
        }
        claims.emplace(region.end_node, Claim{region, scheme});
    }
    return claims;
}

class Backward {
public:
    Backward(Graph& graph, Gradients seeds)
        : graph_(graph), gradients_(std::move(seeds)), wanted_(graph.tensor_count()) {
        for (const Variable& variable : graph.variables())
            wanted_[variable.tensor.id()] = variable.storage == LATHE_PARAMETER;
        for (int64_t id = 0; id < graph.node_count(); ++id) {
            const GraphNode& node = graph.node(id);
            if (!wants_any(node.inputs)) continue;
            for (const Tensor output : node.outputs) {
                if (output) wanted_[output.id()] = is_float(graph.type_of(output).dtype);
            }
        }
    }

    Gradients run(const std::map<int64_t, Claim>& claims) {
        for (int64_t end = graph_.node_count(); end > 0;) {
            if (const auto claim = claims.find(end); claim != claims.end()) {
                through_region(claim->second);
                end = claim->second.region.first_node;
            } else {
                through_node(graph_.node(--end));
            }
        }
        return gradients_;
    }

private:
    bool wants(Tensor tensor) const { return tensor && tensor.id() < std::ssize(wanted_) && wanted_[tensor.id()]; }
    bool wants_any(const Tensors& tensors) const {
        return std::any_of(tensors.begin(), tensors.end(), [this](Tensor tensor) { return wants(tensor); });
    }

    Tensor gradient_of(Tensor tensor) const {
        const auto found = gradients_.find(tensor.id());
        return found != gradients_.end() ? found->second : Tensor();
    }

    void contribute(const Plugin& source, const Tensors& tensors, const Tensors& gradients) {
        for (size_t i = 0; i < std::min(tensors.size(), gradients.size()); ++i) {
            if (!wants(tensors[i]) || !gradients[i]) continue;
            if (gradients[i].type().size() != tensors[i].type().size()) {
                throw Error(text(source.kind(), " '", source.name(), "' gave ", gradients[i].type(),
                                 " as the gradient of ", tensors[i].type()));
            }
            const Tensor part = reshape(gradients[i], tensors[i].shape());
            Tensor& total = gradients_[tensors[i].id()];
            total = total ? add(total, part, wider(tensors[i].dtype(), wider(total.dtype(), part.dtype()))) : part;
        }
    }

    void through_node(const GraphNode& node) {
        Tensors incoming;
        for (const Tensor output : node.outputs) incoming.push_back(gradient_of(output));
        if (!wants_any(node.inputs) || incoming == Tensors(incoming.size())) return;
        const auto rule = node.op->table<LatheOp>().gradient;
        require(rule != nullptr, "the op '", node.op->name(),
                "' lies between a parameter and the loss, but has no gradient");
        Record result;
        node.op->check(rule(node.op->abi->context, &graph_,
                            *Lent({{"inputs", node.inputs}, {"outputs", node.outputs}, {"gradients", incoming}}),
                            *Lent(node.attributes), result.sink()));
        contribute(*node.op, node.inputs, result.get<Tensors>("tensors"));
    }

    void through_region(const Claim& claim) {
        const MarkedRegion& region = claim.region;
        const Tensor incoming = gradient_of(region.values.get<Tensor>("y"));
        if (!incoming) return;
        Record request = region.values;
        request.merge({{"region", region.name},
                       {"y.gradient", incoming},
                       {"first_node", region.first_node},
                       {"end_node", region.end_node}});
        const Record result = claim.scheme->build_for_layer(&graph_, request);
        contribute(claim.scheme->plugin(), result.get<Tensors>("tensors"), result.get<Tensors>("gradients"));
    }

    Graph& graph_;
    Gradients gradients_;
    std::vector<bool> wanted_;
};

}  // namespace

Gradients differentiate(Graph& graph, Gradients seeds, const SchemeFor& scheme_for) {
    return Backward(graph, std::move(seeds)).run(find_claims(graph, scheme_for));
}

}  // namespace lathe::host
