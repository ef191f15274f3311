#include <lathe/kernel.hpp>

#include "operands.hpp"

namespace lathe {
namespace {

// Rows whose share of the gain's gradient one team adds up.
constexpr int64_t strip_rows = 16;

void norm_kernel(const Call& call) {
    const Array x = call.in(norm_forward::x), gain = call.in(norm_forward::gain),
                branch = call.in(norm_forward::branch);
    const Array y = call.out(norm_forward::y), inverses = call.out(norm_forward::inverse);
    const Array stream = branch ? call.out(norm_forward::stream) : x;
    const auto epsilon = call.get<float>("epsilon");
    for_teams(call, x.rows, x.columns, [=] LATHE_DEVICE(const Team& team, int64_t row) {
        const int64_t start = row * x.columns;
        Pack<> squares = splat(0);
        team.packs(x.columns, [&](int64_t column, int count) {
            Pack<> values = load(x, start + column, count);
            if (branch) {
                values = values + load(branch, start + column, count);
                store(stream, start + column, count, values);
            }
            squares = squares + values * values;
        });
        const float inverse = 1 / sqrtf(team.sum(sum(squares)) / static_cast<float>(x.columns) + epsilon);
        if (team.rank == 0) inverses.as<float>()[row] = inverse;
        team.packs(x.columns, [&](int64_t column, int count) {
            store(y, start + column, count, load(stream, start + column, count) * inverse * load(gain, column, count));
        });
    });
}

void norm_backward_kernel(const Call& call) {
    const Array x = call.in(norm_backward::x), gain = call.in(norm_backward::gain), dy = call.in(norm_backward::dy);
    const Array inverses = call.in(norm_backward::inverse), addend = call.in(norm_backward::addend);
    const Array dx = call.out(norm_backward::dx), narrow_dx = call.out(norm_backward::narrow_dx);
    const Array partial{call.workspace<float>(), f32, ceil_div(x.rows, strip_rows), x.columns};
    for_teams(call, partial.rows, x.columns, [=] LATHE_DEVICE(const Team& team, int64_t strip) {
        const int64_t top = strip * strip_rows;
        for (int64_t row = top; row < smaller(x.rows, top + strip_rows); ++row) {
            const int64_t start = row * x.columns;
            const float inverse = inverses.as<float>()[row];
            Pack<> along = splat(0);
            team.packs(x.columns, [&](int64_t column, int count) {
                const Pack<> dgain = load(dy, start + column, count) * load(x, start + column, count) * inverse;
                const int64_t at = strip * x.columns + column;
                along = along + dgain * load(gain, column, count);
                store(partial, at, count, row == top ? dgain : dgain + load(partial, at, count));
            });
            const float pull = -team.sum(sum(along)) * inverse * inverse / static_cast<float>(x.columns);
            team.packs(x.columns, [&](int64_t column, int count) {
                const int64_t at = start + column;
                Pack<> result = load(dy, at, count) * load(gain, column, count) * inverse + load(x, at, count) * pull;
                if (addend) result = result + load(addend, at, count);
                store(dx, at, count, result);
                if (narrow_dx) store(narrow_dx, at, count, result);
            });
        }
    });

    const Array dgain = call.out(norm_backward::dgain);
    for_teams(call, ceil_div(x.columns, lanes), partial.rows, [=] LATHE_DEVICE(const Team& team, int64_t pack) {
        const int count = static_cast<int>(smaller<int64_t>(lanes, x.columns - pack * lanes));
        Pack<> total = splat(0);
        for (int64_t strip = team.rank; strip < partial.rows; strip += team.size) {
            total = total + load(partial, strip * x.columns + pack * lanes, count);
        }
        total = make_pack([&](int i) { return team.sum(total[i]); });
        if (team.rank == 0) store(dgain, pack * lanes, count, total);
    });
}

Survey partial_gains(const Signature& call) {
    const Type x = call.input(norm_backward::x);
    return {.workspace = ceil_div(x.rows(), strip_rows) * x.columns() * 4};
}

LATHE_PLUGIN(kernel({"rms_norm", norm_kernel}), kernel({"rms_norm_backward", norm_backward_kernel, partial_gains}));

}  // namespace
}  // namespace lathe
