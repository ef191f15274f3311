// The real program, run in a scratch directory as a user would.
#pragma once

#include <doctest/doctest.h>
#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace lathe::test {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Words = std::vector<std::string>;

struct Outcome {
    int status;  // 128 + the signal, if one ended it
    std::string out;
    std::string errors;
};

class Process {
public:
    // Leading words of the form NAME=VALUE set the environment.
    Process(const fs::path& directory, const Words& words);
    ~Process();
    Process(const Process&) = delete;
    Process& operator=(const Process&) = delete;

    void signal(int number) const;
    bool running() const;
    Outcome wait();

private:
    pid_t id_;
    fs::path out_, errors_;
};

// A new directory with corpus.txt, tiny.toml (a Llama of two layers) and quartet.toml (the same, quantized).
class Scratch {
public:
    Scratch();
    ~Scratch();
    Scratch(const Scratch&) = delete;
    Scratch& operator=(const Scratch&) = delete;

    fs::path operator/(const fs::path& name) const { return directory / name; }
    void write(const fs::path& name, const std::string& content) const;
    std::string read(const fs::path& name) const;
    Json json(const fs::path& name) const { return Json::parse(read(name)); }

    // `line` is split at spaces; `more` is taken as it is.
    Words command(const std::string& line, const Words& more = {}) const;
    Outcome lathe(const std::string& line, const Words& more = {}) const {
        return Process(directory, command(line, more)).wait();
    }
    // These fail the test unless the command exits with 0, or with 2 and all of `phrases` in its message.
    Outcome succeed(const std::string& line, const Words& more = {}) const;
    void refuse(const std::string& line, const Words& phrases, const Words& more = {}) const;

    // The whole lines of a run's metrics.jsonl, without the times.
    std::vector<Json> metrics(const fs::path& run) const;
    // Of the latest checkpoint.
    std::string weights(const fs::path& run) const;
    void wait_for_step(const fs::path& run, size_t step) const;

    fs::path directory;
    Words environment;  // NAME=VALUE
};

void wait_until(const std::function<bool()>& condition);
bool contains(const std::string& whole, const std::string& part);

// The folder of reference files and real text, or an empty path.
fs::path test_data();
std::string plugin_path(const std::string& folder);

inline const std::string quartet_tables = R"toml(
[quantize.blocks]
match = "blocks.*"
weight = { type = "QuestMXFP4Quantizer" }
activation = { type = "QuestMXFP4Quantizer" }
gradient = { type = "AlbertTsengQuantizer", hadamard_dim = 32, rerotate = "signs", stochastic = true }

[backward.quartet]
type = "Q(E)Q(Wt)t_Q(Et)Q(Xt)t"
)toml";

}  // namespace lathe::test

// `whole` is evaluated once, and outside the check: doctest deadlocks if a message that it is printing fails another.
#define CHECK_CONTAINS(whole, part)                                                                    \
    do {                                                                                               \
        const std::string searched(whole);                                                             \
        CHECK_MESSAGE(lathe::test::contains(searched, part), searched, " lacks: ", std::string(part)); \
    } while (false)
