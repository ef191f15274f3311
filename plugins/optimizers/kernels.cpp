#include <lathe/kernel.hpp>

namespace lathe {
namespace {

// 1 / (1 - beta^t) for both moments.
void corrections_kernel(const Call& call) {
    const Array update = call.in(0), corrections = call.out(0);
    const auto beta1 = call.get<double>("beta1"), beta2 = call.get<double>("beta2");
    for_each(call, 2, [=] LATHE_DEVICE(int64_t i) {
        const double remaining = pow(i == 0 ? beta1 : beta2, static_cast<double>(*update.as<float>()));
        corrections.as<float>()[i] = static_cast<float>(1 / (1 - remaining));
    });
}

void adamw_kernel(const Call& call) {
    const Array p = call.in(0), m = call.in(1), v = call.in(2), g = call.in(3);
    const Array new_p = call.out(0), new_m = call.out(1), new_v = call.out(2);
    const float *rate = call.in(4).as<float>(), *clip = call.in(5).as<float>(), *corrections = call.in(6).as<float>();
    const auto beta1 = call.get<float>("beta1"), beta2 = call.get<float>("beta2");
    const auto rest1 = static_cast<float>(1 - call.get<double>("beta1")),
               rest2 = static_cast<float>(1 - call.get<double>("beta2"));
    const auto epsilon = call.get<float>("epsilon"), decay = call.get<float>("decay");
    for_packs(call, p.size(), [=] LATHE_DEVICE(int64_t at, int count) {
        const Pack<> gradient = load(g, at, count) * *clip;
        const Pack<> first = load(m, at, count) * beta1 + gradient * rest1;
        const Pack<> second = load(v, at, count) * beta2 + gradient * gradient * rest2;
        const Pack<> decayed = load(p, at, count) * (1 - *rate * decay);
        const float step = *rate * corrections[0], correction = corrections[1];
        store(new_p, at, count, make_pack([&](int i) {
                  return decayed[i] - step * first[i] / (sqrtf(second[i] * correction) + epsilon);
              }));
        store(new_m, at, count, first);
        store(new_v, at, count, second);
    });
}

// From a sum of squares.
void inverse_norm_kernel(const Call& call) {
    const Array squares = call.in(0), y = call.out(0);
    const auto least = call.get<float>("least");
    for_each(call, y.size(),
             [=] LATHE_DEVICE(int64_t i) { y.as<float>()[i] = 1 / larger(least, sqrtf(squares.as<float>()[i])); });
}

LATHE_PLUGIN(kernel({"inverse_norm", inverse_norm_kernel}), kernel({"adam_corrections", corrections_kernel}),
             kernel({"adamw", adamw_kernel}));

}  // namespace
}  // namespace lathe
