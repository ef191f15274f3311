// Reading a custom quantizer's table. The kernels read it again from their attributes, so it is a header.
#pragma once

#include <cstdio>

#include "custom.hpp"

namespace lathe::custom {

inline Grid parse_grid(const Options& options, const char* key, const std::string& name) {
    const auto grid = [](int least_exponent, int mantissa_bits, double max) {
        return Grid{to_bits(power_of_two(least_exponent)), static_cast<uint32_t>(mantissa_bits),
                    static_cast<float>(max)};
    };
    // These have fp32's range, but for the binades in which a step or its reciprocal would not be a normal number.
    if (name == "e8m0") return grid(-126, 0, 0x1p126);
    if (name == "bf16" || name == "fp32") return grid(-100, name == "bf16" ? 7 : 23, 0x1p126);
    int first = 0, second = 0;
    if (std::sscanf(name.c_str(), "int%2d", &first) == 1 && name == text("int", first) && first >= 2 && first <= 16) {
        return grid(first - 1, first - 1, std::exp2(first - 1) - 1);
    }
    if (std::sscanf(name.c_str(), "e%1dm%2d", &first, &second) != 2 || name != text('e', first, 'm', second) ||
        first < 1 || first > 7 || second < 0 || second > 10) {
        options.reject(
            key, "must be eXmY with X from 1 to 7 and Y from 0 to 10, intN with N from 2 to 16, e8m0, bf16 or fp32");
    }
    const int bias = (1 << (first - 1)) - 1;
    // The two FP8 formats give up their top codes to NaN and infinity.
    const double max = name == "e4m3"   ? 448
                       : name == "e5m2" ? 57344
                                        : (2 - std::exp2(-second)) * std::exp2((1 << first) - 1 - bias);
    return grid(1 - bias, second, max);
}

// Options, with a preset's defaults.
class PresetOptions {
public:
    PresetOptions(Options& options, const Record& preset) : options_(options), preset_(preset) {}

    template <class T>
    T get(const char* key, const T& fallback, const char* help) {
        return options_.get(key, preset_.get(key, fallback), help);
    }

    // The index of the choice.
    template <class Enum>
    Enum pick(const char* key, const Strings& choices, const char* help) {
        const std::string value = get(key, choices.front(), text(help, ": ", join(choices)).c_str());
        const auto found = std::find(choices.begin(), choices.end(), value);
        if (found == choices.end()) options_.reject(key, "must be one of " + join(choices));
        return static_cast<Enum>(found - choices.begin());
    }

    void demand(bool holds, const char* key, const char* reason) const {
        if (!holds) options_.reject(key, reason);
    }

private:
    Options& options_;
    const Record& preset_;
};

inline Recipe::Recipe(Options& options, const Record& preset) {
    PresetOptions given(options, preset);
    element =
        parse_grid(options, "element", given.get<std::string>("element", "e2m1", "The values' format: eXmY or intN"));
    const Ints block =
        given.get("block", Ints{1, 32}, "[rows, columns] under one scale, or the columns alone; 0 for a whole axis");
    given.demand((block.size() == 1 || block.size() == 2) && block.front() >= 0 && block.back() >= 0, "block",
                 "must be one or two counts");
    block_rows = block.size() == 2 ? block.front() : 1;
    block_columns = block.back();
    const auto scale_name = given.get<std::string>("scale", "e8m0", "The scales' format: e8m0, eXmY, bf16 or fp32");
    scale = parse_grid(options, "scale", scale_name);
    power_of_two = scale_name == "e8m0";
    instead_of_zero = power_of_two ? 0x1p-126F : 1;
    rule =
        given.pick<Rule>("rule", {"max", "ocp", "std"},
                         "The scale puts the maximum at the grid's top; in its top binade; or `deviations` at its top");
    const int scale_choice = given.pick<int>("scale_rounding", {"auto", "nearest", "up", "down"},
                                             "auto is down for ocp and std, up for max in e8m0, and otherwise nearest");
    const Rounding usual = rule != Rule::max ? Rounding::down : power_of_two ? Rounding::up : Rounding::nearest_even;
    scale_rounding = std::array{usual, Rounding::nearest_even, Rounding::up, Rounding::down}[scale_choice];
    const double deviations = given.get("deviations", 2.92247856, "For the rule std");
    centered = given.get("centered", true, "For the rule std: take the deviation around the block's mean");
    rounding = given.pick<Rounding>("rounding", {"nearest_even", "nearest_toward_zero", "nearest_away", "stochastic"},
                                    "Of the values");
    shrink = given.get("shrink", 1.F, "Multiplies the values before rounding, and divides the product");
    masked = given.pick<bool>("mask", {"none", "clip"}, "clip passes no gradient at or beyond the grid's top");
    rotation = Rotation(options, preset.get("hadamard_dim", 1));
    const bool two_levels = given.get("tensor_scale", false, "Put the blocks' scales under one fp32 scale");
    tensor_max = given.get("tensor_max", 0.F, "The largest block scale under it; 0 picks NVFP4's");
    auto headroom =
        given.get("scale_override", 0.F,
                  "For the rule max: multiplies the scale; 0 picks NVFP4's under a tensor scale, and otherwise 1");
    four_over_six =
        given.get("four_over_six", false, "Try a scale 1.5 times as large too, and keep the one that errs less");
    eden = given.get("eden", false, "MS-EDEN: correct each rotated group's scales, and round them at random");
    delayed = given.get("delayed_amax", false, "Take the tensor scale from this operand's previous call");

    const bool stochastic = rounding == Rounding::stochastic;
    given.demand(element.max < 0x1p100F, "element", "is a format for scales");
    given.demand(rule != Rule::ocp || power_of_two, "rule", "needs scale = \"e8m0\"");
    given.demand(deviations > 0 && (rule == Rule::deviation || deviations == 2.92247856), "deviations",
                 "must be positive, and needs rule = \"std\"");
    given.demand(centered || rule == Rule::deviation, "centered", "needs rule = \"std\"");
    given.demand(shrink > 0 && shrink <= 1, "shrink", "must be above 0 and at most 1");
    given.demand(shrink == 1 || (!four_over_six && !eden), "shrink", "cannot be combined with four_over_six or eden");
    given.demand(!two_levels || (rule == Rule::max && scale.max < 0x1p100F), "tensor_scale",
                 "needs rule = \"max\" and a scale format of limited range, such as e4m3");
    given.demand(tensor_max == 0 || (two_levels && tensor_max > 0 && tensor_max <= scale.max), "tensor_max",
                 "needs tensor_scale, and must lie within the scales' format");
    given.demand(headroom == 0 || (headroom > 0 && rule == Rule::max), "scale_override",
                 "must be positive, and needs rule = \"max\"");
    given.demand(!four_over_six || (rule == Rule::max && !stochastic && !eden), "four_over_six",
                 "is biased: it needs rule = \"max\", rounding to nearest and no eden");
    given.demand(!eden || (!stochastic && block_rows == 1 && block_columns > 0 && rotation.size % block_columns == 0),
                 "eden", "needs rounding to nearest, and a hadamard_dim that is made of whole blocks of one row");
    given.demand(!delayed || two_levels, "delayed_amax", "needs tensor_scale");

    // 17/16 covers the rounding of an E4M3 scale, so that stochastic rounding never clips.
    if (headroom == 0) headroom = !two_levels ? 1 : eden ? 0.93F * 17 / 16 : stochastic ? 17.F / 16 : 1;
    if (two_levels && tensor_max == 0)
        tensor_max = scale.max / 448 * (eden ? 255.99F : four_over_six ? 256 : block_rows != 1 ? 447.99F : 448);
    reach = rule == Rule::ocp ? floor_to_e8m0(element.max) : element.max / headroom;
    per_deviation = static_cast<float>(deviations) / element.max;
}

}  // namespace lathe::custom
