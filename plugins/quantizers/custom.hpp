// A block quantizer whose parts are chosen at run time.
#pragma once

#include <lathe/quantizer/block.hpp>

namespace lathe::custom {

enum class Rounding { nearest_even, nearest_toward_zero, nearest_away, stochastic, up, down };

// The values of a float format, or of a symmetric integer one, which is a float format with a single binade.
struct Grid {
    uint32_t least_binade;  // as the bits of a float
    uint32_t mantissa_bits;
    float max;

    LATHE_HOST_DEVICE float round(float v, Rounding how, float uniform = 0) const {
        const float magnitude = smaller(max, fabsf(v));
        const uint32_t step = larger(to_bits(magnitude) & 0x7F800000U, least_binade) - (mantissa_bits << 23U);
        const float steps = magnitude * from_bits(0x7F000000U - step), below = floorf(steps);
        const float border = how == Rounding::stochastic ? uniform
                             : how == Rounding::up       ? 0.F
                             : how == Rounding::down     ? 1.F
                                                         : 0.5F;
        const float odd = below - 2 * floorf(below / 2);
        const float at_tie = how == Rounding::nearest_away ? 1.F : how == Rounding::nearest_even ? odd : 0.F;
        const float raised = steps - below > border ? 1.F : steps - below == border ? at_tie : 0.F;
        return copysignf((below + raised) * from_bits(step), v);
    }
};

enum class Rule { max, ocp, deviation };

struct Recipe {
    Grid element, scale;
    Rounding rounding, scale_rounding;
    Rule rule;
    int64_t block_rows, block_columns;  // 0 for the whole axis
    float reach;                        // what the block's statistic is scaled to, on the elements' grid
    float per_deviation;                // the scale for a deviation of 1
    float tensor_max;                   // the largest block scale under the tensor's scale; 0 without one
    float shrink;
    float instead_of_zero;  // the scale of a block whose own rounds to 0
    bool centered, four_over_six, eden, delayed, masked, power_of_two;
    Rotation rotation;

    // `preset` holds other defaults.
    Recipe(Options& options, const Record& preset = {});

    // Whether the scales are found by a pass of their own, since they need more than one span.
    LATHE_HOST_DEVICE bool tabled() const {
        return block_rows != 1 || (block_columns != 16 && block_columns != span) || eden || delayed;
    }

    LATHE_HOST_DEVICE float tensor_scale(float peak) const {
        return tensor_max == 0 || peak == 0 ? 1 : peak / (tensor_max * reach);
    }

    // From a block's maximum or deviation.
    LATHE_HOST_DEVICE float block_scale(float statistic, float tensor) const {
        const float wanted =
            rule == Rule::deviation ? statistic * per_deviation / tensor + 1e-8F : statistic / (reach * tensor);
        const float rounded = scale.round(wanted, scale_rounding);
        return rounded == 0 ? instead_of_zero : rounded;
    }

    // `block` has sum(term) and max(term) over its values.
    template <class Block>
    LATHE_DEVICE float choose_scale(const Block& block, float tensor) const {
        if (rule == Rule::deviation) {
            const float mean = centered ? block.sum([](float v) { return v; }) * block.share() : 0;
            return block_scale(sqrtf(block.sum([mean](float v) { return (v - mean) * (v - mean); }) * block.share()),
                               tensor);
        }
        const float peak = block.max(), to_six = block_scale(peak, tensor);
        if (!four_over_six) return to_six;
        const float to_four = block_scale(1.5F * peak, tensor);
        const auto error = [&](float unit) {
            return block.sum([&](float v) {
                const float miss = element.round(v / unit, rounding) * unit - v;
                return miss * miss;
            });
        };
        return error(to_four * tensor) < error(to_six * tensor) ? to_four : to_six;
    }
};

// A table holds two numbers for each block: what its values are divided by, and what its codes are multiplied by.
inline constexpr int table_columns = 2;

}  // namespace lathe::custom
