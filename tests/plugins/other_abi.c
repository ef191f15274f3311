/* A library from the future, in plain C. It also pins the layouts that every major version must keep. */
#include <lathe/abi/plugin.h>
#include <stddef.h>

_Static_assert(offsetof(LatheLibrary, abi_major) == 4 && offsetof(LatheLibrary, abi_minor) == 8, "versions moved");
_Static_assert(sizeof(LatheType) == 56 && sizeof(LatheArray) == 64, "a leaf struct changed");
_Static_assert(sizeof(LatheValue) == 24 && sizeof(LatheEntry) == 32, "a leaf struct changed");
_Static_assert(sizeof(LatheRecord) == 16 && sizeof(LatheSink) == 16, "a leaf struct changed");

const LatheLibrary* lathe_library(const LatheHost* host) {
    static const LatheLibrary library = {LATHE_SIZE_THROUGH(LatheLibrary, plugin_count), LATHE_ABI_MAJOR + 1, 0};
    (void)host;
    return &library;
}
