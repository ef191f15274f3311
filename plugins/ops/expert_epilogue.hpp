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

    using Bias = std::conditional_t<V::tuned, Fixed<if_present(f32)>, Array>;

    // One for each tile or expert, one for all, or none.
    struct Scales {
        const float* values;
        int step;

        explicit Scales(const Array& array)
            : values(array ? array.as<float>() : nullptr), step(array.size() > 1 ? 1 : 0) {}
        LATHE_DEVICE float of(int index) const { return values != nullptr ? values[index * step] : 1; }
    };

    Array tiles;
    Bias bias;
    Scales x_of_tile, x_of_expert, dy_of_tile, dy_of_expert;
    bool present;

    explicit ExpertEpilogue(const Call& call)
        : tiles(call.in(first)),
          bias{call.in(first + epilogue_bias)},
          x_of_tile(call.in(first + x_scales)),
          x_of_expert(call.in(first + x_scales + 1)),
          dy_of_tile(call.in(first + x_scales + 2)),
          dy_of_expert(call.in(first + x_scales + 3)),
          present(bias || x_of_tile.values || x_of_expert.values || dy_of_tile.values || dy_of_expert.values) {}

    // What holds for all rows of a tile. It copies what it needs: a reference would put the kernel's arguments on the
    // stack.
    struct OfTile {
        Bias bias;
        bool present;
        int group = 0, real_end = INT32_MAX;  // the rows from there on are padding
        float x_scale = 1, dy_scale = 1;

        LATHE_DEVICE bool applies() const { return possible && present; }
        // These two work in place, since GCC copies packs badly under AVX2.
        LATHE_DEVICE void read_bias(Pack<>& values, int64_t column, int count) const {
            if (applies()) values = bias ? load(bias, group * bias.columns + column, count) : splat(0);
        }
        // Padding stays zero.
        LATHE_DEVICE void finish_x(Pack<>& raw, const Pack<>& added, int64_t row) const {
            if (!applies()) return;
            LATHE_LANES
            for (int i = 0; i < lanes; ++i) raw[i] = row < real_end ? raw[i] * x_scale + added[i] : 0;
        }
    };

    LATHE_DEVICE OfTile at(int64_t row) const {
        OfTile found{bias, present};
        if (!tiles) return found;
        const auto index = static_cast<int>(row / group_tile);
        const GroupTile tile = tiles.as<GroupTile>()[index];
        found.group = tile.group;
        found.real_end = index * group_tile + tile.rows;
        if (possible) {
            found.x_scale = x_of_tile.of(index) * x_of_expert.of(tile.group);
            found.dy_scale = dy_of_tile.of(index) * dy_of_expert.of(tile.group);
        }
        return found;
    }
};

}  // namespace lathe
