#include "threads.hpp"

#include "support/program.hpp"

using lathe::host::cores_of_quota;
using lathe::test::Scratch;

TEST_SUITE_BEGIN("threads");

// The files are laid out as in the kernel's documentation of control groups.
TEST_CASE_FIXTURE(Scratch, "the tightest quota of version 2 counts, rounded up to whole cores") {
    write("cpu.max", "max 100000\n");
    CHECK(!cores_of_quota("0::/jobs/one\n", directory));
    write("jobs/one/cpu.max", "800000 100000\n");
    CHECK(cores_of_quota("0::/jobs/one\n", directory) == 8);
    write("jobs/cpu.max", "250000 100000\n");
    CHECK(cores_of_quota("0::/jobs/one\n", directory) == 3);
    CHECK(!cores_of_quota("0::/\n", directory));
}

TEST_CASE_FIXTURE(Scratch, "a container of version 1 finds its quota at the root of the controller") {
    const std::string membership = "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n";
    write("cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    write("cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
    CHECK(!cores_of_quota(membership, directory));
    write("cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
    CHECK(cores_of_quota(membership, directory) == 1);
}

TEST_SUITE_END();
