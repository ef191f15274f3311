// The training loop.
#include "run.hpp"

#include "store/json.hpp"

namespace lathe::host {
namespace {

double seconds_since(std::chrono::steady_clock::time_point then) {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - then).count();
}

bool is_multiple(int64_t step, int64_t period) { return period > 0 && step % period == 0; }

}  // namespace

std::string TrainingRun::reached_limit() const {
    const Progress& progress = trainer_.progress;
    if (trainer_.limit().steps > 0 && progress.step >= trainer_.limit().steps) return trainer_.limit().key;
    return experiment_.train.hours > 0 && progress.seconds >= 3600 * experiment_.train.hours ? "hours" : "";
}

bool TrainingRun::save_is_due() const {
    const CheckpointSettings& settings = experiment_.checkpoint;
    const int64_t step = trainer_.progress.step;
    return is_multiple(step, settings.every) || settings.is_milestone(step) ||
           (settings.minutes > 0 && seconds_since(saved_at_) >= 60 * settings.minutes);
}

void TrainingRun::loop() {
    Progress& progress = trainer_.progress;
    const double earlier = progress.seconds;
    const Time::time_point started = saved_at_ = logged_at_ = Time::now();
    logged_tokens_ = progress.tokens;
    std::string limit = reached_limit();
    if (!progress.unreported.empty()) report(record_from(Json::parse(std::exchange(progress.unreported, {}))), true);
    while (limit.empty() && stop_signal() == nullptr) {
        const Record metrics = trainer_.step();
        progress.seconds = earlier + seconds_since(started);
        limit = reached_limit();
        if (metrics.has("skipped")) warn(text("step ", progress.step, " was skipped: ", trainer_.skip_cause()));
        // A run that ends in skips has no steps left in which to reach max_skips.
        const bool diverged = progress.skips >= experiment_.train.max_skips || (!limit.empty() && progress.skips > 1);
        limit.empty() || diverged ? report(metrics, false) : save_then_report(metrics);
        if (diverged) {
            record_.diverged = true;
            throw Error(text(progress.skips, " updates in a row were skipped; at step ", progress.step, ", ",
                             trainer_.skip_cause()));
        }
        // Weights that give non-finite values must not push out the last good checkpoint.
        if (progress.skips == 0 && save_is_due()) save();
    }
    if (progress.step > 0) save();
    record_state(limit.empty() ? "stopped" : "finished", limit.empty() ? stop_signal() : "train." + limit);
    print(limit.empty() ? text("stopped by ", stop_signal(), " at step ", progress.step, "; the same command resumes")
                        : text("finished at step ", progress.step, ": ", directory_.string()));
}

// The final evaluation can be long, and must not take the training with it if it fails or is killed.
void TrainingRun::save_then_report(const Record& metrics) {
    trainer_.progress.unreported = to_json(metrics).dump();
    save();
    trainer_.progress.unreported.clear();
    report(metrics, true);
    loggers_->send("flush", {});
}

void TrainingRun::report(Record metrics, bool last) {
    const Progress& progress = trainer_.progress;
    const int64_t batches = last ? experiment_.eval.final_batches : experiment_.eval.batches;
    const bool evaluating = last || is_multiple(progress.step, experiment_.eval.every);
    // One with a period of its own also looks at the first update of a divergence.
    std::vector<const Instance*> due;
    for (const Instance& evaluator : experiment_.evaluators) {
        const auto every = evaluator.facts().get<int64_t>("every", 0);
        if (every > 0 ? last || is_multiple(progress.step, every) || progress.skips == 1 : evaluating)
            due.push_back(&evaluator);
    }
    if (!evaluating && due.empty() && !metrics.has("skipped") &&
        !is_multiple(progress.step, experiment_.train.log_every))
        return;

    if (progress.tokens > logged_tokens_)
        metrics.set("tokens_per_s", static_cast<double>(progress.tokens - logged_tokens_) / seconds_since(logged_at_));
    metrics.set("seconds", progress.seconds);
    if (evaluating && session_.can_evaluate() && batches != 0) metrics.merge(session_.evaluate(batches));
    for (const Instance* evaluator : due) metrics.merge(evaluator->on("evaluate", progress.clocks(), &probe_));
    logged_at_ = Time::now();
    logged_tokens_ = progress.tokens;
    owner_->confirm();
    loggers_->send("log", metrics);
}

void TrainingRun::save() {
    if (saved_step_ == trainer_.progress.step) return;
    const Time::time_point started = Time::now();
    owner_->confirm();
    loggers_->send("flush", {});
    checkpoints_.save(session_.engine, trainer_.progress, [this] { owner_->confirm(); });
    checkpoints_.prune(experiment_.checkpoint);
    record_state("running", "");
    saved_step_ = trainer_.progress.step;
    saved_at_ = Time::now();
    logged_at_ += saved_at_ - started;
}

void TrainingRun::record_state(const std::string& state, const std::string& reason) {
    owner_->confirm();
    record_.state = state;
    record_.reason = reason;
    record_.step = trainer_.progress.step;
    record_.write(directory_);
}

}  // namespace lathe::host
