#include <fmt/format.h>

#include "commands.hpp"
#include "log.hpp"
#include "store/run_record.hpp"
#include "train/probe.hpp"

namespace lathe::host {

int sample_command(const SampleArguments& arguments) {
    log_to_standard_error();
    const StoredRun run(arguments.run.name);
    const Checkpoint checkpoint = run.checkpoint();
    Strings overrides = arguments.run.overrides;
    overrides.emplace_back("evaluators.sample.enabled=true");
    for (const std::string& option : arguments.options) overrides.push_back("evaluators.sample." + option);
    const auto experiment = run.experiment(overrides);
    // Sampling needs the shape of the data, not its files.
    Session session(*experiment, {.synthetic = true, .vocab = run.record.vocab});
    checkpoint.load(session.engine);

    Probe probe(session, checkpoint.progress);
    for (const Instance& evaluator : experiment->evaluators) {
        evaluator.on("start", session.facts(), &probe);
        fmt::print("{}\n", evaluator.on("evaluate", checkpoint.progress.clocks(), &probe).get("sample", std::string()));
    }
    return exit_done;
}

}  // namespace lathe::host
