// The thin interface to CUB's radix sort.
#pragma once

#include <cstdint>

namespace lathe {

// A stable sort of `count` keys below 2^bits, each with a value. All lie on the device.
struct SortedPairs {
    const int32_t *keys, *values;
    int32_t *sorted_keys, *sorted_values;
    int count, bits;
};

// CUB says what it needs only where there is a GPU. This holds its copies of both lists, and its counters.
constexpr int64_t sort_workspace(int64_t count) { return 12 * count + (int64_t{1} << 18U); }

void sort_pairs(const SortedPairs& pairs, void* workspace, void* stream);

}  // namespace lathe
