// An opened device plugin.
#pragma once

#include <functional>
#include <optional>

#include "registry/instance.hpp"

namespace lathe::host {

using Memory = std::shared_ptr<std::byte>;

class Device {
public:
    // "auto" takes the available device of the highest priority, and "reference" one with that fact.
    // A device reads those of `options`, each KEY=VALUE, that apply to it.
    Device(const Registry& registry, const std::string& name, const Strings& options = {});
    Device(const Device&) = delete;
    Device& operator=(const Device&) = delete;

    std::string name() const { return instance_->plugin().name(); }
    bool is_reference() const { return instance_->facts().get("reference", false); }
    // What the hardware said of itself, and its name under "device".
    const Record& facts() const { return facts_; }
    // Why "auto" took no device of a higher priority.
    const Strings& passed_over() const { return passed_over_; }
    std::string description() const;
    void* stream() const { return stream_; }

    Memory allocate(int64_t bytes, int32_t memory = LATHE_DEVICE_MEMORY) const;
    void copy(void* to, const void* from, int64_t bytes) const { instance_->call(&LatheDevice::copy, to, from, bytes); }
    void wait() const { instance_->call(&LatheDevice::wait); }

    bool can_record() const { return instance_->plugin().table<LatheDevice>().begin_recording != nullptr; }
    std::shared_ptr<void> record(const std::function<void()>& enqueue) const;
    void replay(void* recording) const { instance_->call(&LatheDevice::replay, recording); }

private:
    std::optional<Instance> instance_;
    Record facts_;
    Strings passed_over_;
    void* stream_ = nullptr;
};

}  // namespace lathe::host
