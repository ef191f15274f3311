#include "signals.hpp"

#include <atomic>
#include <csignal>

namespace lathe::host {
namespace {

std::atomic<int> received = 0;

}  // namespace

void catch_stop_signals() {
    for (const int signal : {SIGTERM, SIGINT, SIGUSR1}) {
        struct sigaction action {};
        action.sa_handler = [](int number) { received = number; };
        action.sa_flags = static_cast<int>(SA_RESTART | (signal == SIGINT ? SA_RESETHAND : 0));
        sigaction(signal, &action, nullptr);
    }
    // A closed pipe, or a limit on file size, must show as a failed write and not end the run unsaved.
    std::signal(SIGPIPE, SIG_IGN);
    std::signal(SIGXFSZ, SIG_IGN);
}

const char* stop_signal() {
    switch (received) {
        case SIGTERM:
            return "SIGTERM";
        case SIGINT:
            return "SIGINT";
        case SIGUSR1:
            return "SIGUSR1";
        default:
            return nullptr;
    }
}

}  // namespace lathe::host
