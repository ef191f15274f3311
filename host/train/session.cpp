#include "session.hpp"

#include <fmt/format.h>

namespace lathe::host {
namespace {

// No training step has this number, so evaluation has draws of its own.
constexpr int64_t evaluation_step = -1;

Device open_device(const Experiment& experiment) {
    try {
        return {experiment.registry(), experiment.train.device};
    } catch (const BadInput& error) {
        experiment.section("train").reject("device", error.what());
    }
}

}  // namespace

std::string in_binary_units(int64_t bytes) {
    const double mebibytes = static_cast<double>(bytes) / (1U << 20U);
    return mebibytes < 1024 ? fmt::format("{:.1f} MiB", mebibytes) : fmt::format("{:.2f} GiB", mebibytes / 1024);
}

Session::Session(const Experiment& experiment, Needs needs)
    : experiment(experiment),
      data(experiment, needs.synthetic, needs.vocab),
      device(open_device(experiment)),
      tracer(experiment, data, device.facts()),
      engine(device, experiment.train.graphs) {
    needs.evaluation = needs.evaluation && data.samples(LATHE_VALIDATION) > 0;
    std::vector<Blueprint> planned = blueprints(needs, experiment.train.micro_batch);
    require_fit(needs, footprint_of(planned).total());
    for (const Blueprint& blueprint : planned) {
        paths.insert(blueprint.paths.begin(), blueprint.paths.end());
        used.insert(blueprint.used.begin(), blueprint.used.end());
    }
    paths.insert(experiment.train.graphs && device.can_record() ? "launches: recorded and replayed"
                                                                : "launches: direct");
    if (experiment.train.autotune && !device.facts().get("autotunes", false)) {
        warn(text("train.autotune has no effect on ", device.name(), ", which has one algorithm for each product"));
    }
    std::vector<Programs> loaded = engine.load(std::move(planned));
    if (needs.training) training = std::move(loaded.front());
    if (needs.evaluation) evaluation = std::move(loaded.back());
}

std::vector<Blueprint> Session::blueprints(Needs needs, int64_t micro_batch) const {
    std::vector<Blueprint> planned;
    if (needs.training) planned.push_back(tracer.training(micro_batch));
    if (needs.evaluation) planned.push_back(tracer.evaluation(micro_batch));
    // With neither, the model's variables still need their memory.
    if (planned.empty()) planned.push_back(tracer.evaluation(1));
    return planned;
}

void Session::require_fit(Needs needs, int64_t bytes) const {
    const auto free = device.facts().get<int64_t>("free_memory", INT64_MAX);
    if (bytes <= free) return;
    std::string advice = "not even a micro-batch of 1 fits";
    for (int64_t smaller = experiment.train.micro_batch - 1; smaller > 0; --smaller) {
        if (experiment.train.batch % smaller != 0 || footprint_of(blueprints(needs, smaller)).total() > free) continue;
        advice = text("micro_batch = ", smaller, " fits");
        break;
    }
    experiment.section("train").reject("micro_batch",
                                       text("the run needs ", in_binary_units(bytes), ", and ", device.name(), " has ",
                                            in_binary_units(free), "; ", advice));
}

Strings Session::terms() const {
    constexpr std::string_view prefix = "total.";
    Strings names;
    for (const Variable& variable : engine.variables()) {
        if (variable.storage == LATHE_BUFFER && variable.name.starts_with(prefix))
            names.push_back(variable.name.substr(prefix.size()));
    }
    return names;
}

int64_t Session::parameter_count() const {
    int64_t count = 0;
    for (const Variable& variable : engine.variables())
        count += variable.storage == LATHE_PARAMETER ? variable.type.size() : 0;
    return count;
}

Record Session::facts() const {
    return Record(data.facts()).merge({{"batch", experiment.train.batch}, {"parameters", parameter_count()}});
}

Record Session::evaluate(int64_t batches) {
    const TrainSettings& train = experiment.train;
    const int64_t available = data.samples(LATHE_VALIDATION);
    const bool whole = batches == EvalSettings::all || batches > available / train.batch;
    const int64_t samples = whole ? available : batches * train.batch;
    if (!validation_) validation_.emplace(data, engine, train.batch, train.micro_batch);

    const Strings names = terms();
    Floats sums(names.size());
    double weight = 0;
    for (int64_t first = 0; first < samples; first += train.batch) {
        validation_->fill(LATHE_VALIDATION, first);
        evaluation.at(Phase::prepare).run();
        for (int64_t index = 0; index < train.accumulation() && first + index * train.micro_batch < samples; ++index) {
            validation_->upload(index, {0, evaluation_step, first, first / train.micro_batch});
            evaluation.at(Phase::micro_batch).run();
        }
        for (size_t i = 0; i < names.size(); ++i) sums[i] += engine.read_floats("total." + names[i])[0];
        weight += validation_->weight();
    }
    Record metrics;
    for (size_t i = 0; i < names.size(); ++i) metrics.set("val_" + names[i], sums[i] / weight);
    return metrics.set("val_tokens", static_cast<int64_t>(weight));
}

}  // namespace lathe::host
