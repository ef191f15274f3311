// The MSA Transformer (Rao et al., 2021): attention along the tied rows and the columns of an alignment.
#include <lathe/packed.hpp>
#include <lathe/plugin.hpp>

namespace lathe {
namespace {

// ESM keeps two rows of the position table for padding.
constexpr int64_t first_position = 2;

double read_dropout(Options& options, const char* key, double fallback, const char* help) {
    const double rate = options.amount(key, fallback, help, 1);
    if (rate == 1) options.reject(key, "must be below 1");
    return rate;
}

struct Config {
    int64_t layers, width, heads, hidden, positions, row_positions, vocab;
    bool tanh, padded_depth;
    double dropout, attention_dropout, activation_dropout, deviation;

    explicit Config(Options& options)
        : layers(options.count("layers", 6, "Blocks")),
          width(options.count("width", 384, "Channels of the residual stream")),
          heads(options.count("heads", 6, "Attention heads")),
          hidden(options.count("hidden", 0, "Channels of the MLP; 0 for 4 x width", 0)),
          positions(options.count("positions", 0, "Columns that have an embedding; 0 for the data's max_columns", 0)),
          row_positions(options.count("row_positions", 0, "Rows that have an embedding; 0 for the data's max_rows", 0)),
          vocab(options.count("vocab", 0, "The vocabulary; 0 takes the data's", 0)),
          tanh(options.choice("activation", {"gelu", "gelu_tanh"}, "Of the MLP") == "gelu_tanh"),
          padded_depth(
              options.choice("depth", {"own", "padded"},
                             "What scales row attention, an alignment's rows or the most in its micro-batch") ==
              "padded"),
          dropout(read_dropout(options, "dropout", 0.1, "After the embeddings and each branch")),
          attention_dropout(read_dropout(options, "attention_dropout", 0.1, "Of both kinds of attention weights")),
          activation_dropout(read_dropout(options, "activation_dropout", 0, "After the MLP's GELU; ESM has 0.1")),
          deviation(
              options.amount("init_std", 0.02, "Of the initial weights; over sqrt(2 x layers) for `out` and `down`")) {
        if (hidden == 0) hidden = 4 * width;
        if (width % heads != 0) options.reject("heads", text("must divide the width, ", width));
    }

    double output_deviation() const { return deviation / std::sqrt(2.0 * static_cast<double>(layers)); }
};

// The tokens of all alignments are the rows of one matrix.
class Blocks {
public:
    Blocks(const Config& c, const Packed& packed, int64_t max_rows, int64_t max_columns)
        : c_(c),
          packed_(packed),
          rows_{true, c.heads, max_rows, max_columns, c.attention_dropout, c.padded_depth},
          columns_{false, c.heads, max_rows, max_columns, c.attention_dropout} {}

    Tensor operator()(const Scope& s, Tensor x) const {
        x = residual(s / "row", x, "full", [&](Tensor stream) { return attention(s / "row", rows_, stream); });
        x = residual(s / "column", x, "full", [&](Tensor stream) { return attention(s / "column", columns_, stream); });
        return residual(s / "mlp", x, "token", [&](Tensor stream) { return mlp(s, stream); });
    }

    Tensor row_maps(const Scope& s) const { return rows_.maps(packed_, find((s / "row.qkv.output").name)); }

private:
    Tensor attention(const Scope& s, const Axial& attend, Tensor x) const {
        const LayerNorm norm(s / "norm", c_.width);
        const Linear qkv =
            Linear(s / "qkv", c_.width, 3 * c_.width, c_.deviation).biased().fusing(Ints(3, c_.width / c_.heads));
        const Linear out = Linear(s / "out", c_.width, c_.width, c_.output_deviation()).biased();
        return packed_.dropout((s / "dropout").name, out(attend(s / "attention", packed_, qkv(norm(x)))), c_.dropout);
    }

    Tensor mlp(const Scope& s, Tensor x) const {
        const LayerNorm norm(s / "mlp_norm", c_.width);
        const Linear up = Linear(s / "up", c_.width, c_.hidden, c_.deviation).biased();
        const Linear down = Linear(s / "down", c_.hidden, c_.width, c_.output_deviation()).biased();
        x = activate(
            s / "activation", up(norm(x)), [&](Tensor h) { return gelu(h, c_.tanh); }, packed_.rows());
        x = down(packed_.dropout((s / "activation_dropout").name, x, c_.activation_dropout));
        return packed_.dropout((s / "mlp_dropout").name, x, c_.dropout);
    }

    const Config& c_;
    const Packed& packed_;
    Axial rows_, columns_;
};

class MsaTransformer {
public:
    explicit MsaTransformer(Options& options) : config_(options), options_(options) {}

    Record facts() const {
        return {{"vocab", config_.vocab},
                {"depends_on_layout", config_.padded_depth},
                {"changeable_keys", Strings{"init_std", "dropout", "attention_dropout", "activation_dropout", "hidden",
                                            "positions", "row_positions", "vocab"}}};
    }

    Record build(const Record& data) const {
        const Config& c = config_;
        if (!data.has("max_rows") || !data.has("sizes"))
            options_.reject("type", "needs alignments; set data.type = \"msa\"");
        const auto tokens = data.get<Tensor>("tokens");
        const auto max_rows = data.get<int64_t>("max_rows"), max_columns = data.get<int64_t>("max_columns");
        const Packed packed(tokens.dim(0), tokens.dim(1));

        const Embedding embed({"embed"}, data.get<int64_t>("vocab"), c.width, c.deviation);
        const Embedding positions({"positions"}, first_position + table_size("positions", c.positions, max_columns),
                                  c.width, c.deviation);
        const Embedding row_positions({"row_positions"}, table_size("row_positions", c.row_positions, max_rows),
                                      c.width, c.deviation);
        Tensor x = embed(packed.pack(tokens));
        x = x + positions(packed.coordinates(1, max_columns, first_position));
        x = x + row_positions(packed.coordinates(0, max_rows));
        x = packed.dropout("embed.dropout", LayerNorm({"embed_norm"}, c.width)(x), c.dropout);

        const Blocks block(c, packed, max_rows, max_columns);
        Tensors maps;
        for (int64_t layer = 0; layer < c.layers; ++layer) {
            const Scope scope = Scope{"blocks"} / layer;
            x = named((scope / "output").name,
                      region("block", scope.name, {{"x", x}}, [&] { return block(scope, x); }));
            if (!training()) maps.push_back(block.row_maps(scope));
        }

        x = LayerNorm({"norm"}, c.width)(x);
        x = Linear({"transform"}, c.width, c.width, c.deviation).biased()(x);
        x = activate(
            {"transform_activation"}, x, [](Tensor h) { return gelu(h); }, packed.rows());
        x = LayerNorm({"transform_norm"}, c.width)(x);
        const Tensor logits = Linear({"head"}, embed.table()).biased()(x);

        // The weights average over each alignment's targets; the host then averages over alignments.
        const Scores scores = cross_entropy(logits, packed.pack(data.get<Tensor>("targets"), -1));
        const auto total = [&](Tensor each) { return sum(packed.unpack(each) * data.get<Tensor>("weights")); };
        Record result{
            {"loss", total(scores.losses)}, {"accuracy", total(scores.hits)}, {"logits", packed.unpack(logits)}};
        return maps.empty() ? result : result.set("row_maps", concat(maps, 1));
    }

private:
    int64_t table_size(const char* key, int64_t given, int64_t needed) const {
        if (given > 0 && given < needed) options_.reject(key, text("is less than the data's ", needed));
        return std::max(given, needed);
    }

    Config config_;
    Options options_;
};

LATHE_PLUGIN(model<MsaTransformer>(
    {"msa_transformer", "A masked model of protein alignments, with tied row attention and column attention"}));

}  // namespace
}  // namespace lathe
