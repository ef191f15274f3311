#include "trace.hpp"

#include <lathe/ops.hpp>

namespace lathe::host {
namespace {

// A buffer that starts each update at zero.
Tensor accumulator(Graph& graph, const std::string& name, const Shape& shape) {
    return graph.keep(Phase::prepare, name, fill(shape, 0));
}

void accumulate_terms(Graph& graph, const Record& outputs) {
    for (const auto& [name, value] : outputs) {
        const auto* term = std::get_if<Tensor>(&value);
        if (term == nullptr || term->type().rank() != 0) continue;
        const Tensor total = accumulator(graph, "total." + name, {});
        graph.assign(Phase::micro_batch, total, total + *term);
    }
}

std::vector<Variable> parameters_of(const Graph& graph) {
    std::vector<Variable> parameters = graph.variables();
    std::erase_if(parameters, [](const Variable& variable) { return variable.storage != LATHE_PARAMETER; });
    return parameters;
}

Gradients loss_seed(const Graph& graph, const Record& outputs) {
    return {{outputs.get<Tensor>("loss").id(), graph.find("loss_scale")}};
}

}  // namespace

Record graph_settings(const Experiment& experiment, const Record& device, int64_t samples, bool training) {
    const TrainSettings& train = experiment.train;
    return Record(device).merge({{"precision", train.precision},
                                 {"carrier", train.carrier},
                                 {"fuse", train.fuse},
                                 {"deterministic", train.deterministic},
                                 {"autotune", train.autotune},
                                 {"samples", samples},
                                 {"training", training}});
}

ParameterCounts count_parameters(const std::vector<Variable>& variables) {
    ParameterCounts counts;
    for (const Variable& variable : variables) {
        if (variable.storage != LATHE_PARAMETER) continue;
        counts.total += variable.type.size();
        counts.non_embedding += variable.role == "embedding" || variable.role == "head" ? 0 : variable.type.size();
    }
    counts.active = counts.total;  // no layer routes its tokens
    return counts;
}

Record Tracer::forward(Graph& graph, const LayerRules& rules) const {
    const auto samples = graph.settings().get<int64_t>("samples");
    graph.variable({"loss_scale", {f32, {}}});
    Record request = data_.facts();
    for (const Field& field : data_.fields()) {
        request.set(field.name,
                    graph.name(field.name, graph.variable({field.variable(samples), field.batched(samples)})));
    }
    Record outputs;
    region("model", "model", request, [&] {
        try {
            outputs = experiment_.model.build(&graph, request);
        } catch (const BadInput& error) {
            rules.blame(error);
            throw;
        }
        const Tensor loss = outputs.get("loss", Tensor());
        require(loss && loss.type() == Type{f32, {}}, "the model '", experiment_.model.plugin().name(),
                "' must return \"loss\", an fp32 scalar");
        return loss;
    });
    return outputs;
}

// Each parameter goes to the one group that selects it, or else to [optimizer] itself.
void Tracer::optimise(Graph& graph) const {
    const std::vector<Variable> parameters = parameters_of(graph);
    Strings all;
    std::vector<const Instance*> owners;
    for (const Variable& parameter : parameters) {
        all.push_back(parameter.name);
        const Instance* group = owner_of(
            parameter.name, experiment_.groups, [](const Instance& /*any*/) { return true; }, "selects ");
        owners.push_back(group != nullptr ? group : &experiment_.optimizer);
    }
    std::vector<const Instance*> optimizers{&experiment_.optimizer};
    for (const auto& [selector, optimizer] : experiment_.groups) {
        selector.require_use(all, "parameter");
        optimizers.push_back(&optimizer);
    }
    Record request;
    for (const char* scalar : update_scalars) request.set(scalar, graph.variable({scalar, {f32, {}}}));
    for (const Instance* optimizer : optimizers) {
        Strings names, roles;
        Tensors values, gradients;
        for (size_t i = 0; i < parameters.size(); ++i) {
            if (owners[i] != optimizer) continue;
            names.push_back(parameters[i].name);
            roles.push_back(parameters[i].role);
            values.push_back(parameters[i].tensor);
            gradients.push_back(graph.find(parameters[i].name + ".gradient"));
        }
        request.merge({{"table", optimizer->section().path()},
                       {"names", names},
                       {"roles", roles},
                       {"parameters", values},
                       {"gradients", gradients}});
        if (!names.empty()) optimizer->build(&graph, request);
    }
}

Blueprint Tracer::training(int64_t micro_batch) const {
    Graph graph(experiment_.registry(), graph_settings(experiment_, device_, micro_batch, true));
    const LayerRules rules(experiment_, graph);
    const Record outputs = forward(graph, rules);
    rules.require_matches();
    accumulate_terms(graph, outputs);

    Gradients seeds = loss_seed(graph, outputs);

    Tensors parameters, totals;
    for (const Variable& parameter : parameters_of(graph)) {
        parameters.push_back(parameter.tensor);
        totals.push_back(seeds[parameter.tensor.id()] =
                             accumulator(graph, parameter.name + ".gradient", parameter.type.shape));
    }
    const Gradients gradients = differentiate(graph, seeds, rules.schemes());
    rules.require_use();
    for (size_t i = 0; i < parameters.size(); ++i)
        graph.assign(Phase::micro_batch, totals[i], gradients.at(parameters[i].id()));
    graph.keep(Phase::finish, "squared_norms", squared_norms(totals));

    optimise(graph);

    fuse(graph);
    hoist(graph);
    return make_blueprint(graph, {Phase::initialise, Phase::prepare, Phase::micro_batch, Phase::finish, Phase::update});
}

Blueprint Tracer::evaluation(int64_t micro_batch) const {
    Graph graph(experiment_.registry(), graph_settings(experiment_, device_, micro_batch, false));
    graph.frozen = true;
    const LayerRules rules(experiment_, graph);
    accumulate_terms(graph, forward(graph, rules));
    rules.require_matches();
    fuse(graph);
    return make_blueprint(graph, {Phase::prepare, Phase::micro_batch});
}

Blueprint Tracer::probe(const std::string& output) const {
    Graph graph(experiment_.registry(), graph_settings(experiment_, device_, 1, false));
    graph.frozen = true;
    const LayerRules rules(experiment_, graph);
    const Record outputs = forward(graph, rules);
    require(outputs.has(output), "the model '", experiment_.model.plugin().name(), "' does not return \"", output, '"');
    graph.keep(Phase::micro_batch, "probe." + output, outputs.get<Tensor>(output));
    fuse(graph);
    return make_blueprint(graph, {Phase::micro_batch});
}

Blueprint Tracer::inspection(int64_t micro_batch, const Record& settings, const std::string& prefix,
                             const Choose& choose) const {
    Graph graph(experiment_.registry(), graph_settings(experiment_, device_, micro_batch, true).merge(settings));
    graph.frozen = true;
    const LayerRules rules(experiment_, graph);
    const Record outputs = forward(graph, rules);
    Record tensors;
    for (const auto& [name, tensor] : graph.named()) tensors.set(name, tensor);
    tensors.set("loss", outputs.get<Tensor>("loss"));
    for (const Variable& parameter : parameters_of(graph)) tensors.set(parameter.name, parameter.tensor);

    const Gradients gradients = differentiate(graph, loss_seed(graph, outputs), rules.schemes());
    std::multimap<LatheTensor, std::string> in_order;
    for (const auto& [name, value] : tensors) {
        const auto found = gradients.find(std::get<Tensor>(value).id());
        if (found != gradients.end()) in_order.emplace(found->second.id(), name);
    }
    for (const auto& [gradient, name] : in_order) tensors.set(name + ".gradient", Tensor(gradient));
    for (const auto& [name, tensor] : graph.named()) tensors.set(name, tensor);
    Strings layers;
    for (const MarkedRegion& layer : graph.regions()) {
        if (layer.kind != "linear" || !layer.values.has("input")) continue;
        layers.push_back(layer.name);
        tensors.merge({{layer.name + ".input", layer.values.get<Tensor>("input")},
                       {layer.name + ".weight", layer.values.get<Tensor>("weight")}});
    }

    for (const auto& [name, value] : choose ? choose(&graph, tensors.set("linear layers", layers)) : tensors) {
        graph.keep(Phase::micro_batch, prefix + name, std::get<Tensor>(value));
    }
    graph.place(-1);
    fuse(graph);
    return make_blueprint(graph, {Phase::micro_batch});
}

}  // namespace lathe::host
