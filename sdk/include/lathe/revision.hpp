// Revisions of ops, kernels and rewrites, which have no About to state them in.
#pragma once

#include <lathe/plugin.hpp>

namespace lathe {

// As in revised(2, op({...})). Raise it when the results change by more than rounding: a stored run that has used the
// earlier revision is then named as changed, and is not resumed.
inline Plugins revised(int32_t revision, Plugins plugins) {
    for (const auto& descriptor : plugins.descriptors) descriptor->revision = revision;
    return plugins;
}

}  // namespace lathe
