// The encoder of "Cramming" (Geiping and Goldstein, 2022). Its defaults are the authors' crammed-bert.
#include <lathe/encoder.hpp>
#include <lathe/layers.hpp>

namespace lathe {
namespace {

struct Config {
    int64_t layers, width, heads, hidden, vocab, vocab_multiple, padding_id;
    bool sparse;
    double dropout, norm_epsilon, deviation;

    explicit Config(Options& options)
        : layers(options.count("layers", 16, "Transformer blocks")),
          width(options.count("width", 768, "Channels of the residual stream")),
          heads(options.count("heads", 12, "Attention heads")),
          hidden(options.count("hidden", 0, "Channels of the MLP after its gate; 0 for 2 x width", 0)),
          vocab(options.count("vocab", 0, "The vocabulary; 0 takes the data's", 0)),
          vocab_multiple(options.count("vocab_multiple", 64, "The vocabulary is padded to a multiple of this")),
          padding_id(options.count("padding_id", 0, "Looking it up sends the table no gradient; -1 for none", -1)),
          sparse(options.get("sparse", true, "Run the head only where there is a target")),
          dropout(options.amount("dropout", 0, "After the embedding and each branch, and of the attention weights")),
          norm_epsilon(options.amount("norm_epsilon", 1e-12, "Added to the variance in each norm")),
          deviation(options.amount("init_std", 0.02, "Of every initial matrix")) {
        if (hidden == 0) hidden = 2 * width;
        if (dropout >= 1) options.reject("dropout", "must be below 1");
        if (width % heads != 0) options.reject("heads", text("must divide the width, ", width));
    }

    LayerNorm norm(const Scope& scope) const { return {scope, width, norm_epsilon}; }
    Linear linear(const Scope& scope, int64_t in, int64_t out) const { return {scope, in, out, deviation}; }
};

Tensor embed_with_positions(const Config& c, const Embedding& embed, Tensor tokens) {
    const int64_t samples = tokens.dim(0), length = tokens.dim(1);
    const Tensor scale =
        parameter("positions.weight", fill({1}, 1 / std::sqrt(static_cast<double>(c.width))), "embedding");
    const Tensor positions = sinusoids(length, c.width) * broadcast(scale, {length, c.width});
    const Tensor words = c.padding_id >= 0 ? freeze_rows(embed(tokens), tokens, c.padding_id) : embed(tokens);
    const Tensor sums = add_bias(reshape(words, {samples, length * c.width}), reshape(positions, {length * c.width}));
    return dropout("embed.dropout", c.norm({"embed_norm"})(reshape(sums, words.shape())), c.dropout);
}

Tensor attention_branch(const Scope& s, const Config& c, Tensor x) {
    const LayerNorm norm = c.norm(s / "attn_norm");
    const Linear qkv = c.linear(s / "qkv", c.width, 3 * c.width).fusing(Ints(3, c.width));
    const Linear out = c.linear(s / "out", c.width, c.width);
    const auto [q, k, v] = split_qkv(qkv(norm(x)), c.heads, c.heads);
    return dropout((s / "attn_dropout").name, out(attend(s / "attention", q, k, v, {.dropout = c.dropout})), c.dropout);
}

Tensor mlp_branch(const Scope& s, const Config& c, Tensor x) {
    const LayerNorm norm = c.norm(s / "mlp_norm");
    const Linear gate_up = c.linear(s / "gate_up", c.width, 2 * c.hidden).fusing(Ints(2, c.hidden));
    const Linear down = c.linear(s / "down", c.hidden, c.width);
    return dropout((s / "mlp_dropout").name, down(activate(s / "activation", gate_up(norm(x)), geglu)), c.dropout);
}

Tensor block(const Scope& s, const Config& c, Tensor x) {  // [batch, time, width]
    x = residual(s / "attn", x, "full", [&](Tensor stream) { return attention_branch(s, c, stream); });
    return residual(s / "mlp", x, "token", [&](Tensor stream) { return mlp_branch(s, c, stream); });
}

class CrammedBert {
public:
    explicit CrammedBert(Options& options) : config_(options), options_(options) {}

    Record facts() const {
        return {{"vocab", config_.vocab},
                {"objective", std::string("masked")},
                {"changeable_keys", Strings{"init_std", "dropout", "sparse", "hidden", "vocab", "vocab_multiple"}}};
    }

    Record build(const Record& data) const {
        const Config& c = config_;
        const auto vocab = data.get<int64_t>("vocab");
        if (c.padding_id >= vocab) options_.reject("padding_id", text("is outside the vocabulary of ", vocab));
        const Embedding embed({"embed"}, round_up(vocab, c.vocab_multiple), c.width, c.deviation);
        Tensor x = embed_with_positions(c, embed, data.get<Tensor>("tokens"));
        for (int64_t layer = 0; layer < c.layers; ++layer) {
            const Scope scope = Scope{"blocks"} / layer;
            const auto body = [&] { return block(scope, c, x); };
            x = named((scope / "output").name, region("block", scope.name, {{"x", x}}, body));
        }
        x = c.norm({"norm"})(x);

        const Linear head({"head"}, embed.table());
        const auto targets = data.get<Tensor>("targets");
        if (!c.sparse) return language_model_result(head(x), targets);
        if (!data.has("targets_per_sample"))
            options_.reject("sparse", "needs an objective that says how many targets a sample has at most");
        const Selection scored(targets, targets.dim(0) * data.get<int64_t>("targets_per_sample"));
        return language_model_result(head(scored(cast(x, compute_dtype()))), scored.targets);
    }

private:
    Config config_;
    Options options_;
};

LATHE_PLUGIN(model<CrammedBert>({"crammed_bert",
                                 "A pre-norm BERT with a GELU gate, scaled sinusoids and a sparse head"}));

}  // namespace
}  // namespace lathe
