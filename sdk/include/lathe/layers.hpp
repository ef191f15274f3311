// Layers for models. They name their parameters and outputs, and mark the regions that experiments select.
#pragma once

#include <array>
#include <lathe/operand.hpp>
#include <lathe/plugin.hpp>
#include <numeric>

namespace lathe {

// A dotted name: Scope("blocks") / 0 / "out" is blocks.0.out.
struct Scope {
    std::string name;

    template <class Part>
    Scope operator/(const Part& part) const {
        return {text(name, '.', part)};
    }
};

class Embedding {
public:
    Embedding(const Scope& scope, int64_t count, int64_t width, double deviation = 0.02)
        : scope_(scope),
          table_(parameter((scope / "weight").name, normal(scope.name, {count, width}, deviation), "embedding")) {}

    Tensor operator()(Tensor ids) const { return named((scope_ / "output").name, embedding(table_, ids)); }
    Tensor table() const { return table_; }

private:
    Scope scope_;
    Tensor table_;
};

class RmsNorm {
public:
    RmsNorm(const Scope& scope, int64_t width, double epsilon = 1e-5)
        : scope_(scope), gain_(parameter((scope / "weight").name, fill({width}, 1), "gain")), epsilon_(epsilon) {}

    Tensor operator()(Tensor x) const { return named((scope_ / "output").name, rms_norm(x, gain_, epsilon_)); }

private:
    Scope scope_;
    Tensor gain_;
    double epsilon_;
};

class LayerNorm {
public:
    LayerNorm(const Scope& scope, int64_t width, double epsilon = 1e-5, bool biased = true)
        : scope_(scope),
          gain_(parameter((scope / "weight").name, fill({width}, 1), "gain")),
          bias_(biased ? parameter((scope / "bias").name, fill({width}, 0), "bias") : Tensor()),
          epsilon_(epsilon) {}

    Tensor operator()(Tensor x) const { return named((scope_ / "output").name, layer_norm(x, gain_, bias_, epsilon_)); }

private:
    Scope scope_;
    Tensor gain_, bias_;
    double epsilon_;
};

// y = x Wᵀ, through whichever quantizers and backward scheme the experiment picks for its name.
class Linear {
public:
    // With groups, the weight has a matrix for each.
    Linear(Scope scope, Tensor weight, const Groups& groups = {})
        : scope_(std::move(scope)), weight_(weight), groups_(groups) {}
    Linear(const Scope& scope, int64_t in, int64_t out, double deviation = 0.02, const char* role = "matrix")
        : Linear(scope, parameter((scope / "weight").name, normal(scope.name, {out, in}, deviation), role)) {}

    // The same layer with a bias, which starts at zero and is never quantized.
    Linear biased(bool wanted = true) const {
        Linear layer = *this;
        if (wanted)
            layer.bias_ =
                parameter((scope_ / "bias").name, fill(weight_.type().per_row(f32).shape, 0), "bias", groups_.share);
        return layer;
    }

    // The same layer, marked as several layers in one matrix, such as q, k and v, for optimizers that treat each matrix
    // as a whole. `parts` are their counts of outputs. If those are fewer than all, the pattern repeats.
    Linear fusing(Ints parts) const {
        const int64_t outputs = std::reduce(parts.begin(), parts.end());
        require(!parts.empty() && std::ranges::min(parts) > 0 && weight_.dim(-2) % outputs == 0, scope_.name,
                ": parts of [", join(parts), "] do not make up its ", weight_.dim(-2), " outputs");
        Linear layer = *this;
        layer.parts_ = std::move(parts);
        return layer;
    }

    Tensor operator()(Tensor input) const {
        const Operand x = operand("activation", {.values = input, .groups = groups_});
        const Operand w = operand("weight", {.values = weight_, .groups = groups_, .stacked = true});
        const Record values{{"input", input}, {"weight", weight_}, {"parts", parts_}};
        const Tensor y = region("linear", scope_.name, x.record("x").merge(w.record("w")).merge(values),
                                [&] { return product(scope_.name, x, w, compute_dtype()); });
        return named((scope_ / "output").name, bias_ ? add_bias(y, bias_, groups_) : y);
    }

private:
    Operand operand(const char* role, const Operand& plain) const {
        const std::string name = (scope_ / role / "operand").name;
        Operand result = quantize(role, {.layer = scope_.name, .name = name, .role = role, .x = plain}).rows;
        result.values = named(name, result.values);
        return result;
    }

    Scope scope_;
    Tensor weight_, bias_;
    Groups groups_;
    Ints parts_;
};

class Rope {
public:
    Rope(int64_t length, int64_t head_size, double base = 10000) : table_(rope_table(length, head_size, base)) {}
    Tensor operator()(Tensor x) const { return rope(x, table_); }

private:
    Tensor table_;
};

// Cuts [batch, time, all heads x head size] into q, k and v, each [batch, time, its heads, head size].
inline std::array<Tensor, 3> split_qkv(Tensor x, int64_t heads, int64_t kv_heads) {
    const int64_t all = heads + 2 * kv_heads;
    const Tensors parts = split(reshape(x, {x.dim(0), x.dim(1), all, x.dim(2) / all}), 2, {heads, kv_heads, kv_heads});
    return {parts[0], parts[1], parts[2]};
}

// For AttentionOptions: the number of each token's document within its sample, from the marks that the data names.
inline Tensor documents(const Record& data) {
    const bool marked = data.has("bos") || data.has("eos");
    require(marked || data.get("synthetic", false),
            "the model keeps attention within documents, and the data marks none; prepare it with --bos or --eos, or "
            "give the mark's id in data.bos or data.eos");
    return emit("documents", {data.get<Tensor>("tokens")},
                {{"bos", data.get<int64_t>("bos", marked ? -1 : 0)}, {"eos", data.get<int64_t>("eos", -1)}})[0];
}

// Attention as a region, with its heads joined again: [batch, time, heads x head size].
inline Tensor attend(const Scope& scope, Tensor q, Tensor k, Tensor v, AttentionOptions options) {
    options.name = (scope / "dropout").name;
    const Record values =
        options.attributes(q.dim(-1)).merge({{"q", q}, {"k", k}, {"v", v}, {"documents", options.documents}});
    const Tensor y = region("attention", scope.name, values, [&] { return attention(q, k, v, options); });
    return named((scope / "output").name, reshape(y, {y.dim(0), y.dim(1), y.dim(2) * y.dim(3)}));
}

// An activation function as a region. `rows` describes rows that are sorted by expert.
template <class Function>
Tensor activate(const Scope& scope, Tensor x, Function&& function, const Record& rows = {}) {
    return named((scope / "output").name,
                 region("activation", scope.name, Record{{"x", x}}.merge(rows), [&] { return function(x); }));
}

// x + body(x), with the body as a region. Its output at a position depends on that "token", on the "causal" past, or
// on the "full" sample.
template <class Body>
Tensor residual(const Scope& scope, Tensor x, const char* dependence, Body&& body) {
    return x +
           region("branch", scope.name, {{"x", x}, {"dependence", std::string(dependence)}}, [&] { return body(x); });
}

// What a language model returns. The host divides each sum by the batch's count of targets.
inline Record language_model_result(Tensor logits, Tensor targets) {
    const Scores scores = cross_entropy(logits, targets);
    return {{"loss", sum(scores.losses)}, {"accuracy", sum(scores.hits)}, {"logits", logits}};
}

}  // namespace lathe
