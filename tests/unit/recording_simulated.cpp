#include <doctest/doctest.h>

#include "graph/device.hpp"

using namespace lathe;
using namespace lathe::host;

TEST_SUITE_BEGIN("recording_simulated");

TEST_CASE("an exception ends the recording that it interrupts") {
    const Registry registry(libraries_in(LATHE_BUILD "/tests/simulated"));
    const Device device(registry, "simulated");
    CHECK_THROWS_WITH(device.record([] { throw Error("no launch"); }), "no launch");
    CHECK_NOTHROW(device.wait());
    CHECK_NOTHROW(device.allocate(4));
}

TEST_SUITE_END();
