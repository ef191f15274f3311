// The tables that the host reads itself.
#pragma once

#include <lathe/selector.hpp>

#include "config/section.hpp"

namespace lathe::host {

// A period of 0 has no multiples.
inline bool is_multiple(int64_t step, int64_t period) { return period > 0 && step % period == 0; }

struct TrainSettings {
    int64_t tokens, steps, micro_batches;
    double hours;
    int64_t batch, micro_batch;
    double batch_ramp;
    int64_t ranks, expert_ranks;
    bool shard_optimizer;
    double bucket_mib, timeout;
    std::string precision, carrier, device;
    double clip, skip_spikes;
    bool deterministic, graphs, autotune, fuse, self_test;
    int64_t log_every, max_skips;
    std::string init_from, from;
    Strings allow_changes;

    explicit TrainSettings(Options options);
    // Micro-batches of one update, on all ranks and on each.
    int64_t passes() const { return batch / micro_batch; }
    int64_t accumulation() const { return passes() / ranks; }

    bool ramps_by_clock() const { return batch_ramp > 0 && batch_ramp < 1; }
    // The samples of the update that starts after so many micro-batches and seconds.
    int64_t batch_after(int64_t micro_batches_done, double seconds) const;
};

struct EvalSettings {
    static constexpr int64_t all = -1;
    int64_t every, batches, batch, final_batches;

    EvalSettings(Section& section, const TrainSettings& train);
    // Of so many batches, where the split has enough.
    int64_t samples(int64_t count) const {
        return count == all || count > INT64_MAX / batch ? INT64_MAX : count * batch;
    }
};

struct CheckpointSettings {
    int64_t every;
    double minutes;
    int64_t keep, keep_every;
    Ints keep_at;
    bool background;
    double takeover_seconds;

    explicit CheckpointSettings(Options options);
    bool is_milestone(int64_t step) const;
    // Only a later step shows that the newest checkpoint's weights give finite values, so the one before it stays.
    int64_t kept_while_training() const { return std::max<int64_t>(keep, 2); }
};

}  // namespace lathe::host
