#include <cmath>
#include <lathe/hook.hpp>
#include <numbers>
#include <optional>

#include "length.hpp"

namespace lathe {
namespace {

// From `from` at progress 0 to `to` at 1.
double half_cosine(double from, double to, double progress) {
    return to + (from - to) * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

// The last step of the warm-up runs at the full rate.
class WarmUp {
public:
    explicit WarmUp(Options& options)
        : length_(read_length(options, "warmup", 0)),
          cosine_(options.choice("warmup_shape", {"cosine", "linear"}, "How the rate rises") == "cosine"),
          from_(options.amount("warmup_from", 0.01, "The first step's share of the peak rate", 1)),
          options_(options) {}

    void start(const Record& run) {
        const auto total = static_cast<double>(run.get<int64_t>("steps"));
        if (total == 0 && length_ > 0 && length_ < 1)
            options_.reject("warmup", "a share needs a limit in steps, tokens or micro-batches");
        steps_ = in_steps(warm_up_for(run, length_), total);
        if (total > 0 && steps_ > total && !std::exchange(warned_, true))
            warn(text("schedule.warmup is ", steps_, " steps, so a run of ", total, " never reaches its peak rate"));
    }

    double steps() const { return steps_; }

    double factor(double done) const {
        if (done >= steps_ - 1) return 1;
        const double progress = done / (steps_ - 1);
        return cosine_ ? half_cosine(from_, 1, progress) : from_ + (1 - from_) * progress;
    }

private:
    double length_;
    bool cosine_;
    double from_;
    Options options_;
    double steps_ = 0;
    bool warned_ = false;
};

double steps_done(const Record& clocks) { return static_cast<double>(clocks.get<int64_t>("step")); }

class Constant {
public:
    explicit Constant(Options& options) : warm_up_(options) {}
    void start(const Record& run) { warm_up_.start(run); }
    double factor(const Record& clocks) const { return warm_up_.factor(steps_done(clocks)); }

private:
    WarmUp warm_up_;
};

enum class Fall { linear, cosine, square_root };

// A warm-up, the peak rate for as long as the decay leaves, and then the decay, whose last step runs at the floor.
// A floor of 0 is reached one step later, so that the last step still changes the weights.
class Decaying {
public:
    Decaying(Options& options, Fall fall, double floor)
        : warm_up_(options),
          fall_(fall),
          floor_(options.amount("floor", floor, "The share of the peak rate at which the decay ends", 1)),
          idle_last_step_(options.get("idle_last_step", false,
                                      "With a floor of 0, run the last step at that rate, and not just above it")),
          options_(options) {
        if (idle_last_step_ && floor_ > 0) options.reject("idle_last_step", "needs floor = 0");
    }

    Record facts() const { return {{"earlier.idle_last_step", floor_ == 0}}; }

    void start(const Record& run) {
        total_ = static_cast<double>(run.get<int64_t>("steps"));
        if (total_ == 0) options_.reject("type", "needs a limit in steps, tokens or micro-batches");
        warm_up_.start(run);
        decay_start_ = length_ ? total_ - in_steps(*length_, total_) : warm_up_.steps();
        if (decay_start_ < warm_up_.steps())
            options_.reject("decay", text("overlaps the warm-up in a run of ", total_, " steps"));
    }

    double factor(const Record& clocks) const {
        const double done = steps_done(clocks);
        if (done < decay_start_) return warm_up_.factor(done);
        const double end = floor_ > 0 || idle_last_step_ ? total_ : total_ + 1;
        const double progress = std::min(1.0, (done - decay_start_ + 1) / (end - decay_start_));
        if (fall_ == Fall::cosine) return half_cosine(1, floor_, progress);
        return floor_ + (1 - floor_) * (1 - (fall_ == Fall::linear ? progress : std::sqrt(progress)));
    }

protected:
    std::optional<double> length_;  // by default all that follows the warm-up

private:
    WarmUp warm_up_;
    Fall fall_;
    double floor_;
    bool idle_last_step_;
    Options options_;
    double total_ = 0;
    double decay_start_ = 0;
};

struct Cosine : Decaying {
    explicit Cosine(Options& options) : Decaying(options, Fall::cosine, 0.1) {}
};

struct Linear : Decaying {
    explicit Linear(Options& options) : Decaying(options, Fall::linear, 0) {}
};

struct WarmUpStableDecay : Decaying {
    explicit WarmUpStableDecay(Options& options) : Decaying(options, read_fall(options), 0) {
        length_ = read_length(options, "decay", 0.2);
    }

    static Fall read_fall(Options& options) {
        const std::string shape = options.choice("decay_shape", {"linear", "cosine", "sqrt"}, "How the rate falls");
        return shape == "linear" ? Fall::linear : shape == "cosine" ? Fall::cosine : Fall::square_root;
    }
};

// Megatron-LM's decay. It counts applied updates, so a skipped step repeats its rate, and the first one has rate 0.
class Megatron {
public:
    explicit Megatron(Options& options)
        : warm_up_(read_length(options, "warmup", 0, "Below 1, an unrounded share of decay_steps; otherwise updates")),
          floor_(options.amount("floor", 0, "The share of the peak rate from decay_steps on", 1)),
          decay_steps_(
              options.count("decay_steps", 0, "Updates until the floor, warm-up included; 0 for the run's steps", 0)),
          linear_(options.choice("decay_shape", {"cosine", "linear"}, "How the rate falls") == "linear"),
          options_(options) {}

    void start(const Record& run) {
        end_ = static_cast<double>(decay_steps_ > 0 ? decay_steps_ : run.get<int64_t>("steps"));
        if (end_ == 0)
            options_.reject("decay_steps",
                            "must be given where the run has no limit in steps, tokens or micro-batches");
        peak_ = warm_up_ < 1 ? (decay_steps_ > 0 ? warm_up_ : warm_up_for(run, warm_up_)) * end_ : warm_up_;
        if (peak_ >= end_)
            options_.reject("warmup", text("must end before the decay does, at update ", static_cast<int64_t>(end_)));
    }

    double factor(const Record& clocks) const {
        const auto done = static_cast<double>(clocks.get<int64_t>("updates"));
        if (done < peak_) return done / peak_;
        const double progress = std::min(1.0, (done - peak_) / (end_ - peak_));
        return linear_ ? 1 - (1 - floor_) * progress : half_cosine(1, floor_, progress);
    }

private:
    double warm_up_;
    double floor_;
    int64_t decay_steps_;
    bool linear_;
    Options options_;
    double peak_ = 0;
    double end_ = 0;
};

LATHE_PLUGIN(schedule<Constant>({"constant", "The peak rate, after a warm-up"}),
             schedule<Cosine>({"cosine", "A warm-up, then half a cosine down to the floor"}),
             schedule<Linear>({"linear", "A warm-up, then a straight line down to the floor"}),
             schedule<Megatron>({"megatron", "Megatron-LM's linear warm-up from 0 and decay, over applied updates"}),
             schedule<WarmUpStableDecay>({"wsd", "A warm-up, the peak rate, and a decay over the last steps"}));

}  // namespace
}  // namespace lathe
