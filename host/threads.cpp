#include "threads.hpp"

#include <sched.h>

#include <lathe/type.hpp>

#include "store/files.hpp"

namespace lathe::host {

std::optional<int64_t> cores_of_quota(const std::string& membership, const fs::path& root) {
    std::optional<int64_t> least;
    const auto consider = [&](const std::string& quota_and_period) {
        int64_t quota = 0, period = 0;
        std::istringstream numbers(quota_and_period);
        if (numbers >> quota >> period && quota > 0 && period > 0)
            least = std::min(least.value_or(INT64_MAX), ceil_div(quota, period));
    };
    std::istringstream lines(membership);
    for (std::string line; std::getline(lines, line);) {
        // A line is ID:CONTROLLERS:PATH. Version 2 names no controllers, and version 1 mounts each set apart.
        const size_t first = line.find(':') + 1, second = line.find(':', first);
        const std::string controllers = line.substr(first, second - first);
        for (fs::path group = fs::path(line.substr(second + 1)).relative_path();; group = group.parent_path()) {
            const fs::path folder = root / controllers / group;
            consider(controllers.empty()
                         ? first_line(folder / "cpu.max")
                         : first_line(folder / "cpu.cfs_quota_us") + ' ' + first_line(folder / "cpu.cfs_period_us"));
            if (group.empty()) break;
        }
    }
    return least;
}

void set_thread_defaults() {
    // A thread that spins at a barrier keeps its core from the one that it waits for, once another process is busy.
    // GNU's runtime still spins briefly, which spares most waits on an idle machine a system call.
    if (std::getenv("OMP_WAIT_POLICY") == nullptr) {
        setenv("OMP_WAIT_POLICY", "passive", 0);
        setenv("GOMP_SPINCOUNT", "1000", 0);
    }
    // OpenMP follows the affinity by itself, but knows nothing of a quota.
    std::ostringstream membership;
    membership << std::ifstream("/proc/self/cgroup").rdbuf();
    const std::optional<int64_t> quota = cores_of_quota(membership.str(), "/sys/fs/cgroup");
    cpu_set_t allowed;
    if (quota && sched_getaffinity(0, sizeof allowed, &allowed) == 0 && *quota < CPU_COUNT(&allowed))
        setenv("OMP_NUM_THREADS", text(*quota).c_str(), 0);
}

}  // namespace lathe::host
