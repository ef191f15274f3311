// The real launchers.
#include <csignal>

#include "support/experts.hpp"

using namespace lathe::test;

namespace {

struct Launched : WithExperts {
    // Trains, stops and resumes two ranks, to the bits of an unbroken local launch.
    void check_launcher(Words words, int stop_signal) {
        const std::string line =
            "run moe.toml --set train.steps=300 --set model.layers=1 --set train.micro_batch=4 --set "
            "train.expert_ranks=2 --out ";
        environment.clear();
        succeed(line + "unbroken --ranks 2");
        for (const std::string& word : command(line + "run")) words.push_back(word);
        Process first(directory, words);
        wait_until([&] { return !first.running() || metrics("run").size() >= 3; });
        first.signal(stop_signal);
        const Outcome stopped = first.wait();
        REQUIRE_MESSAGE(fs::exists(directory / "run/run.json"), stopped.errors);
        CHECK(json("run/run.json")["state"] == "stopped");
        CHECK(Process(directory, words).wait().status == 0);
        CHECK(json("run/run.json")["launches"][1]["step"] >= 3);
        CHECK(metrics("run") == metrics("unbroken"));
        CHECK(weights("run") == weights("unbroken"));
    }
};

}  // namespace

TEST_SUITE_BEGIN("launchers");

TEST_CASE_FIXTURE(Launched, "torchrun") {
    const std::string python = LATHE_SOURCE "/.tools/torch-python";
    check_launcher({python, "-m", "torch.distributed.run", "--no-python", "--standalone", "--local-addr=127.0.0.1",
                    "--nproc-per-node=2"},
                   SIGTERM);
}

TEST_CASE_FIXTURE(Launched, "mpirun") {
    check_launcher(
        {"OMP_NUM_THREADS=1", "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"},
        SIGUSR1);
}

TEST_SUITE_END();
