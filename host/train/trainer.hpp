// One update at a time.
#pragma once

#include <future>

#include "train/limits.hpp"
#include "train/session.hpp"

namespace lathe::host {

class Trainer {
public:
    explicit Trainer(Session& session);

    // Gives every parameter and state its first value.
    void initialise();
    // Starts the schedule. Call it once `progress` is what the run starts from.
    void start();
    const Limit& limit() const { return limit_; }

    // Accumulates the next batch's gradients. This is the update's one wait for the device.
    void backward();
    // Applies them, unless they are not finite. Returns the step's metrics.
    Record update();
    Record step();

    // From now on every launch is waited for and timed.
    void profile_into(Profile& profile) { profile_ = &profile; }
    // Why the latest update was skipped.
    const std::string& skip_cause() const { return skip_cause_; }

    Progress progress;

private:
    void run(Phase phase);
    Batch& take_batch();
    std::string find_non_finite() const;

    Session& session_;
    Strings terms_, parameters_;
    Limit limit_;
    std::array<Batch, 2> batches_;
    size_t current_ = 0;
    Memory staging_;
    std::span<float> sums_, squared_norms_, scalars_;
    double weight_ = 0;
    Profile* profile_ = nullptr;
    std::string skip_cause_;
    int64_t prefetched_first_ = -1;
    std::future<void> prefetch_;  // last, so that it ends before the batches go
};

}  // namespace lathe::host
