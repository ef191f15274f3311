// The base of quantizers that need whole rows or tensors, and so are made of several nodes in fp32.
#pragma once

#include <bit>
#include <lathe/numbers.hpp>
#include <lathe/op.hpp>
#include <lathe/operand.hpp>

namespace lathe {

// The clip bound, in deviations, at which an integer grid of 1 to 8 bits errs least on Gaussian values.
inline double gaussian_bound(double bits) {
    constexpr std::array bounds{0.7978845587140913, 1.4935346200015913, 2.051068354131873,  2.513930578568423,
                                2.9160938834961225, 3.276597282593217,  3.6010497188221655, 3.884938678807525};
    return bits == 1.585 ? 1.2240089519030855 : bounds.at(static_cast<size_t>(bits) - 1);
}

inline int64_t read_bits(Options& options, int64_t fallback = 4) {
    const int64_t bits = options.count("bits", fallback, "Of each value: 1 to 8");
    if (bits > 8) options.reject("bits", "must be at most 8");
    return bits;
}

inline bool read_upstream(Options& options, const char* fault) {
    return options.get("upstream", false, text("Keep the published code's ", fault).c_str());
}

class ComposedQuantizer {
public:
    // half leaves the result rotated; full turns it back.
    enum class Turn { none, half, full };

    struct Rounded {
        Tensor values;
        Tensor clipped;  // 1 where a value lay beyond the grid; absent where none can
    };

    ComposedQuantizer() = default;
    ComposedQuantizer(const ComposedQuantizer&) = default;
    ComposedQuantizer& operator=(const ComposedQuantizer&) = default;
    virtual ~ComposedQuantizer() = default;

    Record build(const Record& record) const {
        const QuantizeRequest request = QuantizeRequest::from(record);
        Quantized result;
        if (request.rows) result.rows = along(request, false);
        if (request.columns) result.columns = along(request, true);
        return result.record();
    }

protected:
    // Along the last axis of z. `name` is unique to this use.
    virtual Rounded round(const QuantizeRequest& request, Tensor z, const std::string& name) const = 0;

    Turn turn_ = Turn::none;
    int64_t rotation_ = 1;
    int64_t group_ = 1;  // values that must not be parted

private:
    // The published code rounds the matrix's entries to bf16.
    Tensor rotated(Tensor x) const {
        const double entry = 1 / std::sqrt(static_cast<double>(rotation_));
        const Tensor matrix = emit("hadamard_matrix", {}, {{"size", rotation_}})[0];
        const Tensor blocks = reshape(x, {x.type().rows(), x.dim(-1) / rotation_, rotation_});
        const double rounding = from_bf16(to_bf16(static_cast<float>(entry))) / entry;
        return reshape(matmul(blocks, matrix, {.b_factor = rounding, .dtype = f32, .exact = true}), x.shape());
    }

    Operand along(const QuantizeRequest& request, bool columns) const {
        const std::string name = request.name + (columns ? ".columns" : ".rows");
        Tensor z = request.x.in_fp32(columns);
        const int64_t multiple = std::max(rotation_, group_);
        require(z.dim(-1) % multiple == 0, request.layer, ": cannot quantize the ", request.role, ", because ",
                z.dim(-1), " is not a multiple of ", multiple);
        require(settings().get<std::string>("carrier") != "fp8",
                "train.carrier = \"fp8\" needs E2M1 elements under E8M0 scales");
        if (turn_ != Turn::none) z = rotated(z);
        const Rounded rounded = round(request, z, name);
        const Tensor exact = turn_ == Turn::full ? rotated(rounded.values) : rounded.values;
        const Tensor carried = cast(exact, compute_dtype());
        if (inspecting()) expose(name, {z, rounded.values, rounded.clipped, add(carried, exact * -1, f32)});
        return {.values = carried, .basis = turn_ == Turn::half ? text("Hadamard ", rotation_) : ""};
    }
};

// The gradient rule of an op whose second output is the slope of its first; without one it passes straight through.
inline Tensors gradient_by_slope(const Node& node) {
    return {node.outputs[1] ? node.gradients[0] * node.outputs[1] : node.gradients[0]};
}

// The quantizer, and a case that runs it with its defaults.
template <class Q, class... Arguments>
Plugins composed_quantizer(const About& about, Arguments... arguments) {
    const auto outputs = [arguments...] {
        Options defaults{Record()};
        const QuantizeRequest request{"layer", "x", "activation", {probe("x", {6, 256})}};
        return Tensors{Q(defaults, arguments...).build(request.record()).template get<Tensor>("rows")};
    };
    return builder<Q>("quantizer", about, arguments...) +
           op_case({about.name + "/fp32", outputs, "fp32", false, 0.002});
}

}  // namespace lathe
