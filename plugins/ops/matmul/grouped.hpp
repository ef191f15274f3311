// The sizes of the experts' products, as their rules and kernels read them.
#pragma once

#include <lathe/groups.hpp>
#include <lathe/kernel/call.hpp>

#include "../epilogue_operands.hpp"
#include "shape.hpp"

namespace lathe {

// The other operands of grouped_matmul are those of matmul.
enum GroupedInput { tiles_input = 4, spans_input = 6 };
enum OuterInput { outer_spans_input = 2, outer_addend_input };

struct GroupedShape {
    bool transpose_b;
    int64_t groups, tiles, n, k;
    int64_t b_columns;  // as stored
    int64_t b_stride;   // elements from one group's matrix to the next
    float alpha;

    explicit GroupedShape(const Signature& call)
        : transpose_b(call.get<bool>("transpose_b")),
          groups(call.input(spans_input).dim(0)),
          tiles(call.input(a_input).rows() / group_tile),
          n(call.input(b_input).size() / groups / call.input(a_input).columns()),
          k(call.input(a_input).columns()),
          b_columns(call.input(b_input).columns()),
          alpha(static_cast<float>(call.get<double>("a_factor") * call.get<double>("b_factor"))) {
        const int64_t width = transpose_b ? k : n;
        b_stride = b_columns == width ? n * k : width;
        require(call.input(b_input).size() == groups * n * k && (b_columns == width || b_columns == groups * width),
                "cannot multiply ", call.input(a_input), " by ", groups, " matrices in ", call.input(b_input));
    }
};

// Whether each tile of a, and each matrix of b, has at most one scale.
inline bool has_group_scales(const Signature& call) {
    const Ints of_a = block_of(call.attributes, a_input), of_b = block_of(call.attributes, b_input);
    return (of_a.empty() || of_a == Ints{group_tile, 0}) && (of_b.empty() || of_b == Ints{0, 0});
}

}  // namespace lathe
