#include "train/run.hpp"

#include "commands.hpp"

namespace lathe::host {

int run_command(const RunArguments& arguments) {
    catch_stop_signals();
    const fs::path file = arguments.experiment.name;
    const auto experiment = load_experiment(file, arguments.experiment.overrides);
    TrainingRun run(*experiment, arguments.out.empty() ? "runs" / file.stem() : fs::path(arguments.out),
                    arguments.from);
    return run.train() ? exit_done : exit_stopped;
}

}  // namespace lathe::host
