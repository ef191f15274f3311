// Cross-entropy. Given the losses' gradient as a third operand, the same op also gives the logits' gradient.
#include <lathe/layers.hpp>
#include <lathe/rewrite.hpp>

namespace lathe {
namespace {

enum Input { logits_input, targets_input, gradient_input };
enum Output { losses_output, hits_output, gradient_output };

Types infer_cross_entropy(const Signature& call) {
    const Type logits = call.input(logits_input);
    require(call.input(targets_input) == logits.per_row(i32), "the targets ", call.input(targets_input),
            " do not fit the logits ", logits);
    return {logits.per_row(f32), logits.per_row(f32), call.input(gradient_input) ? logits : Type()};
}

Tensors cross_entropy_gradient(const Node& node) {
    if (!node.gradients[losses_output]) return {};
    return {emit("cross_entropy", {node.inputs[logits_input], node.inputs[targets_input],
                                   node.gradients[losses_output]})[gradient_output]};
}

void merge_passes(const Found& backward) {
    if (!backward.input(gradient_input)) return;
    for (const Found& forward : users(backward.inputs[logits_input])) {
        if (forward.op != "cross_entropy" || forward.input(gradient_input)) continue;
        if (forward.inputs[targets_input] != backward.inputs[targets_input]) continue;
        if (depends_on(backward.inputs[gradient_input], forward)) continue;
        replace(forward.outputs[losses_output], backward.outputs[losses_output]);
        replace(forward.outputs[hits_output], backward.outputs[hits_output]);
    }
}

bool is_plain_product(const Found& node, bool transpose_a) {
    return node.op == "matmul" && !node.input(2) && !node.input(3) && !node.input(5) && !node.get<bool>("batched") &&
           node.get<bool>("transpose_a") == transpose_a;
}

// Runs the head, the loss and the head's two gradients on a chunk of rows at a time, so that a large vocabulary's
// logits never exist at once. At 8 rows for each input channel, adding to the weight's gradient again costs little.
void chunk_head(const Found& loss) {
    const Tensor logits = loss.inputs[logits_input];
    const Tensor dlogits = loss.outputs[gradient_output];
    const Found head = producer(logits);
    if (!dlogits || !is_plain_product(head, false) || head.input(4) || use_count(logits) != 1) return;
    std::vector<Found> products = users(dlogits);
    if (products.size() != 2 || use_count(dlogits) != 2) return;
    if (is_plain_product(products[0], true)) std::swap(products[0], products[1]);
    const Found &of_input = products[0], &of_weight = products[1];
    const Tensor x = head.inputs[0];
    if (!is_plain_product(of_input, false) || of_input.inputs[0] != dlogits || of_input.input(4)) return;
    if (!is_plain_product(of_weight, true) || of_weight.inputs[1] != x || of_weight.get<bool>("transpose_b")) return;
    if (depends_on(of_weight.input(4), head) || depends_on(of_input.inputs[1], head)) return;
    // An addition that the whole product can still absorb comes first.
    for (const Found& user : users(of_weight.outputs[0])) {
        if (!of_weight.input(4) && user.op == "add" && user.inputs[1] == of_weight.outputs[0]) return;
    }
    const int64_t rows = x.type().rows(), width = x.dim(-1), chunk = 8 * width;
    if (rows <= chunk || logits.dim(-1) <= 4 * width) return;

    place_at(loss);
    Tensors losses, hits, dx;
    Tensor dw = of_weight.input(4);
    for (int64_t top = 0; top < rows; top += chunk) {
        const int64_t count = std::min(chunk, rows - top);
        const Tensor part = view(x, top * width, {count, width});
        const Tensors scores = emit("cross_entropy", {emit("matmul", {part, head.inputs[1]}, head.attributes)[0],
                                                      view(loss.inputs[targets_input], top, {count}),
                                                      view(loss.inputs[gradient_input], top, {count})});
        losses.push_back(scores[losses_output]);
        hits.push_back(scores[hits_output]);
        dx.push_back(emit("matmul", {scores[gradient_output], of_input.inputs[1]}, of_input.attributes)[0]);
        dw = emit("matmul", {scores[gradient_output], part, {}, {}, dw}, of_weight.attributes)[0];
    }
    const auto replace_by_parts = [](Tensor whole, const Tensors& parts) {
        replace(whole, reshape(concat(parts, 0), whole.shape()));
    };
    replace_by_parts(loss.outputs[losses_output], losses);
    replace_by_parts(loss.outputs[hits_output], hits);
    replace_by_parts(of_input.outputs[0], dx);
    replace(of_weight.outputs[0], dw);
}

Tensors scores_of(Tensor logits) {
    const Scores scores =
        cross_entropy(logits, random_ids("targets", logits.type().per_row(i32).shape, -1, logits.dim(-1)));
    return {scores.losses};
}

// Coarse values, so that every device sees the same ties.
Tensors hits_case(int64_t classes) {
    const Tensor logits = cast(cast(normal("logits", {200, classes}), f8_e5m2), compute_dtype());
    return {cross_entropy(logits, random_ids("targets", {200}, -1, classes)).hits};
}

LATHE_PLUGIN(op({.name = "cross_entropy",
                 .help = "Each row's loss, and whether its target is the likeliest class",
                 .infer = infer_cross_entropy,
                 .gradient = cross_entropy_gradient,
                 .in_place = {gradient_output, logits_input}}),
             rewrite({"cross_entropy_once", "Takes the loss from the pass that finds its gradient"}, "cross_entropy",
                     merge_passes),
             rewrite({"head_in_chunks", "Never holds all logits of a large vocabulary"}, "cross_entropy", chunk_head),
             op_cases("cross_entropy/small",
                      [] {
                          return scores_of(probe("logits", {2, 20, 7}));
                      }),
             op_cases("cross_entropy/wide",
                      [] {
                          return scores_of(probe("logits", {3, 5003}));
                      }),
             // On a GPU these rows fill the registers and the shared memory, and some logits are read again.
             op_cases_with_fp16("cross_entropy/vocabulary",
                                [] {
                                    return scores_of(probe("logits", {2, 57'352}));
                                }),
             op_cases("cross_entropy/hits", [] { return hits_case(3); }),
             op_cases("cross_entropy/aligned_hits", [] { return hits_case(16); }),
             op_cases("cross_entropy/head_in_chunks", [] {
                 return scores_of(Linear({"head"}, 8, 48, 0.5)(probe("x", {3, 50, 8})));
             }));

}  // namespace
}  // namespace lathe
