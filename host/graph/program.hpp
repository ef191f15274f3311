// A plan with its memory, ready to launch.
#pragma once

#include "graph/device.hpp"
#include "graph/plan.hpp"

namespace lathe::host {

using Profile = std::map<std::string, double>;  // seconds, by op

// What launches see beyond their operands.
struct Surroundings {
    LatheRanks* ranks = nullptr;
    std::vector<int32_t> sample_sizes;
};

// Its moments are numbered: 0 for the first copies, then one for each step, then one for the last copies.
class Program {
public:
    using Interlude = std::function<void(size_t moment)>;

    // `addresses` has one for each buffer of the plan, and `workspaces` one for each step.
    Program(const Device& device, const Surroundings& surroundings, Plan plan, std::vector<std::byte*> addresses,
            const std::vector<std::byte*>& workspaces, bool graphs);

    // Returns the last moment that touches a variable, after which `run` will call its interlude. Before the first run.
    size_t pause_after_use_of(const Strings& variables);
    // Enqueues it. The first run is direct, so that libraries can set themselves up. The second records each stretch
    // between pauses and direct steps. Where the samples' sizes alone make steps direct, sizes that recur are recorded.
    void run(const Interlude& interlude = {});
    // Hands each step to `visit`, with the function that enqueues it. The step's operands have their true sizes.
    void run_by_step(const std::function<void(const Step&, const std::function<void()>& launch)>& visit);
    // Waits for each launch and adds its time.
    void profile(Profile& profile);
    const Plan& plan() const { return plan_; }

private:
    struct Stretch {
        size_t first, last;
        bool recordable;
        std::shared_ptr<void> recording;
    };

    std::byte* address(const Place& place) const {
        return place.buffer >= 0 ? addresses_[place.buffer] + place.offset : nullptr;
    }
    size_t last_moment() const { return plan_.steps.size() + 1; }
    void find_stretches();
    void enqueue(const Stretch& stretch);
    void record_if_sizes_recur();
    void enqueue(size_t moment);
    void prepare(size_t step);
    void take_true_sizes(size_t step);
    void launch(size_t step);
    void set_true_type(int64_t varying, const Type& type);
    void clear_tail(const Copy& kept);

    const Device* device_;
    const Surroundings* surroundings_;
    Plan plan_;
    std::vector<std::byte*> addresses_;
    std::vector<std::shared_ptr<void>> kernel_states_;
    std::vector<std::map<Ints, std::shared_ptr<void>>> states_by_shape_;  // of steps whose sizes vary
    std::vector<Type> true_types_;
    bool graphs_;
    std::set<size_t> pauses_;
    std::vector<Stretch> stretches_;
    std::set<std::vector<int32_t>> sizes_seen_;
    std::map<std::vector<int32_t>, std::vector<Stretch>> stretches_by_sizes_;
};

}  // namespace lathe::host
