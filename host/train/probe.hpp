// The model as evaluators see it.
#pragma once

#include "train/session.hpp"

struct LatheRun {};

namespace lathe::host {

class Probe : public LatheRun {
public:
    explicit Probe(Session& session) : session_(session) {}

    // The first call for an output traces a graph of one sample, with memory of its own.
    Floats forward(const Record& sample, const std::string& output);

private:
    Session& session_;
    std::map<std::string, Programs> programs_;
};

}  // namespace lathe::host
