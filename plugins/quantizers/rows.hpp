// The op "quantize_rows": a scale for each row, a grid, sparsity and a gradient mask. Its attributes are these choices.
#pragma once

namespace lathe::rows {

// The spread σ and the clip bound κ, for a bound α in deviations.
enum class Scale {
    none,
    max,        // κ = max|z| + ε
    rms,        // κ = α rms + ε
    deviation,  // the same, around the row's mean
    rms_prime,  // σ = rms + ε, κ = α σ
};

enum class Grid {
    identity,
    integer,    // n levels from -κ to κ, without zero
    with_zero,  // steps of "step" x κ, from "lowest" x κ up to κ
    lloyd,      // "levels" x σ
    fp4,        // the same
};

enum class Sparsity { none, four_of_eight, two_of_four };

enum class Mask { none, clip, trust, kept };

enum Output { values_output, mask_output, clipped_output };

}  // namespace lathe::rows
