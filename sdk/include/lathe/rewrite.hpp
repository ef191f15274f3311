// Rewrites: plugins that replace patterns of nodes by faster ones, after the backward pass has been added.
#pragma once

#include <lathe/op.hpp>
#include <set>

namespace lathe {

// A copy of a node that is in the graph. Edit it and call `rebuild`.
struct Found : Node {
    int64_t id = -1;
    int64_t position = 0;  // in the order of execution
    std::string op;        // empty where there is no such node

    explicit operator bool() const { return !op.empty(); }

    void set_input(size_t index, Tensor tensor) {
        if (inputs.size() <= index) inputs.resize(index + 1);
        inputs[index] = tensor;
    }
};

inline Found node_at(int64_t id) {
    Found node;
    Record parts;
    if (id >= 0) detail::check(detail::host->node(detail::graph(), id, parts.sink(), node.attributes.sink()));
    if (parts.empty()) return node;
    node.id = id;
    node.position = parts.get<int64_t>("position");
    node.op = parts.get<std::string>("op");
    node.inputs = parts.get<Tensors>("inputs");
    node.outputs = parts.get<Tensors>("outputs");
    return node;
}

namespace detail {

inline Record edges(Tensor tensor) {
    Record result;
    check(host->edges(graph(), tensor.id(), result.sink()));
    return result;
}

}  // namespace detail

inline Found producer(Tensor tensor) {
    return tensor ? node_at(detail::edges(tensor).get<int64_t>("producer")) : Found();
}

inline std::vector<Found> users(Tensor tensor) {
    std::vector<Found> found;
    for (const int64_t id : detail::edges(tensor).get<Ints>("users")) found.push_back(node_at(id));
    return found;
}

// Counts each operand that reads it, and the variable that it is assigned to.
inline size_t use_count(Tensor tensor) {
    const Record edges = detail::edges(tensor);
    return edges.get<Ints>("users").size() + (edges.get<bool>("kept") ? 1 : 0);
}

// Whether `tensor` is computed from an output of `node`, so that it cannot become an input of that node.
inline bool depends_on(Tensor tensor, const Found& node) {
    std::set<int64_t> seen;
    Tensors pending{tensor};
    while (!pending.empty()) {
        const Found source = producer(pending.back());
        pending.pop_back();
        if (source.id == node.id) return true;
        if (!source || source.position < node.position || !seen.insert(source.id).second) continue;
        pending.insert(pending.end(), source.inputs.begin(), source.inputs.end());
    }
    return false;
}

inline void place_at(const Found& node) { detail::check(detail::host->place(detail::graph(), node.id)); }

inline void replace(Tensor old, Tensor replacement) {
    detail::check(detail::host->replace(detail::graph(), old.id(), replacement.id()));
}

// Emits an edited node in the original's place, and moves the users of each output that kept its type.
inline Tensors rebuild(const Found& node) {
    place_at(node);
    Tensors outputs = emit(node.op, node.inputs, node.attributes);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
        if (node.outputs[i] && node.outputs[i].type() == outputs[i].type()) replace(node.outputs[i], outputs[i]);
    }
    return outputs;
}

namespace detail {

struct Rewrite {
    std::string op;
    std::function<void(const Found&)> visit;
    bool late;

    Record facts() const { return {{"late", late}}; }

    Record build(const Record& /*request*/) const {
        Record result;
        check(host->nodes(graph(), op.c_str(), result.sink()));
        for (const int64_t id : result.get<Ints>("nodes")) {
            if (const Found node = node_at(id)) visit(node);
        }
        return {};
    }
};

}  // namespace detail

// Calls `visit` on every node of `op`. The host repeats all rewrites until none replaces anything.
inline Plugins rewrite(const About& about, const std::string& op, const std::function<void(const Found&)>& visit) {
    return builder<detail::Rewrite>("rewrite", about, op, visit, false);
}

// One that would hide the others' patterns, and so starts only when they are done.
inline Plugins late_rewrite(const About& about, const std::string& op, const std::function<void(const Found&)>& visit) {
    return builder<detail::Rewrite>("rewrite", about, op, visit, true);
}

// Folds a following fp32 addition into `op`, which adds its operand `addend` to its output `sum`. The outputs
// `derived` are made from that one, so a node that has one is left alone.
inline Plugins accumulating_rewrite(const std::string& op, size_t addend, const std::vector<size_t>& derived = {},
                                    size_t sum = 0) {
    const About about{sum == 0 ? op + "_add" : text(op, "_add_", sum), "Lets " + op + " add to a tensor as it writes"};
    return rewrite(about, op, [addend, derived, sum](Found node) {
        const Tensor result = node.outputs[sum];
        if (!result || node.input(addend) || result.dtype() != f32 || use_count(result) != 1) return;
        if (std::ranges::any_of(derived, [&](size_t output) { return bool(node.outputs[output]); })) return;
        for (const Found& add : users(result)) {
            if (add.op != "add" || add.outputs[0].dtype() != f32) return;
            const Tensor other = add.inputs[add.inputs[0] == result ? 1 : 0];
            // Waiting for a later addend would keep the node's operands alive.
            if (other.dtype() != f32 || producer(other).position > node.position || depends_on(other, node)) return;
            node.set_input(addend, other);
            replace(add.outputs[0], rebuild(node)[sum]);
        }
    });
}

}  // namespace lathe
