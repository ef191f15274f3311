// Feeds lathe-wandb, which runs the official client: first the settings, then a line of JSON for each step.
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>
#include <filesystem>
#include <lathe/hook.hpp>

#include "json_line.hpp"

namespace lathe {
namespace {

class Wandb {
public:
    explicit Wandb(Options& options) {
        options.get("project", "lathe", "The W&B project; the default yields to WANDB_PROJECT and `wandb init`");
        options.get("entity", "", "The user or team; by default that of the login");
        options.get("name", "", "Of the run; by default WANDB_NAME, or else that of its directory");
        options.get("group", "", "Groups runs in W&B's tables");
        options.choice("mode", {"auto", "online", "offline"},
                       "auto follows WANDB_MODE, `wandb offline` and `wandb disabled`");
        settings_ = options.values();
    }
    Wandb(const Wandb&) = delete;
    Wandb& operator=(const Wandb&) = delete;
    ~Wandb() {
        if (pipe_ >= 0) close(pipe_);
    }

    void start(const Record& run) {
        const std::filesystem::path beside =
            std::filesystem::read_symlink("/proc/self/exe").replace_filename(helper_name);
        std::string program = std::filesystem::exists(beside) ? beside.string() : helper_name;
        std::array<int, 2> ends{};
        if (pipe2(ends.data(), O_CLOEXEC) != 0) throw Error("cannot make a pipe");
        pipe_ = ends[1];
        posix_spawn_file_actions_t actions;
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, ends[0], STDIN_FILENO);
        // In a session of its own, it misses the terminal's signals and ends when the pipe does.
        posix_spawnattr_t attributes;
        posix_spawnattr_init(&attributes);
        posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);  // the stop signals stay blocked, too
        const std::array<char*, 2> arguments{program.data(), nullptr};
        const int failure = posix_spawnp(&helper_, program.c_str(), &actions, &attributes, arguments.data(), environ);
        posix_spawn_file_actions_destroy(&actions);
        posix_spawnattr_destroy(&attributes);
        close(ends[0]);
        if (failure != 0) throw Error(text("cannot start ", helper_name, "; scripts/setup installs it"));
        log(Record(settings_).set("directory", run.get<std::string>("directory")));
    }

    void log(const Record& metrics) {
        if (!write_all(pipe_, json_line(metrics))) finish();
    }

    void finish() {
        close(std::exchange(pipe_, -1));
        int status = 0;
        if (waitpid(helper_, &status, 0) != helper_ || status != 0)
            throw Error(text(helper_name, " has ended with an error"));
    }

private:
    static constexpr const char* helper_name = "lathe-wandb";

    Record settings_;
    int pipe_ = -1;
    pid_t helper_ = 0;
};

LATHE_PLUGIN(logger<Wandb>({"wandb", "Weights & Biases. The key comes from `wandb login` or WANDB_API_KEY"}));

}  // namespace
}  // namespace lathe
