// The defaults of OpenMP, which reads them once, when the first plugin loads it.
#pragma once

#include <optional>

#include "config/setting.hpp"

namespace lathe::host {

// The cores' worth of time that the tightest CPU quota above this process allows, rounded up. `membership` is the
// content of /proc/self/cgroup, and `root` is where control groups are mounted.
std::optional<int64_t> cores_of_quota(const std::string& membership, const fs::path& root);

// Sets the variables that the user has not.
void set_thread_defaults();

}  // namespace lathe::host
