// What block quantizers need besides their own kernel: rotations, their draws, and the way back for gradients.
#include <lathe/quantizer/span.hpp>
#include <lathe/rewrite.hpp>

namespace lathe {
namespace {

Types infer_signs(const Signature& call) { return {{f32, {call.get<int64_t>("size")}}}; }
Types infer_matrix(const Signature& call) { return {{f32, {call.get<int64_t>("size"), call.get<int64_t>("size")}}}; }
Types infer_draws(const Signature& call) { return {{f32, call.get<Shape>("shape")}}; }

// Operands: the gradient, and optionally a mask of bits, signs and an addend.
Types infer_unrotate(const Signature& call) {
    require(call.input(0).columns() % span == 0 && span % call.get<int>("size") == 0, "cannot rotate ", call.input(0),
            " by ", call.get<int>("size"));
    return {call.input(0)};
}

Tensors matrices_case() {
    const Tensor signs = emit("random_signs", {step_clock()}, {{"name", "signs"}, {"size", 64}})[0];
    return {emit("hadamard_matrix", {signs}, {{"size", 64}})[0],
            emit("random_orthogonal", {step_clock()}, {{"name", "dense"}, {"size", 16}})[0]};
}

LATHE_PLUGIN(
    op({.name = "random_signs", .help = "The diagonal of a random ±1 matrix", .infer = infer_signs}),
    op({.name = "random_orthogonal", .help = "A Haar-random orthogonal matrix", .infer = infer_matrix}),
    op({.name = "hadamard_matrix", .help = "D H for optional signs D", .infer = infer_matrix}),
    op({.name = "rounding_draws", .help = "The draws that a fused quantizer makes in registers", .infer = infer_draws}),
    op({.name = "unrotate", .help = "(mask * g) (D H)ᵀ", .infer = infer_unrotate, .in_place = {0, 3, 0, 0}}),
    accumulating_rewrite("unrotate", 3), op_case({"hadamard_matrix/drawn", matrices_case}));

}  // namespace
}  // namespace lathe
