// One update at a time.
#pragma once

#include <future>

#include "train/limits.hpp"
#include "train/reducer.hpp"

namespace lathe::host {

// What ranks must decide alike. Each field is summed over them, along with the step's totals.
struct Ballot {
    float stop = 0;
    float save = 0;
    float whole_seconds = 0, part_second = 0;
    float next_weight = 0;                  // of the samples of the update after this one
    float token_pages = 0, token_rest = 0;  // a count in two parts, each of which fp32 sums exactly
};

class Trainer {
public:
    explicit Trainer(Session& session);

    void initialise();
    // Starts the schedule and the loss scale. Call it once `progress` is what the run starts from.
    void start(double warmup_scale = 1);
    const Limit& limit() const { return limit_; }
    std::string reached_limit() const {
        return host::reached_limit(session_.experiment, session_.data.length(), progress);
    }
    // The samples of the next update, over all ranks.
    int64_t next_batch() const {
        return session_.experiment.train.batch_after(progress.micro_batches, progress.seconds);
    }

    // Accumulates the next batch's gradients over all ranks. This is the update's one wait for the device.
    void backward();
    // Applies them, unless they are not finite or a spike. Returns the step's metrics.
    Record update();
    Record step();
    // What the latest `backward` has differentiated: the loss with its added terms.
    double objective() const;
    // What the accumulated gradients hold as a factor.
    double loss_scale() const { return session_.experiment.loss_scaler ? progress.loss_scale.value : 1; }

    // From now on every launch is waited for and timed.
    void profile_into(Profile& profile) { profile_ = &profile; }
    // Why the latest update was skipped.
    const std::string& skip_cause() const { return skip_cause_; }

    // With several ranks: asked late in each step, and the sum of all ranks' answers.
    std::function<Ballot()> vote = [] { return Ballot(); };
    const Ballot& votes() const { return *ballot_; }

    Progress progress;

private:
    // A buffer, and where the host finds it after the wait.
    struct Reading {
        std::string name;
        Type type;
        const std::byte* source;
        std::span<float> values;
    };

    template <class T>
    T* stage(size_t count);
    std::vector<Reading> readings_of(const std::string& prefix);
    void run(Phase phase, const Program::Interlude& interlude = {});
    Batch& take_batch();
    void pool_step();
    double gradient_norm() const;
    std::string non_finite_total() const;
    std::string non_finite_gradient() const;
    void apply(double factor, double norm);
    void add_readings(Record& metrics) const;

    Session& session_;
    Reducer reducer_;
    std::vector<Memory> memory_;
    std::vector<Variable> parameters_;
    std::vector<Reading> totals_, means_, metrics_, squared_norms_;
    float* scalars_;
    Ballot* ballot_;
    Memory ballot_box_;  // on the device
    Limit limit_;
    std::array<Batch, 2> batches_;
    size_t current_ = 0;
    double weight_ = 0;
    int64_t refreshed_at_ = -1;  // the engine's count of parameter writes
    Profile* profile_ = nullptr;
    std::string skip_cause_;
    std::pair<int64_t, int64_t> prefetched_;  // its first sample and its count
    std::future<void> prefetch_;              // last, so that it ends before the batches go
};

}  // namespace lathe::host
