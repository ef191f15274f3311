// The operands with which an op finishes the experts' matmuls for itself. expert_epilogue.hpp says why.
#pragma once

#include <lathe/kernel/call.hpp>

namespace lathe {

// These operands follow each other. x and dy each have the scales of their matmul's two factors, and x has a bias.
enum EpilogueInput {
    epilogue_tiles,
    epilogue_bias,
    x_scales,
    dy_scales = x_scales + 2,
    epilogue_inputs = dy_scales + 2
};

LATHE_HOST_DEVICE inline float group_scale(const Array& scales, int64_t index) {
    return scales ? scales.as<float>()[scales.size() > 1 ? index : 0] : 1;
}

}  // namespace lathe
