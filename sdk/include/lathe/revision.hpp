// Revisions of ops, kernels and rewrites, which have no About to state them in.
#pragma once

#include <lathe/plugin.hpp>

namespace lathe {

// As in revised(2, op({...})). Raise it when the results change by more than rounding: a stored run that has used the
// earlier revision is then named as changed, and is not resumed.
inline Plugins revised(int32_t revision, Plugins plugins) {
    for (auto& descriptor : plugins.descriptors) {
        // The copy points into what the original owns.
        const auto both =
            std::make_shared<std::pair<LathePlugin, std::shared_ptr<const LathePlugin>>>(*descriptor, descriptor);
        both->first.revision = revision;
        descriptor = {both, &both->first};
    }
    return plugins;
}

}  // namespace lathe
