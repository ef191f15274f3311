// An experiment on a device: its data, its variables and the programs that share their arena.
#pragma once

#include "ranks/ranks.hpp"
#include "train/trace.hpp"

namespace lathe::host {

struct Needs {
    bool training = false;
    bool evaluation = false;
    bool synthetic = false;
    bool guarded = false;  // see Engine
    Record known;          // see Data
    bool self_test = false;
    // For a fork: Tracer::optimizer_starts, given the variables that training has.
    std::function<OptimizerStarts(const std::vector<Variable>&)> optimizer_starts;
};

// Training's, then evaluation's, as far as they are needed. With neither, the model's variables and their first values.
std::vector<Blueprint> blueprints_for(const Tracer& tracer, const Needs& needs, int64_t micro_batch);

class Session {
public:
    Session(const Experiment& experiment, Needs needs, const Placement& placement = {});

    // Gives every parameter and state its first value.
    void initialise();

    // "val_loss" and the like, over `batches` of the validation split or EvalSettings::all of it.
    Record evaluate(int64_t batches) {
        return *evaluate(batches, [] { return false; });
    }
    // The same, or nothing once any rank `gives_up`.
    std::optional<Record> evaluate(int64_t batches, const std::function<bool()>& gives_up);
    Clock evaluation_clock() const { return {.seed = -1, .step = step}; }
    bool can_evaluate() const { return !evaluation.empty(); }

    // What hooks are told at their start.
    Record facts() const;

    // The buffers whose names start with `prefix`, without it.
    Strings buffers(std::string_view prefix) const;
    // For this rank's share of an update.
    Batch make_batch();

    const Experiment& experiment;
    Data data;
    Device device;
    Ranks ranks;
    Tracer tracer;
    Engine engine;
    Programs training, evaluation;  // a session that needs neither can still run training's Phase::initialise
    std::set<std::string> paths;
    std::set<const Plugin*> used;
    int64_t step = 0;  // that the weights have behind them, as evaluation sees it

private:
    std::optional<Batch> validation_;
};

}  // namespace lathe::host
