// Where a run ends, and whether it fits its device.
#pragma once

#include "store/checkpoint.hpp"
#include "train/experiment.hpp"

namespace lathe::host {

// The step at which the first of the counted limits is reached, and its key. Zero where there is none.
struct Limit {
    int64_t steps = 0;
    std::string key;
};

Limit step_limit(const Experiment& experiment, int64_t length, const Progress& from = {});
void require_limit(const Experiment& experiment, int64_t length);

// Refuses a run of `bytes` that the device has no room for, and names a micro-batch that fits.
void require_fit(const Experiment& experiment, const Record& device, int64_t bytes,
                 const std::function<int64_t(int64_t micro_batch)>& bytes_at);

std::string in_binary_units(int64_t bytes);

}  // namespace lathe::host
