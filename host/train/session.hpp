// An experiment on a device: its data, its variables and the programs that share their arena.
#pragma once

#include "train/trace.hpp"

namespace lathe::host {

struct Needs {
    bool training = false;
    bool evaluation = false;
    bool synthetic = false;
    int64_t vocab = 0;  // of synthetic data, where its files gave it once
};

class Session {
public:
    Session(const Experiment& experiment, Needs needs);

    // "val_loss" and the like, over `batches` of the validation split or EvalSettings::all of it.
    Record evaluate(int64_t batches);
    bool can_evaluate() const { return !evaluation.empty(); }

    // What hooks are told at their start.
    Record facts() const;

    // The variables called total.NAME, without that prefix.
    Strings terms() const;

    const Experiment& experiment;
    Data data;
    Device device;
    Tracer tracer;
    Engine engine;
    Programs training, evaluation;
    std::set<std::string> paths;
    std::set<const Plugin*> used;

private:
    std::vector<Blueprint> blueprints(Needs needs, int64_t micro_batch) const;

    std::optional<Batch> validation_;
};

}  // namespace lathe::host
