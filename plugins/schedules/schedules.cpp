#include <cmath>
#include <lathe/hook.hpp>
#include <numbers>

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
        : length_(options.amount("warmup", 0, "Below 1, a share of the run; otherwise a count of steps")),
          cosine_(options.choice("warmup_shape", {"cosine", "linear"}, "How the rate rises") == "cosine"),
          from_(options.amount("warmup_from", 0.01, "The first step's share of the peak rate", 1)),
          options_(options) {
        if (length_ >= 1 && length_ != std::floor(length_))
            options.reject("warmup", "must be a share below 1 or a whole count of steps");
    }

    void start(const Record& run) {
        const auto total = static_cast<double>(run.get<int64_t>("steps"));
        if (total == 0 && length_ > 0 && length_ < 1)
            options_.reject("warmup", "a share needs a limit in steps, tokens or micro-batches");
        // 0.29 x 100 falls just short of 29.
        steps_ = length_ < 1 ? std::floor(length_ * total + 1e-9) : length_;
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

class Cosine {
public:
    explicit Cosine(Options& options)
        : warm_up_(options),
          floor_(options.amount("floor", 0.1, "The last step's share of the peak rate", 1)),
          options_(options) {}

    void start(const Record& run) {
        total_ = static_cast<double>(run.get<int64_t>("steps"));
        if (total_ == 0) options_.reject("type", "needs a limit in steps, tokens or micro-batches");
        warm_up_.start(run);
    }

    double factor(const Record& clocks) const {
        const double done = steps_done(clocks);
        if (done < warm_up_.steps()) return warm_up_.factor(done);
        return half_cosine(1, floor_, std::min(1.0, (done - warm_up_.steps() + 1) / (total_ - warm_up_.steps())));
    }

private:
    WarmUp warm_up_;
    double floor_;
    Options options_;
    double total_ = 0;
};

LATHE_PLUGIN(schedule<Constant>({"constant", "The peak rate, after a warm-up"}),
             schedule<Cosine>({"cosine", "A warm-up, then half a cosine down to the floor"}));

}  // namespace
}  // namespace lathe
