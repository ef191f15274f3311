#include "trainer.hpp"

#include <numeric>

namespace lathe::host {
namespace {

Batch make_batch(Session& session) {
    return {session.data, session.engine, session.experiment.train.batch, session.experiment.train.micro_batch};
}

}  // namespace

Trainer::Trainer(Session& session)
    : session_(session), terms_(session.terms()), batches_{make_batch(session), make_batch(session)} {
    for (const Variable& variable : session.engine.variables()) {
        if (variable.storage == LATHE_PARAMETER) parameters_.push_back(variable.name);
    }
    const size_t count = terms_.size() + parameters_.size() + Tracer::update_scalars.size();
    staging_ = session.device.allocate(static_cast<int64_t>(count * sizeof(float)), LATHE_STAGING_MEMORY);
    const std::span all(reinterpret_cast<float*>(staging_.get()), count);
    sums_ = all.first(terms_.size());
    squared_norms_ = all.subspan(terms_.size(), parameters_.size());
    scalars_ = all.last(Tracer::update_scalars.size());
}

void Trainer::initialise() {
    session_.engine.write("clock", std::vector<Clock>{{session_.experiment.seed}});
    run(Phase::initialise);
}

void Trainer::start() {
    limit_ = step_limit(session_.experiment, session_.data.length(), progress);
    session_.experiment.schedule.on("start",
                                    session_.facts().merge({{"step", progress.step}, {"steps", limit_.steps}}));
}

void Trainer::run(Phase phase) {
    Program& program = session_.training.at(phase);
    profile_ != nullptr ? program.profile(*profile_) : program.run();
}

// The other batch was last read before the previous update's wait, so it can be filled meanwhile.
Batch& Trainer::take_batch() {
    current_ = 1 - current_;
    if (prefetch_.valid()) prefetch_.get();
    if (prefetched_first_ != progress.samples) batches_[current_].fill(LATHE_TRAINING, progress.samples);
    prefetched_first_ = progress.samples + session_.experiment.train.batch;
    prefetch_ =
        std::async(std::launch::async, &Batch::fill, &batches_[1 - current_], LATHE_TRAINING, prefetched_first_);
    return batches_[current_];
}

void Trainer::backward() {
    Batch& batch = take_batch();
    weight_ = batch.weight();
    run(Phase::prepare);
    for (int64_t index = 0; index < batch.micro_batches(); ++index) {
        batch.upload(index, {session_.experiment.seed, progress.step});
        run(Phase::micro_batch);
    }
    run(Phase::finish);
    const Engine& engine = session_.engine;
    for (size_t i = 0; i < terms_.size(); ++i)
        session_.device.copy(&sums_[i], engine.address("total." + terms_[i]), sizeof(float));
    session_.device.copy(squared_norms_.data(), engine.address("squared_norms"),
                         static_cast<int64_t>(squared_norms_.size_bytes()));
    session_.device.wait();
}

std::string Trainer::find_non_finite() const {
    for (size_t i = 0; i < terms_.size(); ++i) {
        if (!std::isfinite(sums_[i])) return text("the ", terms_[i], " is not finite");
    }
    for (size_t i = parameters_.size(); i-- > 0;) {
        if (!std::isfinite(squared_norms_[i])) return text("the gradient of ", parameters_[i], " is not finite");
    }
    return {};
}

Record Trainer::update() {
    const Experiment& experiment = session_.experiment;
    const double norm = std::sqrt(std::accumulate(squared_norms_.begin(), squared_norms_.end(), 0.0));
    const auto factor = experiment.schedule.on("factor", progress.clocks()).get<double>("factor");
    skip_cause_ = weight_ > 0 ? find_non_finite() : "the batch has no target";
    if (skip_cause_.empty()) {
        const double clip = experiment.train.clip > 0 ? std::min(1.0, experiment.train.clip / (norm + 1e-6)) : 1;
        const std::array values{factor, clip, static_cast<double>(++progress.updates)};
        for (size_t i = 0; i < values.size(); ++i) {
            scalars_[i] = static_cast<float>(values.at(i));
            session_.device.copy(session_.engine.address(Tracer::update_scalars.at(i)), &scalars_[i], sizeof(float));
        }
        run(Phase::update);
        progress.skips = 0;
    } else if (weight_ > 0) {
        ++progress.skips;
    }
    ++progress.step;
    progress.samples += experiment.train.batch;
    progress.tokens += experiment.train.batch * session_.data.length();
    progress.micro_batches += experiment.train.accumulation();

    Record metrics{{"step", progress.step}, {"tokens", progress.tokens}};
    for (size_t i = 0; i < terms_.size() && weight_ > 0; ++i) metrics.set(terms_[i], sums_[i] / weight_);
    metrics.merge({{"lr", factor * experiment.optimizer.facts().get<double>("lr")}, {"grad_norm", norm}});
    if (!skip_cause_.empty()) metrics.set("skipped", true);
    return metrics;
}

Record Trainer::step() {
    backward();
    return update();
}

}  // namespace lathe::host
