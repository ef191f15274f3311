// cuBLASLt's batches take neither a bias nor a scale for each expert. An activation between two layers of experts
// applies them as it reads, which spares a pass over the widest tensors of the model.
#pragma once

#include <lathe/groups.hpp>
#include <lathe/kernel/variants.hpp>

#include "epilogue_operands.hpp"

namespace lathe {

// The inputs of a variant that takes none of them, apart from the tiles.
template <DType... before>
using InWithoutEpilogue = In<before..., any_dtype, absent, absent, absent, absent, absent>;

// For a variant V of an op that has them from its operand `first` on.
template <class V, int first>
struct ExpertEpilogue {
    static constexpr bool possible = V::template form<typename V::Reads>(first + epilogue_bias) != absent;

    Array tiles;
    std::conditional_t<V::tuned, Fixed<if_present(f32)>, Array> bias;
    Array scales[4];
    bool applies;

    explicit ExpertEpilogue(const Call& call) : tiles(call.in(first)), bias{call.in(first + epilogue_bias)} {
        for (int i = 0; i < 4; ++i) scales[i] = call.in(first + x_scales + i);
        applies = bias || std::any_of(scales, scales + 4, [](const Array& scale) { return bool(scale); });
    }

    // What holds for all rows of a tile.
    struct OfTile {
        const ExpertEpilogue& whole;
        int group = 0, real_end = INT32_MAX;  // the rows from there on are padding
        float x_scale = 1, dy_scale = 1;

        LATHE_DEVICE bool applies() const { return possible && whole.applies; }
        // These two work in place, since GCC copies packs badly under AVX2.
        LATHE_DEVICE void read_bias(Pack<>& bias, int64_t column, int count) const {
            if (applies()) bias = whole.bias ? load(whole.bias, group * whole.bias.columns + column, count) : splat(0);
        }
        // Padding stays zero.
        LATHE_DEVICE void finish_x(Pack<>& raw, const Pack<>& bias, int64_t row) const {
            if (!applies()) return;
            LATHE_LANES
            for (int i = 0; i < lanes; ++i) raw[i] = row < real_end ? raw[i] * x_scale + bias[i] : 0;
        }
    };

    LATHE_DEVICE OfTile at(int64_t row) const {
        if (!tiles) return {*this};
        const auto index = static_cast<int>(row / group_tile);
        const GroupTile tile = tiles.as<GroupTile>()[index];
        OfTile found{*this, tile.group, index * group_tile + tile.rows};
        if (possible) {
            found.x_scale = group_scale(scales[0], index) * group_scale(scales[1], tile.group);
            found.dy_scale = group_scale(scales[2], index) * group_scale(scales[3], tile.group);
        }
        return found;
    }
};

}  // namespace lathe
