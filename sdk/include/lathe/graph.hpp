// Appending to the graph: nodes, variables, names and regions.
#pragma once

#include <lathe/record.hpp>

namespace lathe {

// What this graph is built for: "precision", "device", "training", "fuse" and more (docs/architecture.md).
inline Record settings() {
    Record values;
    detail::check(detail::host->settings(detail::graph(), values.sink()));
    return values;
}

// The type that matrix products take.
inline DType compute_dtype() { return settings().get<std::string>("precision") == "bf16" ? bf16 : f32; }

inline void note(const std::string& path) { detail::check(detail::host->note(detail::graph(), path.c_str())); }

inline Tensors emit(const std::string& op, const Tensors& inputs, const Record& attributes = {}) {
    std::vector<LatheTensor> ids;
    for (const Tensor input : inputs) ids.push_back(input.id());
    Record result;
    detail::check(detail::host->emit(detail::graph(), op.c_str(), ids.data(), static_cast<int64_t>(ids.size()),
                                     *Lent(attributes), result.sink()));
    return result.get<Tensors>("outputs");
}

namespace detail {

inline Tensor variable(const std::string& name, int32_t storage, const char* role, Tensor initial) {
    LatheTensor id = LATHE_NO_TENSOR;
    check(host->variable(graph(), name.c_str(), storage, role, initial.id(), &id));
    return Tensor(id);
}

}  // namespace detail

// Optimizers treat a parameter by its role: "matrix", "embedding", "head" or "gain".
inline Tensor parameter(const std::string& name, Tensor initial, const char* role = "matrix") {
    return detail::variable(name, LATHE_PARAMETER, role, initial);
}

inline Tensor state(const std::string& name, Tensor initial) {
    return detail::variable(name, LATHE_STATE, "", initial);
}

enum class Each : int32_t { micro_batch = LATHE_EACH_MICRO_BATCH, update = LATHE_EACH_UPDATE };

inline void assign(Tensor variable, Tensor value, Each phase) {
    detail::check(detail::host->assign(detail::graph(), variable.id(), value.id(), static_cast<int32_t>(phase)));
}

// Shows a tensor and its gradient to `lathe diff` and to tests. Go on with the result: a test may have bound it.
[[nodiscard]] inline Tensor named(const std::string& name, Tensor tensor) {
    LatheTensor id = tensor.id();
    detail::check(detail::host->name(detail::graph(), name.c_str(), &id));
    return Tensor(id);
}

// The variable or named tensor, if there is one.
inline Tensor find(const std::string& name) {
    LatheTensor id = LATHE_NO_TENSOR;
    detail::check(detail::host->find(detail::graph(), name.c_str(), &id));
    return Tensor(id);
}

// Marks what `body` appends as a region, whose gradient a backward scheme may replace. Its result is called "y".
template <class Body>
Tensor region(const char* kind, const std::string& name, const Record& inputs, Body&& body) {
    detail::check(detail::host->begin_region(detail::graph(), kind, name.c_str(), *Lent(inputs)));
    const Tensor y = body();
    detail::check(detail::host->end_region(detail::graph(), *Lent({{"y", y}})));
    return y;
}

}  // namespace lathe
