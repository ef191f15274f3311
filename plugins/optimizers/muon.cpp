// Muon (Jordan et al., 2024), as torch.optim.Muon defines it.
#include <numeric>

#include "common.hpp"

namespace lathe {
namespace {

// Newton-Schulz iterations toward the nearest semi-orthogonal matrix, in the compute type and on the shorter side.
Tensor orthogonalised(Tensor matrix, int64_t iterations) {
    constexpr double a = 3.4445, b = -4.7750, c = 2.0315;
    const DType dtype = compute_dtype();
    const bool tall = matrix.dim(0) > matrix.dim(1);
    Tensor x = cast(matrix, dtype, emit("inverse_norm", {squared_norms({matrix})}, {{"least", 1e-7}})[0]);
    for (int64_t i = 0; i < iterations; ++i) {
        const Tensor gram = matmul(x, x, {.transpose_a = tall, .transpose_b = !tall});
        const Tensor mix = add(cast(gram, f32) * b, matmul(gram, gram, {.a_factor = c, .dtype = f32}), dtype);
        x = add(cast(x, f32) * a, tall ? matmul(x, mix, {.dtype = f32}) : matmul(mix, x, {.dtype = f32}), dtype);
    }
    return cast(x, f32);
}

// The matrices of [count, rows, columns], such as experts, each on its own.
Tensor each_orthogonalised(Tensor stack, int64_t iterations) {
    Tensors matrices = stack.dim(0) > 1 ? split(stack, 0, Ints(stack.dim(0), 1)) : Tensors{stack};
    for (Tensor& matrix : matrices) matrix = orthogonalised(reshape(matrix, {stack.dim(1), stack.dim(2)}), iterations);
    return reshape(matrices.size() > 1 ? concat(matrices, 0) : matrices[0], stack.shape());
}

class Muon {
public:
    explicit Muon(Options& options)
        : rate(options.amount("lr", 0.02, "The peak learning rate of the matrices")),
          momentum_(read_momentum(options, 0.95)),
          nesterov_(options.get("nesterov", true, "Look ahead along the velocity")),
          iterations_(options.count("ns_steps", 5, "Newton-Schulz iterations")),
          match_adamw_(options.choice("adjust_lr", {"original", "match_rms_adamw"},
                                      "How a matrix's shape scales its rate") != "original"),
          split_(options.get("split", true, "Orthogonalise q, k and v, and the gate and up matrices, each on its own")),
          decay_(options, 0.1),
          adam_rate_(options.amount("adamw_lr", 1e-3,
                                    "The peak rate of AdamW, which takes embeddings, the head, gains and biases")),
          adam_(options) {}

    static Record facts() { return {{"earlier.split", false}}; }

    void step(const Update& update) const {
        decay_.note_if_idle(update);
        std::vector<Parameter> others;
        for (const Parameter& parameter : update.parameters) {
            parameter.role == "matrix" && parameter.value.type().rank() >= 2 ? apply(update, parameter)
                                                                             : others.push_back(parameter);
        }
        if (others.size() == update.parameters.size())
            note(update.table + ": it holds no matrix, so only adamw_lr applies");
        adam_.apply(update, others, adam_rate_, decay_);
    }

    double rate;

private:
    void apply(const Update& update, const Parameter& parameter) const {
        const Tensor fresh = update.clipped(parameter) * (1 - momentum_);
        const Tensor old = parameter.moment("velocity");
        const Tensor velocity = old * momentum_ + fresh;
        assign(old, velocity, Each::update);
        const Tensor direction = nesterov_ ? fresh + velocity * momentum_ : velocity;
        const int64_t columns = direction.dim(-1), count = direction.type().rows() / direction.dim(-2);
        const Tensor change = split_ && parameter.parts.size() > 1
                                  ? change_of_parts(direction, count, parameter.parts)
                                  : change_of(reshape(direction, {count, direction.dim(-2), columns}));
        update.move(parameter, reshape(change, direction.shape()) + parameter.value * (-rate * decay_.of(parameter)));
    }

    // Of [count, rows, columns], at the peak rate.
    Tensor change_of(Tensor stack) const {
        const auto rows = static_cast<double>(stack.dim(1)), columns = static_cast<double>(stack.dim(2));
        const double adjustment =
            match_adamw_ ? 0.2 * std::sqrt(std::max(rows, columns)) : std::sqrt(std::max(1.0, rows / columns));
        return each_orthogonalised(stack, iterations_) * (-rate * adjustment);
    }

    // Where the pattern of parts repeats, as it does for each head, a layer is made of its rows from all repeats.
    Tensor change_of_parts(Tensor direction, int64_t count, const Ints& parts) const {
        const int64_t period = std::reduce(parts.begin(), parts.end()), columns = direction.dim(-1);
        Tensors layers = split(reshape(direction, {direction.type().rows() / period, period, columns}), 1, parts);
        for (Tensor& layer : layers)
            layer = reshape(change_of(reshape(layer, {count, layer.type().rows() / count, columns})), layer.shape());
        return concat(layers, 1);
    }

    double momentum_;
    bool nesterov_;
    int64_t iterations_;
    bool match_adamw_, split_;
    WeightDecay decay_;
    double adam_rate_;
    Adam adam_;
};

Tensors newton_schulz_case() {
    return {orthogonalised(normal("tall", {40, 8}), 2), orthogonalised(normal("wide", {8, 24}), 2),
            orthogonalised(fill({8, 8}, 0), 1)};
}

LATHE_PLUGIN(optimizer<Muon>({"muon", "Orthogonalised momentum for matrices, and AdamW for the rest"}),
             op({.name = "inverse_norm", .infer = like_first}), op_cases("muon/newton_schulz", newton_schulz_case));

}  // namespace
}  // namespace lathe
