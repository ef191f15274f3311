// Megatron's GPT. Its defaults are GPT-2's smallest size, but for the exact GELU and no dropout.
#include <lathe/experts.hpp>

namespace lathe {
namespace {

double read_dropout(Options& options, const char* key, const char* help) {
    const double rate = options.amount(key, 0, help, 1);
    if (rate == 1) options.reject(key, "must be below 1");
    return rate;
}

struct Config {
    int64_t layers, width, heads;
    std::string activation;
    int64_t hidden, experts, positions, vocab, vocab_multiple;
    bool bias, tied;
    double dropout, attention_dropout, norm_epsilon, deviation;

    explicit Config(Options& options)
        : layers(options.count("layers", 12, "Transformer blocks")),
          width(options.count("width", 768, "Channels of the residual stream")),
          heads(options.count("heads", 12, "Attention heads")),
          activation(options.choice("activation", {"gelu", "gelu_tanh", "swiglu"}, "Of the MLP; GPT-2 has gelu_tanh")),
          hidden(options.count(
              "hidden", 0,
              "Channels of the MLP; 0 for 4 x width, or with SwiGLU 8/3 of it, rounded down to a multiple of 64", 0)),
          experts(
              options.count("experts", 0, "MLPs in each block, among which [router] chooses; 0 for a dense model", 0)),
          positions(options.count("positions", 0, "Rows of the position table; 0 for the data's length", 0)),
          vocab(options.count("vocab", 0, "The vocabulary; 0 takes the data's", 0)),
          vocab_multiple(options.count("vocab_multiple", 128,
                                       "What the vocabulary is padded to; the extra rows take part in the softmax")),
          bias(options.get("bias", true, "Give every block matrix and every norm a bias")),
          tied(options.get("tied", true, "Let the head share the embedding's table")),
          dropout(read_dropout(options, "dropout", "After the embeddings and each branch")),
          attention_dropout(read_dropout(options, "attention_dropout", "Of the attention weights")),
          norm_epsilon(options.amount("norm_epsilon", 1e-5, "Added to the variance in each norm")),
          deviation(
              options.amount("init_std", 0.02, "Of the initial weights; over sqrt(2 x layers) for `out` and `down`")) {
        if (hidden == 0) hidden = gated() ? 8 * width / 3 / 64 * 64 : 4 * width;
        if (hidden == 0) options.reject("hidden", "must be given where the width is below 24");
        if (width % heads != 0) options.reject("heads", text("must divide the width, ", width));
    }

    bool gated() const { return activation == "swiglu"; }
    double output_deviation() const { return deviation / std::sqrt(2.0 * static_cast<double>(layers)); }
    LayerNorm norm(const Scope& scope) const { return {scope, width, norm_epsilon, bias}; }
};

Tensor attention_branch(const Scope& s, const Config& c, Tensor x) {
    const LayerNorm norm = c.norm(s / "attn_norm");
    const Linear qkv = Linear(s / "qkv", c.width, 3 * c.width, c.deviation).biased(c.bias).fusing(Ints(3, c.width));
    const Linear out = Linear(s / "out", c.width, c.width, c.output_deviation()).biased(c.bias);
    const auto [q, k, v] = split_qkv(qkv(norm(x)), c.heads, c.heads);
    return dropout((s / "attn_dropout").name,
                   out(attend(s / "attention", q, k, v, {.causal = true, .dropout = c.attention_dropout})), c.dropout);
}

Tensor mlp_branch(const Scope& s, const Config& c, Tensor x) {
    const Experts experts(s, c.norm(s / "mlp_norm")(x), {c.experts, c.bias, c.deviation});
    const int64_t parts = c.gated() ? 2 : 1;
    const Linear up =
        experts.linear(s / "up", c.width, parts * c.hidden, c.deviation).biased(c.bias).fusing(Ints(parts, c.hidden));
    const Linear down = experts.linear(s / "down", c.hidden, c.width, c.output_deviation()).biased(c.bias);
    const auto function = [&](Tensor h) { return c.gated() ? swiglu(h) : gelu(h, c.activation == "gelu_tanh"); };
    return dropout((s / "mlp_dropout").name,
                   experts.combine(down(experts.activate(s / "activation", up(experts.rows()), function))), c.dropout);
}

Tensor block(const Scope& s, const Config& c, Tensor x) {  // [batch, time, width]
    x = residual(s / "attn", x, "causal", [&](Tensor stream) { return attention_branch(s, c, stream); });
    return residual(s / "mlp", x, "token", [&](Tensor stream) { return mlp_branch(s, c, stream); });
}

class Gpt {
public:
    explicit Gpt(Options& options) : config_(options), options_(options) {}

    Record facts() const {
        return {{"vocab", config_.vocab},
                {"routes", config_.experts > 0},
                {"changeable_keys", Strings{"init_std", "dropout", "attention_dropout", "hidden", "positions", "vocab",
                                            "vocab_multiple"}}};
    }

    Record build(const Record& data) const {
        const Config& c = config_;
        const auto tokens = data.get<Tensor>("tokens");
        const int64_t vocab = round_up(data.get<int64_t>("vocab"), c.vocab_multiple), length = tokens.dim(1);
        if (c.positions > 0 && c.positions < length)
            options_.reject("positions", text("is less than the data's length, ", length));
        const Embedding embed({"embed"}, vocab, c.width, c.deviation);
        const Embedding positions({"positions"}, std::max(c.positions, data.get<int64_t>("length")), c.width,
                                  c.deviation);

        // Each sample is one row, to which the table's first rows are a bias.
        const Tensor rows = reshape(embed(tokens), {tokens.dim(0), length * c.width});
        Tensor x =
            reshape(add_bias(rows, view(positions.table(), 0, {length * c.width})), {tokens.dim(0), length, c.width});
        x = dropout("embed.dropout", x, c.dropout);
        for (int64_t layer = 0; layer < c.layers; ++layer) {
            const Scope scope = Scope{"blocks"} / layer;
            x = named((scope / "output").name,
                      region("block", scope.name, {{"x", x}}, [&] { return block(scope, c, x); }));
        }
        const LayerNorm norm = c.norm({"norm"});
        const Linear head =
            c.tied ? Linear({"head"}, embed.table()) : Linear({"head"}, c.width, vocab, c.deviation, "head");
        return language_model_result(head(norm(x)), data.get<Tensor>("targets"));
    }

private:
    Config config_;
    Options options_;
};

LATHE_PLUGIN(model<Gpt>({"gpt", "A pre-norm decoder with LayerNorm and learned positions: Megatron's GPT, and GPT-2"}));

}  // namespace
}  // namespace lathe
