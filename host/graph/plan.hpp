// A phase as a list of launches, with a place for every tensor. Planning needs no device.
#pragma once

#include "graph/graph.hpp"

namespace lathe::host {

// A variable's memory, or a stretch of the scratch space that all plans share.
struct Buffer {
    int64_t bytes;
    std::string variable;
    std::string writer;  // the op, for messages
    int64_t offset = 0;
};

struct Place {
    int64_t buffer = -1;  // none, for an absent operand
    int64_t offset = 0;
};

struct Step {
    const Plugin* op;
    const Plugin* kernel;
    std::shared_ptr<Signed> signature;
    std::vector<Place> places;  // of the inputs, then the outputs
    int64_t workspace;
    double flops;
    int64_t bytes;     // of all operands
    bool direct;       // it cannot be recorded
    Ints varying;      // for each operand, which of the plan's tensors of varying size it is, or -1; empty for none
    std::string path;  // as the kernel's survey gave these two
    int64_t launches;
    bool waits;  // it is direct for another reason than the samples' sizes
};

struct Copy {
    Place to;
    Place from;
    int64_t bytes;
    int64_t varying = -1;  // which tensor of varying size it is, if any; what lies beyond its true size is zeroed
};

// A view of a whole tensor of varying size, whose `axis` takes up the variation.
struct Reshape {
    int64_t from, to;  // which tensors of varying size they are
    Type bound;
    int64_t axis;

    Type for_elements(int64_t count) const;
};

struct Plan {
    std::vector<Buffer> buffers;
    std::vector<Copy> first_copies;  // of variables that are assigned to others and then overwritten
    std::vector<Step> steps;
    std::vector<Copy> last_copies;  // of values that could not be computed in their variable
    std::vector<Reshape> reshapes;
    int64_t scratch = 0;
    int64_t workspace = 0;
    int64_t varying_tensors = 0;
    int64_t largest = 0;  // the elements of any operand

    double flops() const;
};

// All that is left of a graph.
struct Blueprint {
    std::vector<Variable> variables;
    std::map<Phase, Plan> plans;
    std::set<std::string> paths;
    std::set<const Plugin*> used;
};

inline constexpr int64_t arena_alignment = 256;

Blueprint make_blueprint(const Graph& graph, std::initializer_list<Phase> phases);

}  // namespace lathe::host
