#include "owner.hpp"

#include <unistd.h>

#include <array>
#include <condition_variable>
#include <csignal>
#include <fstream>

namespace lathe::host {
namespace {

using namespace std::chrono_literals;

std::string first_line(const fs::path& file) {
    std::ifstream stream(file);
    std::string line;
    std::getline(stream, line);
    return line;
}

// A process id means something only within one boot of one host, and one container on it.
std::string process_space() {
    std::array<char, 256> host{};
    gethostname(host.data(), host.size() - 1);
    std::error_code ignored;
    return text(host.data(), '/', first_line("/proc/sys/kernel/random/boot_id"), '/',
                fs::read_symlink("/proc/self/ns/pid", ignored).string());
}

// Waits until the writer in `folder` is known to be gone.
void outwait(const fs::path& folder, double patience) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(patience);
    const auto notice = std::chrono::steady_clock::now() + 3s;
    const std::string first = first_line(folder / "heartbeat");
    bool announced = false;
    while (std::chrono::steady_clock::now() < deadline) {
        const std::string line = first_line(folder / "heartbeat");
        std::string state, space;
        pid_t process = 0;
        std::istringstream(line) >> state >> process >> space;
        if (state == "left" || (space == process_space() && kill(process, 0) != 0 && errno == ESRCH)) return;
        const std::string writer = text("process ", process, " on ", space.substr(0, space.find('/')));
        require(line.empty() || line == first, folder.parent_path().parent_path().string(), " is being written by ",
                writer);
        if (std::chrono::steady_clock::now() > notice && !std::exchange(announced, true)) {
            warn(text("waiting up to ", patience, " s for a sign of life from the run's last writer",
                      line.empty() ? "" : ", " + writer));
        }
        std::this_thread::sleep_for(50ms);
    }
}

}  // namespace

Owner::Owner(const fs::path& run, double patience) : folder_(run / "owner") {
    fs::create_directories(folder_);
    for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
        number_ = std::max<int64_t>(number_, std::strtoll(entry.path().filename().c_str(), nullptr, 10));
    }
    do {
        if (number_ > 0) outwait(folder_ / text(number_), patience);
    } while (!fs::create_directory(folder_ / text(++number_)));

    beat("0");
    heart_ = std::jthread([this](const std::stop_token& stop) {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable_any never;
        for (int64_t count = 1; !never.wait_for(lock, stop, 1s, [&] { return stop.stop_requested(); }); ++count)
            beat(text(count));
    });
}

Owner::~Owner() {
    heart_.request_stop();
    heart_.join();
    beat("left");
}

// A beat that fails only lets another writer in sooner, which `confirm` then notices.
void Owner::beat(const std::string& state) const {
    const fs::path own = folder_ / text(number_);
    std::ofstream(own / "next") << state << ' ' << getpid() << ' ' << process_space() << '\n';
    std::error_code ignored;
    fs::rename(own / "next", own / "heartbeat", ignored);
}

bool Owner::holds() const { return !fs::exists(folder_ / text(number_ + 1)); }

void Owner::confirm() const {
    if (!holds())
        throw Error(
            text("another process has taken over ", folder_.parent_path().string(), "; this one writes nothing more"));
}

}  // namespace lathe::host
