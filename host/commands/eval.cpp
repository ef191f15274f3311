#include <fmt/format.h>

#include <charconv>

#include "commands.hpp"
#include "log.hpp"
#include "store/json.hpp"
#include "store/run_record.hpp"

namespace lathe::host {

int eval_command(const EvalArguments& arguments) {
    log_to_standard_error();
    int64_t batches = EvalSettings::all;
    const char* end = arguments.batches.data() + arguments.batches.size();
    require(arguments.batches == "all" ||
                (std::from_chars(arguments.batches.data(), end, batches).ptr == end && batches > 0),
            "--batches ", arguments.batches, ": must be a positive count or all");
    const StoredRun run(arguments.run.name);
    const Checkpoint checkpoint = run.checkpoint();
    const auto experiment = run.experiment(arguments.run.overrides);
    Session session(*experiment, {.evaluation = true});
    require(session.can_evaluate(), "the data of ", run.directory.string(), " has no validation split");
    for (const std::string& line : Identity(*experiment, session.data, session.used).differences(run.record.identity)) {
        if (!line.ends_with("unset")) warn(line);
    }
    checkpoint.load(session.engine);

    const Record metrics = Record{{"step", checkpoint.progress.step}}.merge(session.evaluate(batches));
    if (arguments.json) {
        fmt::print("{}", json_text(to_json(metrics)));
    } else {
        for (const auto& [key, value] : metrics) fmt::print("{:<14}{}\n", key, toml_text(value));
    }
    return exit_done;
}

}  // namespace lathe::host
