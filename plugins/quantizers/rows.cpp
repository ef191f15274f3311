// The quantizers of QuEST and Quartet that scale whole rows.
#include "rows.hpp"

#include <numbers>

#include "composed.hpp"

namespace lathe::rows {
namespace {

using Turn = ComposedQuantizer::Turn;

// The arguments that a published quantizer takes, where its parts do not imply them.
enum Takes { nothing_more = 0, centered = 1, clip_scale = 2, hadamard_dim = 4, eight_bits = 8 };

struct Parts {
    const char* name;
    Turn turn;
    Scale scale;
    Grid grid;
    Sparsity sparsity;
    Mask mask;
    int takes;
};

// clang-format off
constexpr Parts catalogue[] = {
    {"Uniform",                    Turn::none, Scale::max,       Grid::integer,  Sparsity::none,          Mask::none,  nothing_more},
    {"HalfHadamardUniform",        Turn::half, Scale::max,       Grid::integer,  Sparsity::none,          Mask::none,  nothing_more},
    {"STE",                        Turn::none, Scale::rms,       Grid::integer,  Sparsity::none,          Mask::none,  centered},
    {"Clip",                       Turn::none, Scale::rms,       Grid::integer,  Sparsity::none,          Mask::clip,  centered | clip_scale},
    {"HalfHadamardClip",           Turn::half, Scale::rms,       Grid::integer,  Sparsity::none,          Mask::clip,  centered | clip_scale | hadamard_dim},
    {"HadamardClip",               Turn::full, Scale::rms,       Grid::integer,  Sparsity::none,          Mask::clip,  centered | clip_scale | hadamard_dim},
    {"Trust",                      Turn::none, Scale::rms,       Grid::integer,  Sparsity::none,          Mask::trust, centered},
    {"HalfHadamardTrust",          Turn::half, Scale::deviation, Grid::integer,  Sparsity::none,          Mask::trust, hadamard_dim},
    {"HadamardTrust",              Turn::full, Scale::rms,       Grid::integer,  Sparsity::none,          Mask::trust, hadamard_dim},
    {"GaussianSTE",                Turn::none, Scale::rms_prime, Grid::lloyd,    Sparsity::none,          Mask::none,  nothing_more},
    {"GaussianClip",               Turn::none, Scale::rms_prime, Grid::lloyd,    Sparsity::none,          Mask::clip,  nothing_more},
    {"GaussianTrust",              Turn::none, Scale::rms_prime, Grid::lloyd,    Sparsity::none,          Mask::trust, nothing_more},
    {"HadamardGaussianClip",       Turn::full, Scale::rms_prime, Grid::lloyd,    Sparsity::none,          Mask::clip,  nothing_more},
    {"HalfHadamardGaussianTrust",  Turn::half, Scale::rms_prime, Grid::lloyd,    Sparsity::none,          Mask::trust, nothing_more},
    {"HadamardGaussianTrust",      Turn::full, Scale::rms_prime, Grid::lloyd,    Sparsity::none,          Mask::trust, nothing_more},
    {"FP4STE",                     Turn::none, Scale::rms_prime, Grid::fp4,      Sparsity::none,          Mask::none,  nothing_more},
    {"FP4Clip",                    Turn::none, Scale::rms_prime, Grid::fp4,      Sparsity::none,          Mask::clip,  nothing_more},
    {"FP4Trust",                   Turn::none, Scale::rms_prime, Grid::fp4,      Sparsity::none,          Mask::trust, nothing_more},
    {"HalfHadamardFP4Clip",        Turn::half, Scale::rms_prime, Grid::fp4,      Sparsity::none,          Mask::clip,  nothing_more},
    {"HadamardFP4Clip",            Turn::full, Scale::rms_prime, Grid::fp4,      Sparsity::none,          Mask::clip,  nothing_more},
    {"HalfHadamardFP4Trust",       Turn::half, Scale::rms_prime, Grid::fp4,      Sparsity::none,          Mask::trust, nothing_more},
    {"HadamardFP4Trust",           Turn::full, Scale::rms_prime, Grid::fp4,      Sparsity::none,          Mask::trust, nothing_more},
    {"FourEightMasked",            Turn::none, Scale::none,      Grid::identity, Sparsity::four_of_eight, Mask::kept,  nothing_more},
    {"FourEightSTE",               Turn::none, Scale::rms,       Grid::integer,  Sparsity::four_of_eight, Mask::none,  nothing_more},
    {"FourEightClip",              Turn::none, Scale::rms,       Grid::integer,  Sparsity::four_of_eight, Mask::clip,  nothing_more},
    {"FourEightTrust",             Turn::none, Scale::rms,       Grid::integer,  Sparsity::four_of_eight, Mask::trust, nothing_more},
    {"HalfHadamardFourEightTrust", Turn::half, Scale::rms_prime, Grid::integer,  Sparsity::four_of_eight, Mask::trust, hadamard_dim},
    {"HadamardFourEightTrust",     Turn::full, Scale::rms_prime, Grid::integer,  Sparsity::four_of_eight, Mask::trust, hadamard_dim},
    {"HalfHadamardTwoFourTrust",   Turn::half, Scale::rms_prime, Grid::integer,  Sparsity::two_of_four,   Mask::trust, eight_bits},
};
// clang-format on

// Twenty Lloyd iterations under N(0, 1) from even steps over [-3, 3], as published: from 3 bits on they stop short.
Floats lloyd_levels(int64_t bits) {
    const size_t count = size_t{1} << bits;
    Floats levels(count);
    for (size_t i = 0; i < count; ++i)
        levels[i] = 3 * (2 * static_cast<double>(i) / static_cast<double>(count - 1) - 1);
    const auto density = [](double x) { return std::exp(-x * x / 2) * std::numbers::inv_sqrtpi / std::numbers::sqrt2; };
    const auto above = [](double x) { return std::erfc(x / std::numbers::sqrt2) / 2; };
    for (int iteration = 0; iteration < 20; ++iteration) {
        const Floats old = levels;
        for (size_t i = count / 2; i < count; ++i) {
            const double low = (old[i - 1] + old[i]) / 2, high = i + 1 < count ? (old[i] + old[i + 1]) / 2 : HUGE_VAL;
            levels[i] = (density(low) - density(high)) / (above(low) - above(high));
            levels[count - 1 - i] = -levels[i];
        }
    }
    return levels;
}

Floats fp4_levels() {
    Floats levels{-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6};
    for (double& level : levels) level *= 0.48707976;
    return levels;
}

class RowQuantizer : public ComposedQuantizer {
public:
    RowQuantizer(Options& options, const Parts& parts) {
        attributes_ = {{"scale", static_cast<int>(parts.scale)},
                       {"grid", static_cast<int>(parts.grid)},
                       {"sparsity", static_cast<int>(parts.sparsity)},
                       {"mask", static_cast<int>(parts.mask)}};
        double trust = 0;
        if (parts.grid == Grid::integer) trust = read_integer_grid(options, parts);
        if (parts.grid == Grid::lloyd) trust = set_levels(lloyd_levels(read_bits(options)));
        if (parts.grid == Grid::fp4) trust = set_levels(fp4_levels());
        if (parts.grid == Grid::fp4 && parts.mask == Mask::trust &&
            read_upstream(options, "default trust, that of the 4-bit Lloyd grid"))
            trust = 0.31857657;
        if (parts.mask == Mask::trust) {
            const double given = options.amount(
                "trust", 0, "The error, in deviations, up to which a gradient passes; 0 for half the top step");
            attributes_.set("trust", given > 0 ? given : trust);
        }
        if ((parts.takes & clip_scale) != 0)
            attributes_.set("clip_scale",
                            options.amount("clip_scale", 1, "Widens the range in which a gradient passes"));
        if (parts.sparsity == Sparsity::four_of_eight) {
            attributes_.set("p", options.amount("p", 2, "The norm that ranks the pairs"));
            if (attributes_.get<double>("p") == 0) options.reject("p", "must be positive");
        }
        group_ = parts.sparsity == Sparsity::four_of_eight ? 8 : parts.sparsity == Sparsity::two_of_four ? 4 : 1;
        turn_ = parts.turn;
        if (turn_ != Turn::none)
            rotation_ = (parts.takes & hadamard_dim) != 0
                            ? options.count("hadamard_dim", 128, "Values that are rotated together", 2)
                            : 128;
        if (!std::has_single_bit(static_cast<uint64_t>(rotation_)) || rotation_ > 1024)
            options.reject("hadamard_dim", "must be a power of two, at most 1024");
    }

private:
    // Both return the default trust: half the top step.
    double set_levels(const Floats& levels) {
        attributes_.merge({{"levels", levels}, {"bound", levels.back()}});
        return (levels.back() - levels[levels.size() - 2]) / 2;
    }

    double read_integer_grid(Options& options, const Parts& parts) {
        const double bits = options.amount("bits", (parts.takes & eight_bits) != 0 ? 8 : 4,
                                           "Of each value: 1 to 8, or 1.585 for three levels", 8);
        if (bits != 1.585 && (bits < 1 || bits != std::floor(bits))) options.reject("bits", "must be 1 to 8, or 1.585");
        const bool symmetric = (parts.takes & centered) == 0 ||
                               options.get("centered", true, "Levels lie evenly around zero, which is not one of them");
        if (!symmetric && bits == 1.585) options.reject("centered", "three levels are always centred");
        const bool upstream = read_upstream(options, "four levels at 1.585 bits, and its uncentred lower bound");
        const bool ternary = bits == 1.585 && !upstream;
        const double n = ternary ? 3 : std::exp2(bits);
        const double lowest = symmetric ? -1 : upstream && parts.mask != Mask::none ? 2 - n : (2 - n) / n;
        attributes_.merge({{"bound", gaussian_bound(bits)}, {"step", 2 / (symmetric ? n - 1 : n)}, {"lowest", lowest}});
        if (ternary || !symmetric) attributes_.set("grid", static_cast<int>(Grid::with_zero));
        return gaussian_bound(bits) / (n - 1);
    }

    Rounded round(const QuantizeRequest& /*request*/, Tensor z, const std::string& /*name*/) const override {
        const Tensors outputs = emit("quantize_rows", {z}, Record(attributes_).set("clipped", inspecting()));
        return {outputs[values_output], outputs[clipped_output]};
    }

    Record attributes_;
};

std::string help_for(const Parts& parts) {
    constexpr const char* turns[] = {"", "Hadamard, ", "Hadamard and back, "};
    constexpr const char* scales[] = {"", "scale from each row's maximum, ", "scale from each row's RMS, ",
                                      "scale from each row's deviation, ", "scale from each row's RMS, "};
    constexpr const char* grids[] = {"no rounding", "integer grid", "integer grid", "Lloyd grid", "FP4 grid"};
    constexpr const char* sparsities[] = {"", ", 4:8 sparse", ", 2:4 sparse"};
    constexpr const char* masks[] = {"", ", clip mask", ", trust mask", ", no gradient where pruned"};
    std::string help = text(turns[static_cast<int>(parts.turn)], scales[static_cast<int>(parts.scale)],
                            grids[static_cast<int>(parts.grid)], sparsities[static_cast<int>(parts.sparsity)],
                            masks[static_cast<int>(parts.mask)]);
    help[0] = static_cast<char>(std::toupper(help[0]));
    return help;
}

Types infer_rows(const Signature& call) {
    const Type z = call.input(0);
    return {z, call.get<Mask>("mask") != Mask::none ? z : Type(), call.get<bool>("clipped") ? z : Type()};
}

Plugins all_row_quantizers() {
    Plugins all = op({.name = "quantize_rows", .infer = infer_rows, .gradient = gradient_by_slope});
    for (const Parts& parts : catalogue)
        all = all + composed_quantizer<RowQuantizer>({text(parts.name, "Quantizer"), help_for(parts)}, parts);
    return all;
}

LATHE_PLUGIN(all_row_quantizers());

}  // namespace
}  // namespace lathe::rows
