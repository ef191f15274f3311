// Plans, given memory on a device and run.
#pragma once

#include <span>

#include "graph/device.hpp"
#include "graph/plan.hpp"

namespace lathe::host {

using Bytes = std::vector<std::byte>;

struct OpTime {
    int64_t launches = 0;
    double seconds = 0;
    double flops = 0;
    int64_t bytes = 0;
};

using Profile = std::map<std::string, OpTime>;

class Program {
public:
    // `addresses` has one for each buffer of the plan, and `workspaces` one for each step.
    Program(const Device& device, Plan plan, std::vector<std::byte*> addresses,
            const std::vector<std::byte*>& workspaces, bool graphs);

    // Enqueues it. The first run is direct, so that libraries can set themselves up; the second is recorded.
    void run();
    // Waits for each launch and adds its time.
    void profile(Profile& profile);
    const Plan& plan() const { return plan_; }

private:
    std::byte* address(const Place& place) const {
        return place.buffer >= 0 ? addresses_[place.buffer] + place.offset : nullptr;
    }
    void launch(size_t step) const;
    void copy(const std::vector<Copy>& copies) const;

    const Device* device_;
    Plan plan_;
    std::vector<std::byte*> addresses_;
    std::vector<std::shared_ptr<void>> kernel_states_;
    bool graphs_;
    int64_t runs_ = 0;
    std::shared_ptr<void> recording_;
};

using Programs = std::map<Phase, Program>;

struct Footprint {
    int64_t variables = 0;
    int64_t scratch = 0;
    int64_t workspace = 0;

    int64_t arena() const { return variables + scratch; }
    int64_t total() const { return arena() + workspace; }
};

Footprint footprint_of(const std::vector<Blueprint>& blueprints, const std::set<std::string>& resident = {});

// Holds the variables, which blueprints share by name.
class Engine {
public:
    // When `guarded`, each tensor has memory of its own between guard bytes, and starts as NaN.
    Engine(const Device& device, bool graphs, bool guarded = false)
        : device_(device), graphs_(graphs), guarded_(guarded) {}

    // Allocates one arena for them all.
    std::vector<Programs> load(std::vector<Blueprint> blueprints);
    Programs load(Blueprint blueprint);

    const Device& device() const { return device_; }
    const std::vector<Variable>& variables() const { return variables_; }
    const Variable* find(const std::string& name) const;
    const Footprint& footprint() const { return footprint_; }
    std::byte* address(const std::string& name) const;

    // These wait for the device.
    Bytes read(const std::string& name) const;
    std::vector<float> read_floats(const std::string& name) const;
    void write(const std::string& name, std::span<const std::byte> bytes) const;
    template <class T>
    void write(const std::string& name, const std::vector<T>& values) const {
        write(name, std::as_bytes(std::span(values)));
    }

    // The owners of the memory whose guard bytes were overwritten.
    Strings broken_guards() const;

private:
    struct Guarded {
        std::string owner;
        std::byte* data;
        int64_t bytes;
    };

    std::byte* allocate_guarded(const std::string& owner, int64_t bytes);
    Program instantiate(Plan plan, std::byte* scratch, std::byte* workspace);

    const Device& device_;
    bool graphs_;
    bool guarded_;
    std::vector<Memory> allocations_;
    std::vector<Variable> variables_;
    std::unordered_map<std::string, std::pair<size_t, std::byte*>> by_name_;
    std::vector<Guarded> guards_;
    Footprint footprint_;
};

// Any element type, as floats.
std::vector<float> to_floats(DType dtype, const Bytes& bytes);

}  // namespace lathe::host
