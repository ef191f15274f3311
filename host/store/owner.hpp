// The one writer of a run. File locks do not hold on network file systems, but mkdir does: a writer creates owner/N and
// renews a heartbeat there, and whoever creates N + 1 has taken the run.
#pragma once

#include <thread>

#include "config/setting.hpp"

namespace lathe::host {

class Owner {
public:
    // Takes the run at once if its last writer left, or died on this host, and otherwise after `patience` seconds
    // without a heartbeat. Throws BadInput if that writer shows life.
    Owner(const fs::path& run, double patience);
    ~Owner();
    Owner(const Owner&) = delete;
    Owner& operator=(const Owner&) = delete;

    bool holds() const;
    // Throws unless it does.
    void confirm() const;

private:
    void beat(const std::string& state) const;

    fs::path folder_;
    int64_t number_ = 0;
    std::jthread heart_;
};

}  // namespace lathe::host
