// A grid's runs, planned, and ready for a worker.
#pragma once

#include "grid/grid.hpp"
#include "grid/status.hpp"

namespace lathe::host {

struct Job {
    std::string name;
    std::string identity;
    std::string experiment;  // resolved
    Record device;           // the facts of its survey
    int64_t bytes;           // of each rank
    int64_t ranks;
    bool timed;  // by train.hours, so that a neighbour on its device would shorten it
    double takeover_seconds;
    Libraries libraries;                    // snapshots of the outside ones
    std::string change = "other settings";  // what a stored run of another identity has
};

// With the run's own copies of plugins, if the grid allows that and they give the identity that `directory` holds.
Job plan_job(const Grid& grid, const GridRun& run, const fs::path& directory, bool runs_here);

// A finished run counts as stopped while the job asks for another evaluation of it.
RunStatus status_of(const fs::path& directory, const Job& job);

}  // namespace lathe::host
