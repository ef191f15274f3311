// What a run will take, from its real plans. No weights are made and no device is opened.
#pragma once

#include "train/trace.hpp"

namespace lathe::host {

struct Estimate {
    ParameterCounts parameters;
    Footprint memory;   // of the first rank
    int64_t steps = 0;  // 0 where only the clock limits the run
    int64_t tokens = 0;
    bool at_most = false;  // of tokens and FLOPs, where sizes vary or the clock sets the batch
    std::optional<double> epochs;
    double pass_flops = 0, update_flops = 0;
    int64_t passes = 0;     // of the whole run, over all ranks
    double step_flops = 0;  // at the full batch
    int64_t checkpoint_bytes = 0;
    int64_t saving_bytes = 0;  // of host memory
    int64_t checkpoints_kept = 0;
    int64_t checkpoints_written = 0;
    std::optional<double> evaluation_share;  // of all FLOPs
    std::set<std::string> paths;
    std::set<const Plugin*> used;
};

Estimate estimate(const Experiment& experiment, const Data& data, const Record& device);
Footprint memory_at(const Experiment& experiment, const Data& data, const Record& device, int64_t micro_batch);

// The facts of the experiment's device, which is not occupied.
Record survey_device(const Experiment& experiment);
// The same, but a device that is named may be absent. It is then taken to be of `architecture`, or of its own default.
Record assume_device(const Experiment& experiment, std::optional<int64_t> architecture = {});

}  // namespace lathe::host
