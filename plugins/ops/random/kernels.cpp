#include <lathe/kernel.hpp>
#include <lathe/random.hpp>

namespace lathe {
namespace {

void normal_kernel(const Call& call) {
    const Array clock = call.in(0), y = call.out(0);
    const uint64_t name = hash_name(call.get<std::string>("name"));
    const auto deviation = call.get<float>("deviation");
    for_each(call, y.size(),
             [=] LATHE_DEVICE(int64_t i) { y.as<float>()[i] = deviation * Draws(name, *clock.as<Clock>()).normal(i); });
}

void random_ids_kernel(const Call& call) {
    const Array clock = call.in(0), y = call.out(0);
    const uint64_t name = hash_name(call.get<std::string>("name"));
    const auto least = call.get<int32_t>("least");
    const int64_t choices = call.get<int64_t>("end") - least;
    for_each(call, y.size(), [=] LATHE_DEVICE(int64_t i) {
        y.as<int32_t>()[i] = least + static_cast<int32_t>(Draws(name, *clock.as<Clock>()).below(i, choices));
    });
}

LATHE_PLUGIN(kernel({"normal", normal_kernel}), kernel({"random_ids", random_ids_kernel}));

}  // namespace
}  // namespace lathe
