#include <chrono>

#include "engine.hpp"

namespace lathe::host {

Program::Program(const Device& device, Plan plan, std::vector<std::byte*> addresses,
                 const std::vector<std::byte*>& workspaces, bool graphs)
    : device_(&device),
      plan_(std::move(plan)),
      addresses_(std::move(addresses)),
      graphs_(graphs && device.can_record()) {
    for (size_t index = 0; index < plan_.steps.size(); ++index) {
        const Step& step = plan_.steps[index];
        const auto& kernel = step.kernel->table<LatheKernel>();
        void* state = nullptr;
        step.kernel->check(kernel.prepare(step.kernel->abi->context, &step.signature->call, &state));
        kernel_states_.emplace_back(state, kernel.release);
        for (size_t i = 0; i < step.places.size(); ++i) step.signature->arrays[i].data = address(step.places[i]);
        step.signature->call.workspace = workspaces[index];
        step.signature->call.stream = device.stream();
    }
}

void Program::launch(size_t step) const {
    const Plugin& kernel = *plan_.steps[step].kernel;
    kernel.check(kernel.table<LatheKernel>().launch(kernel_states_[step].get(), &plan_.steps[step].signature->call));
}

void Program::copy(const std::vector<Copy>& copies) const {
    for (const Copy& each : copies) device_->copy(address(each.to), address(each.from), each.bytes);
}

void Program::run() {
    const auto enqueue = [this] {
        copy(plan_.first_copies);
        for (size_t step = 0; step < plan_.steps.size(); ++step) launch(step);
        copy(plan_.last_copies);
    };
    if (!graphs_ || plan_.steps.empty() || runs_++ == 0) return enqueue();
    if (!recording_) recording_ = device_->record(enqueue);
    device_->replay(recording_.get());
}

void Program::profile(Profile& profile) {
    copy(plan_.first_copies);
    device_->wait();
    for (size_t index = 0; index < plan_.steps.size(); ++index) {
        const auto start = std::chrono::steady_clock::now();
        launch(index);
        device_->wait();
        const Step& step = plan_.steps[index];
        OpTime& time = profile[step.op->name()];
        time.seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
        time.flops += step.flops;
        time.bytes += step.bytes;
        ++time.launches;
    }
    copy(plan_.last_copies);
}

}  // namespace lathe::host
