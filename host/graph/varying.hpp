// Which tensors have a size that is known only at launch: those that LATHE_OP_SIZING makes, and those whose shapes
// follow from them.
#pragma once

#include "graph/plan.hpp"

namespace lathe::host {

class VaryingSizes {
public:
    // Refuses a node that cannot follow such a size.
    VaryingSizes(const Graph& graph, const Ints& order);

    int64_t count() const { return std::ssize(found_); }
    // -1 for a tensor of fixed size.
    int64_t number_of(Tensor tensor) const { return found_.contains(tensor.id()) ? found_.at(tensor.id()).number : -1; }
    // See Step::varying.
    Ints numbers_of(const GraphNode& node) const;
    const std::vector<Reshape>& reshapes() const { return reshapes_; }

private:
    struct Found {
        int64_t number;
        Type trial;
    };

    void follow(const Graph& graph, const GraphNode& node);
    void follow_view(const Graph& graph, const GraphNode& node);

    std::map<LatheTensor, Found> found_;
    std::vector<Reshape> reshapes_;
};

}  // namespace lathe::host
