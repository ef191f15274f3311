// Stretches of a run, such as a warm-up, given as a share or as a count.
#pragma once

#include <cmath>
#include <lathe/options.hpp>

namespace lathe {

inline double read_length(Options& options, const char* key, double fallback,
                          const char* help = "Below 1, a share of the run; otherwise a count of steps") {
    const double length = options.amount(key, fallback, help);
    if (length >= 1 && length != std::floor(length))
        options.reject(key, "must be a share below 1 or a whole count of steps");
    return length;
}

// A fork that extends a run keeps the parent's warm-up, of which the new, longer run has a smaller fraction.
inline double warm_up_for(const Record& run, double length) {
    return length < 1 ? length * run.get("warmup_scale", 1.0) : length;
}

// 0.29 x 100 falls just short of 29.
inline double in_steps(double length, double total) { return length < 1 ? std::floor(length * total + 1e-9) : length; }

}  // namespace lathe
