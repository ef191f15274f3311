// What routers are made of. Scores are fp32 matrices of [tokens, experts].
#include <lathe/op.hpp>
#include <lathe/router.hpp>

namespace lathe {
namespace {

Type scores_of(const Signature& call) {
    require(call.input(0).dtype == f32 && call.input(0).rank() == 2, call.input(0), " is not an fp32 matrix");
    return call.input(0);
}

Types infer_top_k(const Signature& call) {
    const auto k = call.get<int64_t>("k");
    require(k <= scores_of(call).columns(), "cannot choose ", k, " of ", call.input(0).columns(), " experts");
    return {call.input(0).with_columns(k).as(i32)};
}

Types infer_pick(const Signature& call) { return {call.input(1).as(scores_of(call).dtype)}; }
Types infer_logsumexp(const Signature& call) { return {scores_of(call).per_row(f32)}; }
Types infer_scores(const Signature& call) { return {scores_of(call)}; }

// Also gives the count of dropped choices.
Types infer_count_choices(const Signature& call) { return {{f32, {call.get<int64_t>("experts")}}, {f32, {}}}; }

// Also gives the count of rounds.
Types infer_sinkhorn(const Signature& call) { return {scores_of(call), {f32, {}}}; }

Tensors pick_gradient(const Node& node) {
    return emit("pick_backward", {node.gradients[0], node.inputs[1]}, {{"shape", node.inputs[0].shape()}});
}
Tensors shares_gradient(const Node& node) { return emit("shares_backward", {node.inputs[0], node.gradients[0]}); }
Tensors logsumexp_gradient(const Node& node) {
    return emit("logsumexp_backward", {node.inputs[0], node.outputs[0], node.gradients[0]});
}

Tensors gates_case() {
    const Tensor scores = probe("scores", {70, 9}, f32);
    const Tensor choices = top_k(normal("order", {70, 9}), 3, normal("bias", {9}));
    return {emit("shares", {pick(sigmoid(scores), choices)})[0], emit("logsumexp", {scores})[0]};
}

Tensors load_case() {
    const Tensor choices = top_k(normal("scores", {300, 6}), 2),
                 gates = sigmoid(cast(cast(normal("gates", {300, 2}), f8_e5m2), f32));
    Tensors outputs;
    for (const Tensor order : {gates, Tensor()}) {
        const Tensor kept = emit("limit_choices", {choices, order}, {{"experts", 6}, {"capacity", 97}})[0];
        const Tensors counts = emit("count_choices", {kept}, {{"experts", 6}}), summary = emit("load_summary", counts);
        outputs.insert(outputs.end(), summary.begin(), summary.end());
        outputs.insert(outputs.end(),
                       {kept, emit("balance_bias", {normal("bias", {6}), counts[0]}, {{"rate", 0.5}})[0]});
    }
    return outputs;
}

Tensors sinkhorn_case(int64_t tokens, int64_t experts, double deviation) {
    return {emit("sinkhorn", {normal("scores", {tokens, experts}, deviation)},
                 {{"tolerance", 0.0}, {"rounds", deviation > 1 ? 20 : 3}})[0]};
}

// One score lies beyond 88.7, where a plain exponential is infinite.
Tensors overflow_case() {
    const Tensor scores = concat({normal("scores", {39, 5}), concat({fill({1, 1}, 95), fill({1, 4}, 0)}, 1)}, 0);
    return {emit("sinkhorn", {scores}, {{"tolerance", 0.0}, {"rounds", 2}})[0]};
}

LATHE_PLUGIN(
    op({.name = "top_k", .help = "The best columns of each row", .infer = infer_top_k}),
    op({.name = "pick", .help = "The chosen columns of each row", .infer = infer_pick, .gradient = pick_gradient}),
    op({.name = "pick_backward",
        .infer =
            [](const Signature& call) {
                return Types{{f32, call.get<Shape>("shape")}};
            }}),
    op({.name = "shares", .help = "Each row over its sum", .infer = infer_scores, .gradient = shares_gradient}),
    op({.name = "shares_backward", .infer = like_first}),
    op({.name = "logsumexp", .help = "Of each row", .infer = infer_logsumexp, .gradient = logsumexp_gradient}),
    op({.name = "logsumexp_backward", .infer = like_first}),
    op({.name = "count_choices", .help = "How often each expert is chosen", .infer = infer_count_choices}),
    op({.name = "limit_choices",
        .help = "Drops an expert's choices beyond a capacity: its lowest gates, or else its last",
        .infer = like_first}),
    op({.name = "balance_bias",
        .help = "Moves each expert's bias against its load",
        .infer = like_first,
        .in_place = {0, 0}}),
    op({.name = "load_summary",
        .help = "The largest and least load over the mean, the loads' entropy, and the dropped share",
        .infer =
            [](const Signature&) {
                return Types(4, {f32, {}});
            }}),
    op({.name = "sinkhorn",
        .help = "exp(scores), scaled until tokens and experts each have equal sums",
        .infer = infer_sinkhorn}),
    op_case({"top_k/gates", gates_case}), op_case({"limit_choices/load", load_case}),
    op_case({"sinkhorn/chunks", [] { return sinkhorn_case(600, 12, 1); }}),
    op_case({"sinkhorn/slow", [] { return sinkhorn_case(1100, 16, 3); }}),
    op_case({"sinkhorn/overflow", overflow_case}));

}  // namespace
}  // namespace lathe
