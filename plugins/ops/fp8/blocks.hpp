// A tensor as a stack of matrices that are cut into blocks, as the FP8 ops' rules and kernels read it.
#pragma once

#include <lathe/groups.hpp>
#include <lathe/signature.hpp>

namespace lathe {

// With the attribute "swiglu", `rescale` casts that function of its input, or with dy the function's gradient, after
// rounding it to the dtype that the attribute names. It may then also take an EpilogueInput, and give SwiGLU's sums.
enum RescaleInput { values_input, scales_input, dy_input, first_epilogue_input };
enum RescaleOutput { rows_output, columns_output, peaks_output, sums_output };
inline constexpr int summed_rows = 32;

// `rescale` finds a peak for each square of this side.
inline constexpr int peak_side = group_tile;

inline Type rescaled_type(const Signature& call) {
    const Type x = call.input(values_input);
    return call.attributes.has("swiglu") && !call.input(dy_input) ? x.with_columns(x.columns() / 2) : x;
}

struct Blocks {
    int64_t matrices, rows, columns;  // the last two of each matrix
    int64_t block_rows, block_columns;
    int64_t down, across;  // the blocks of each matrix

    explicit Blocks(const Signature& call) {
        const Type x = rescaled_type(call);
        const Ints block = call.attributes.get("block", Ints());
        matrices = call.input(1) && !block.empty() ? call.input(1).dim(0) : call.attributes.get<int64_t>("matrices", 1);
        rows = x.rows() / matrices;
        columns = x.columns();
        block_rows = block.empty() || block[0] == 0 ? rows : block[0];
        block_columns = block.empty() || block[1] == 0 ? columns : block[1];
        require(block_columns == 1 || block_columns == columns || block_columns % 32 == 0, "a block cannot be ",
                block_columns, " wide");
        down = ceil_div(rows, block_rows);
        across = ceil_div(columns, block_columns);
    }
};

}  // namespace lathe
