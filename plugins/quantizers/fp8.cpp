// The FP8 recipes of NVIDIA's Transformer Engine. A value x is held as cast(s x), and stands for that over s.
#include <lathe/layers.hpp>
#include <lathe/numbers.hpp>
#include <lathe/op.hpp>

namespace lathe {
namespace {

enum RescaleOutput { rows_output, columns_output, peaks_output };

// One use of a quantizer. In a layer of experts, each has scales of its own.
struct Use {
    std::string name, role;
    Operand x;  // in the compute type
    DType dtype;

    bool routed() const { return x.groups && !x.stacked; }
    int64_t matrices() const { return x.stacked ? x.groups.count() : 1; }
    double max() const { return dtype == f8_e4m3 ? e4m3.max : e5m2.max; }

    Tensor square_peaks() const {
        return emit("rescale", {x.values}, {{"matrices", matrices()}, {"peaks", true}})[peaks_output];
    }
    Tensor group_peaks(Tensor squares) const {
        return emit("group_peaks", {squares, routed() ? x.groups.spans : Tensor()})[0];
    }
};

struct Scales {
    Tensor scale, inverse;
    Ints block;

    Scales(const Use& use, Tensor from, const std::string& rule, Ints each, Tensor tiles = {})
        : block(std::move(each)) {
        const Tensors both = emit("fp8_scales", {from, tiles}, {{"rule", rule}, {"max", use.max()}});
        scale = both[0];
        inverse = both[1];
    }

    static Scales of_groups(const Use& use, Tensor from, const std::string& rule) {
        if (use.routed()) return {use, from, rule, {group_tile, 0}, use.x.groups.tiles};
        return {use, from, rule, use.x.groups ? Ints{0, 0} : Ints()};
    }
};

struct Cast {
    Quantized operands;
    Tensor peaks;
};

Cast cast_with(const Use& use, const Scales& scales, bool rows, bool columns, bool peaks = false) {
    // The experts' weight gradient reads rows as they lie.
    const bool turned = columns && use.routed();
    const Tensors outputs = emit("rescale", {use.x.values, scales.scale},
                                 {{"block", scales.block},
                                  {"dtype", use.dtype},
                                  {"rows", rows || turned},
                                  {"columns", columns && !turned},
                                  {"peaks", peaks}});
    const Operand plain{
        .values = outputs[rows_output], .scale = scales.inverse, .factor = use.x.factor, .block = scales.block};
    Operand across = turned ? plain.turned() : plain;
    if (columns && !turned) {
        across.values = outputs[columns_output];
        std::reverse(across.block.begin(), across.block.end());
        if (scales.inverse.type().rank() == 3) across.scale = transpose(scales.inverse, 1);
    }
    return {{plain, across}, outputs[peaks_output]};
}

class Fp8Quantizer {
public:
    Fp8Quantizer(Options& options, const Strings& formats)
        : format_(options.choice("format", formats, "Hybrid is E5M2 for gradients and E4M3 for the rest")) {}
    virtual ~Fp8Quantizer() = default;

    Record build(const Record& record) const { return apply(QuantizeRequest::from(record)).record(); }

    Quantized apply(const QuantizeRequest& request) const {
        // A scheme that asks again for the forward pass's operand gets the transposed values of that very cast.
        const std::string kept = request.name + ".transposed";
        const bool offered = find(kept) && find(request.name + ".source") == request.x.values;
        const bool wide = format_ == "e5m2" || (format_ == "hybrid" && request.role == "gradient");
        const Use use{request.name, request.role, request.x.as(compute_dtype()), wide ? f8_e5m2 : f8_e4m3};
        if (offered && !request.rows) {
            const bool turned = use.routed();
            const Ints block =
                use.x.groups && shared_block(use).empty() ? Ints{turned ? group_tile : 0, 0} : shared_block(use);
            return {{}, {find(kept), find(kept + "_scale"), request.x.factor, turned, {}, block}};
        }

        const bool offering = training() && !request.columns && has_one_cast(use);
        Quantized result = round(use, request.rows, request.columns || offering);
        if (offering && !find(kept)) {
            for (const auto& [name, tensor] :
                 {std::pair(request.name + ".source", request.x.values), std::pair(kept, result.columns.values),
                  std::pair(kept + "_scale", result.columns.scale)})
                static_cast<void>(named(name, tensor));
        }
        if (inspecting()) {
            if (request.rows) expose(request.name + ".rows", {use.x.in_fp32(false), result.rows.in_fp32(false)});
            if (request.columns) {
                const Operand& columns = result.columns;
                const Tensor stored =
                    columns.along_columns
                        ? use.x.in_fp32(false)
                        : emit("rescale", {use.x.in_fp32(false)},
                               {{"matrices", use.matrices()}, {"dtype", f32}, {"columns", true}})[columns_output];
                expose(request.name + ".columns", {stored, columns.in_fp32(false)});
            }
        }
        return result;
    }

private:
    virtual Quantized round(const Use& use, bool rows, bool columns) const = 0;
    // Whether both orientations hold the same values, and under which blocks if not one scale for each group.
    virtual bool has_one_cast(const Use& /*use*/) const { return true; }
    virtual Ints shared_block(const Use& /*use*/) const { return {}; }

    std::string format_;
};

class Current : public Fp8Quantizer {
public:
    explicit Current(Options& options) : Fp8Quantizer(options, {"hybrid", "e4m3", "e5m2"}) {}
    static Record facts() { return {{"depends_on_layout", true}, {"spans_samples", true}}; }

private:
    Quantized round(const Use& use, bool rows, bool columns) const override {
        return cast_with(use, Scales::of_groups(use, use.group_peaks(use.square_peaks()), "exact"), rows, columns)
            .operands;
    }
};

class Delayed : public Fp8Quantizer {
public:
    explicit Delayed(Options& options)
        : Fp8Quantizer(options, {"hybrid", "e4m3", "e5m2"}),
          history_(options.count("history", 1, "The scale follows the largest of this many peaks")),
          rule_{{"margin", options.count("margin", 0, "Binades left free above that peak", 0)},
                {"power_of_two",
                 options.get("power_of_two", false, "Round the scale down, as Transformer Engine did up to 0.12")}} {
        if (rule_.get<int64_t>("margin") > 64) options.reject("margin", "must be at most 64");
    }
    static Record facts() { return {{"depends_on_layout", true}, {"spans_samples", true}}; }

private:
    // A weight is cast once a step. Skipped steps move the scales too.
    Quantized round(const Use& use, bool rows, bool columns) const override {
        const int64_t groups = use.x.groups.count();
        const Share share = use.x.groups.share;
        const Tensor scale = state(use.name + ".scale", fill({groups}, 1), share);
        const Tensor history = state(use.name + ".peaks", fill({groups, history_}, 0), share);
        const Cast made = cast_with(use, Scales::of_groups(use, scale, "given"), rows, columns, training());
        if (!training()) return made.operands;
        const Each phase = use.role == "weight" ? Each::step : Each::after_micro_batch;
        const Tensor peak = pool(use.name + ".peak", use.group_peaks(made.peaks), Reduction::max, phase, share);
        const Tensors next = emit("delayed_scales", {scale, history, peak}, Record(rule_).set("max", use.max()));
        assign(scale, next[0], phase);
        assign(history, next[1], phase);
        return made.operands;
    }

    int64_t history_;
    Record rule_;
};

// Blocks run along the axis that a product sums over, so each orientation is cast from the unquantized values.
class Blockwise : public Fp8Quantizer {
public:
    Blockwise(Options& options, int64_t length)
        : Fp8Quantizer(options, {"e4m3", "hybrid", "e5m2"}), length_(length), rule_("microscaling") {
        if (length == group_tile)
            rule_ = options.get("power_of_two", true, "Round each scale down") ? "power_of_two" : "exact";
    }

private:
    bool has_one_cast(const Use& use) const override { return length_ == group_tile && use.role == "weight"; }
    Ints shared_block(const Use& /*use*/) const override { return {length_, length_}; }

    Quantized round(const Use& use, bool rows, bool columns) const override {
        if (has_one_cast(use))
            return cast_with(use, {use, use.square_peaks(), rule_, shared_block(use)}, rows, columns).operands;
        const auto along = [&](const Ints& block, bool of_rows) {
            const Tensor peaks =
                emit("line_peaks", {use.x.values}, {{"matrices", use.matrices()}, {"block", block}})[0];
            return cast_with(use, {use, peaks, rule_, block}, of_rows, !of_rows).operands;
        };
        return {rows ? along({1, length_}, true).rows : Operand(),
                columns ? along({length_, 1}, false).columns : Operand()};
    }

    int64_t length_;
    std::string rule_;
};

// All three products of a layer, dense or of three experts.
Tensors layer_case(const Fp8Quantizer& quantizer, int64_t tokens, int64_t in, int64_t out, bool experts) {
    Groups groups;
    Tensors sorted;
    if (experts) {
        sorted = emit("sort_choices", {random_ids("choices", {tokens, 1}, 0, 2)}, {{"experts", 3}});
        groups = {sorted[2], sorted[3]};
    }
    const auto quantized = [&](const std::string& role, const Shape& shape) {
        Tensor values = cast(normal(role, shape), compute_dtype());
        if (experts && role != "weight") values = emit("dispatch", {values, {}, sorted[0], sorted[1]})[0];
        Quantized result = quantizer.apply(
            {"layer", role, role, {.values = values, .groups = groups, .stacked = role == "weight"}, true, true});
        result.rows.groups = result.columns.groups = groups;
        result.rows.stacked = result.columns.stacked = role == "weight";
        return result;
    };
    const Quantized x = quantized("activation", {tokens, in}), e = quantized("gradient", {tokens, out});
    const Quantized w = quantized("weight", experts ? Shape{3, out, in} : Shape{out, in});
    return {product("layer", x.rows, w.rows, compute_dtype()), product("layer", e.rows, w.columns, compute_dtype()),
            product("layer", e.columns, x.columns, f32)};
}

Tensors history_case() {
    const Tensor spread = normal("history", {5, 4}), latest = normal("latest", {5});
    return emit("delayed_scales", {fill({5}, 2), spread * spread, latest * latest},
                {{"max", 448.0}, {"margin", 1}, {"power_of_two", false}});
}

template <class Q, class... Arguments>
Plugins fp8_quantizer(const About& about, Arguments... arguments) {
    const auto example = [&](const char* what, const char* precision, int64_t tokens, int64_t in, int64_t out,
                             bool experts) {
        const auto outputs = [=] {
            Options defaults{Record()};
            return layer_case(Q(defaults, arguments...), tokens, in, out, experts);
        };
        return op_case({text(about.name, '/', what), outputs, precision, false});
    };
    return builder<Q>("quantizer", about, arguments...) + example("aligned", "bf16", 128, 256, 128, false) +
           example("ragged", "bf16", 37, 141, 19, false) + example("experts", "fp16", 200, 32, 48, true);
}

LATHE_PLUGIN(fp8_quantizer<Delayed>({"fp8_delayed", "FP8 under one scale, which follows the peaks of earlier passes"}),
             fp8_quantizer<Current>({"fp8_current", "FP8 under one scale, from the tensor's own peak"}),
             fp8_quantizer<Blockwise>({"fp8_block", "FP8 with a scale for 1 x 128 values, or 128 x 128 of a weight"},
                                      int64_t{group_tile}),
             fp8_quantizer<Blockwise>({"mxfp8", "FP8 with a power of two for each 32 values, rounded up"}, int64_t{32}),
             op_case({"delayed_scales/history", history_case}));

}  // namespace
}  // namespace lathe
