// The op "moments": for x, its largest magnitude and optionally its quantized form y, these sums for each chunk.
#pragma once

#include <cstdint>

namespace lathe::moments {

inline constexpr int64_t chunk = 65536;

// Of u = x / its largest magnitude, so that no power overflows or vanishes.
enum Sum { first, second, third, fourth, nonzero, squared_error, flushed, elements, sums };

}  // namespace lathe::moments
