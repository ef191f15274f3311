// Optimizers: plugins that turn gradients into the next parameters.
#pragma once

#include <lathe/ops.hpp>
#include <lathe/plugin.hpp>

namespace lathe {

struct Parameter {
    std::string name;
    std::string role;  // "matrix", "embedding", "head", "gain" or "bias"
    Tensor value;
    Tensor gradient;  // before clipping, and under the loss scale
    Ints parts;       // of a matrix that fuses several layers; see Linear::fusing

    // State that starts at zero. Give it its next value with `assign(..., Each::update)`.
    Tensor moment(const char* suffix) const { return state(text(name, '.', suffix), fill(value.shape(), 0)); }
};

struct Update {
    std::string table;
    std::vector<Parameter> parameters;
    Tensor factor;          // the schedule's
    Tensor gradient_scale;  // clips, and undoes the loss scale
    Tensor number;          // of this update, from 1

    explicit Update(const Record& request)
        : table(request.get<std::string>("table")),
          factor(request.get<Tensor>("factor")),
          gradient_scale(request.get<Tensor>("gradient_scale")),
          number(request.get<Tensor>("update")) {
        const auto names = request.get<Strings>("names"), roles = request.get<Strings>("roles");
        const auto values = request.get<Tensors>("parameters"), gradients = request.get<Tensors>("gradients");
        for (size_t i = 0; i < names.size(); ++i)
            parameters.push_back(
                {names[i], roles[i], values[i], gradients[i], request.get(names[i] + ".parts", Ints())});
    }

    Tensor clipped(const Parameter& parameter) const { return cast(parameter.gradient, f32, gradient_scale); }

    // Adds the schedule's factor times `change`.
    void move(const Parameter& parameter, Tensor change) const {
        assign(parameter.value, parameter.value + cast(change, f32, factor), Each::update);
    }
};

namespace detail {

template <class T>
class Optimizer {
public:
    explicit Optimizer(Options& options) : optimizer_(construct<T>(options)) {}

    Record facts() const { return facts_of(optimizer_).set("lr", optimizer_.rate); }

    Record build(const Record& request) const {
        optimizer_.step(Update(request));
        return {};
    }

private:
    T optimizer_;
};

}  // namespace detail

// T has `void step(const Update&)`, and the peak learning rate in `double rate`, which is logged.
template <class T>
Plugins optimizer(const About& about) {
    return builder<detail::Optimizer<T>>("optimizer", about);
}

}  // namespace lathe
