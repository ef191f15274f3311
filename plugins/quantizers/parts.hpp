// The parts that quantizers are composed of: a scale rule, a rounding and a gradient mask, after a rotation.
#pragma once

#include <lathe/quantizer.hpp>

namespace lathe::parts {

// Scale rules. `headroom` shrinks the values before rounding, and is made up for after the product.

// QuEST: 6 scales span 2.92 deviations, before the exponent is rounded.
struct MxStd {
    static constexpr double headroom = 1;
    static constexpr bool clips = true;
    float nudge;
    bool centered;

    explicit MxStd(Options& options)
        : nudge(options.choice("exponent", {"floor", "nearest"}, "How the scale's exponent is rounded") == "floor"
                    ? 1.F
                    : 1.41421356F),
          centered(options.get("centered", true, "Take the deviation around the block's mean, not around zero")) {}

    // Two passes, since mean z² - (mean z)² can come out negative.
    LATHE_HOST_DEVICE float operator()(Span<const float> z) const {
        const float share = 1.F / static_cast<float>(z.size);
        const float mean = centered ? sum_of(z, [](float v) { return v; }) * share : 0;
        const float deviation = sqrtf(sum_of(z, [mean](float v) { return (v - mean) * (v - mean); }) * share);
        return floor_to_e8m0((deviation * (2.92247856F / 6) + 1e-8F) * nudge);
    }
};

// The maximum lands in [4, 8), which the headroom brings below 6, so nothing clips.
struct MxMax {
    static constexpr double headroom = 0.75;
    static constexpr bool clips = false;

    LATHE_HOST_DEVICE float operator()(Span<const float> z) const { return floor_to_e8m0(absmax(z) / 4); }
};

// Roundings.

struct Nearest {
    static constexpr bool stochastic = false;
};

struct StochasticOrNearest {
    bool stochastic;

    explicit StochasticOrNearest(Options& options)
        : stochastic(options.get("stochastic", true, "Round at random, without bias, instead of to nearest")) {}
};

// Gradient masks.

struct StraightThrough {};

struct MxClip {
    LATHE_HOST_DEVICE bool passes(float z, float /*y*/, float scale) const { return fabsf(z) < E2M1::max * scale; }
};

template <class Scale, class Rounding, class Mask>
struct Mxfp4 : Mask {
    static constexpr BlockFormat format{.element = e2m1, .scale = e8m0, .block = 32};
    Rotation rotation;
    Scale scale_of;
    bool stochastic;
    double factor = 1 / Scale::headroom;

    explicit Mxfp4(Options& options)
        : rotation(options, 32),
          scale_of(construct<Scale>(options)),
          stochastic(construct<Rounding>(options).stochastic) {}

    LATHE_HOST_DEVICE float quantize(Span<const float> z, Span<E2M1> q, Rng rng) const {
        const float scale = scale_of(z);
        const float to_grid = static_cast<float>(Scale::headroom) / scale;
        if (stochastic) {  // NOLINT(bugprone-branch-clone): it does not look into OpenMP loops
            LATHE_LANES
            for (int i = 0; i < format.block; ++i) {
                const float v = z[i] * to_grid, uniform = rng.uniform(i);
                q[i].value =
                    Scale::clips ? E2M1::stochastic(v, uniform).value : E2M1::stochastic_in_range(v, uniform).value;
            }
        } else {
            LATHE_LANES
            for (int i = 0; i < format.block; ++i) q[i].value = E2M1::nearest_ties_to_zero(z[i] * to_grid).value;
        }
        return scale;
    }
};

}  // namespace lathe::parts
