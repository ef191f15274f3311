#include <unistd.h>

#include <chrono>
#include <iomanip>
#include <lathe/hook.hpp>

namespace lathe {
namespace {

using Time = std::chrono::steady_clock;

std::string as_duration(double seconds) {
    const auto whole = static_cast<int64_t>(seconds);
    return text(whole / 3600, ':', std::setfill('0'), std::setw(2), whole / 60 % 60, ':', std::setw(2), whole % 60);
}

class Console {
public:
    explicit Console(Options& options)
        : period_(
              options.amount("seconds", 10, "The least time between plain lines, but for those with an evaluation")) {}

    static Record facts() { return {{"in_step", true}}; }

    void start(const Record& run) {
        total_ = run.get<int64_t>("steps");
        first_step_ = run.get<int64_t>("step");
        started_ = Time::now();
    }

    void log(const Record& metrics) {
        const auto step = metrics.get<int64_t>("step");
        const Time::time_point now = Time::now();
        const bool evaluated = metrics.has("val_loss");
        const bool due = !terminal_ && now - printed_ >= std::chrono::duration<double>(period_);
        if (evaluated || due || step == total_) {
            print(line(metrics, now) + (evaluated ? text("  val_loss ", number(metrics, "val_loss", 4)) : ""));
            printed_ = now;
        } else if (terminal_ && now - drawn_ >= std::chrono::milliseconds(100)) {
            show_status(bar(step) + line(metrics, now));
            drawn_ = now;
        }
        for (const auto& [key, value] : metrics) {
            if (const auto* passage = std::get_if<std::string>(&value)) print(text(key, ":\n", *passage));
        }
    }

private:
    static std::string number(const Record& metrics, const char* key, int decimals) {
        return metrics.has(key) ? text(std::fixed, std::setprecision(decimals), metrics.get<double>(key)) : "-";
    }

    std::string bar(int64_t step) const {
        constexpr int64_t width = 16;
        if (total_ == 0) return "";
        const int64_t done = std::min(width, step * width / total_);
        return text('[', std::string(done, '#'), std::string(width - done, '.'), "] ");
    }

    std::string line(const Record& metrics, Time::time_point now) const {
        const auto step = metrics.get<int64_t>("step");
        std::string words = text("step ", step, total_ > 0 ? text('/', total_) : "", "  loss ",
                                 number(metrics, "loss", 4), "  ", number(metrics, "tokens_per_s", 0), " tokens/s");
        if (step >= total_) return words;
        const double each =
            std::chrono::duration<double>(now - started_).count() / static_cast<double>(step - first_step_);
        return text(words, "  ", as_duration(each * static_cast<double>(total_ - step)), " left");
    }

    double period_;
    bool terminal_ = isatty(STDOUT_FILENO) != 0;
    int64_t total_ = 0;
    int64_t first_step_ = 0;
    Time::time_point started_, printed_, drawn_;
};

LATHE_PLUGIN(logger<Console>({"console", "A progress bar on a terminal, and plain lines elsewhere"}));

}  // namespace
}  // namespace lathe
