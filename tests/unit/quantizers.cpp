#include <doctest/doctest.h>

#include <bit>
#include <random>

#include "support/graphs.hpp"

using namespace lathe;
using namespace lathe::test;

namespace {

Values gaussian(size_t count, unsigned seed = 1) {
    std::mt19937 random(seed);
    std::normal_distribution<float> normal;
    Values values(count);
    for (float& value : values) value = normal(random);
    return values;
}

// x D H on blocks of 32, from the definition of H.
Values rotated(const Values& x, const Values& signs = Values(32, 1)) {
    Values z(x.size());
    for (size_t at = 0; at < x.size(); ++at) {
        double total = 0;
        for (size_t i = 0; i < 32; ++i)
            total += x[at - at % 32 + i] * signs[i] * (std::popcount(i & at % 32) % 2 == 0 ? 1.0 : -1.0);
        z[at] = static_cast<float>(total / std::sqrt(32.0));
    }
    return z;
}

// Keeps the dequantized operand as `name`.
Operand keep_quantized(Workbench& bench, const std::string& name, Tensor x, const char* role = "activation") {
    Operand y = quantize("slot", {.layer = "layer", .name = name, .role = role, .x = {x}, .redraw = true}).rows;
    bench.keep(name, y.as(f32).values * y.factor);
    return y;
}

Values round_trip(const std::string& quantizer, const std::string& options, const Values& x,
                  const Record& settings = {}, const Clock& clock = {}) {
    Workbench bench("cpu", settings);
    bench.use("slot", configure("quantizer", quantizer, options));
    keep_quantized(bench, "y", bench.input("x", {std::ssize(x) / 32, 32}, x));
    bench.run(clock);
    return bench.read("y");
}

// MSE and 1 - <z, q> / <z, z>.
std::pair<double, double> gaussian_errors(const std::string& quantizer, const std::string& options) {
    static const Values x = gaussian(size_t{1} << 21U), z = rotated(x);
    const Values q = round_trip(quantizer, options, x);
    double error = 0, along = 0, size = 0;
    for (size_t i = 0; i < z.size(); ++i) {
        error += std::pow(q[i] - z[i], 2);
        along += double{q[i]} * z[i];
        size += double{z[i]} * z[i];
    }
    return {error / static_cast<double>(z.size()), 1 - along / size};
}

// The mean of dW over `draws` steps, for one layer with quantized gradients alone.
Values mean_weight_gradient(const std::string& gradient_options, int draws) {
    Workbench bench;
    const Instance scheme = configure("backward", "Q(E)Q(Wt)t_Q(Et)Q(Xt)t");
    if (!gradient_options.empty())
        bench.use("gradient", configure("quantizer", "AlbertTsengQuantizer", gradient_options));
    const Linear layer({"layer"}, bench.input("w", {32, 32}, gaussian(1024, 2)));
    bench.backward(layer(bench.input("x", {64, 32}, gaussian(2048, 3))), gaussian(2048, 4), &scheme);
    Values mean(1024);
    for (int step = 0; step < draws; ++step) {
        bench.run({.step = step});
        const Values dw = bench.read("dw");
        for (size_t i = 0; i < mean.size(); ++i) mean[i] += dw[i] / static_cast<float>(draws);
    }
    return mean;
}

}  // namespace

TEST_SUITE_BEGIN("quantizers");

// The expected figures were measured on the Quartet authors' code.
TEST_CASE("errors on Gaussian input match the published code's") {
    struct Row {
        std::string quantizer, options;
        double error, misalignment, slack;
    };
    for (const Row& row : {Row{"AlbertTsengQuantizer", "stochastic = true", 2.82e-2, 0, 4e-4},
                           Row{"AlbertTsengQuantizer", "stochastic = false", 1.39e-2, 9.0e-3, 4e-4},
                           Row{"AlignedAlbertTsengQuantizer", "", 1.40e-2, -2e-4, 4e-4},
                           Row{"QuestMXFP4Quantizer", "", 2.69e-2, 6.4e-2, 1e-3},
                           Row{"QuestMXFP4Quantizer", "exponent = 'nearest'", 1.27e-2, 1.2e-2, 1e-3}}) {
        const auto [error, misalignment] = gaussian_errors(row.quantizer, row.options);
        const std::string found =
            text(row.quantizer, ' ', row.options, ": MSE ", error, ", misalignment ", misalignment);
        MESSAGE(found);
        CHECK(std::abs(error / row.error - 1) < 0.01);
        CHECK(std::abs(misalignment - row.misalignment) < row.slack);
    }
}

TEST_CASE("rounding to nearest sends ties toward zero") {
    // A maximum of 4 gives scale 1, and the grid is E2M1 x 4/3.
    Values x{4, 1, -1, 0.5, 3}, expected{4, 2.F / 3, -2.F / 3, 2.F / 3, 8.F / 3};
    x.resize(32);
    expected.resize(32);
    CHECK(relative_error(round_trip("AlbertTsengQuantizer", "hadamard_dim = 1\nstochastic = false", x), expected) <
          1e-7);
}

TEST_CASE("signs are applied before the mixing, in the fused kernel and the composed form") {
    const Values x = gaussian(1024);
    Values signs = gaussian(32, 5);
    for (float& sign : signs) sign = sign > 0 ? 1 : -1;
    const Values expected =
        round_trip("AlbertTsengQuantizer", "hadamard_dim = 1\nstochastic = false", rotated(x, signs));
    for (const bool fused : {true, false}) {
        Workbench bench("cpu", {{"fuse", fused}});
        bench.use("slot", configure("quantizer", "AlbertTsengQuantizer", "stochastic = false\nrerotate = 'signs'"));
        bench.bind("layer.rotation", {32}, signs);
        keep_quantized(bench, "y", bench.input("x", {32, 32}, x));
        bench.run();
        CHECK(relative_error(bench.read("y"), expected) < 1e-6);
    }
}

TEST_CASE("degenerate blocks stay finite, and non-finite ones stay visible") {
    Values x = gaussian(192);
    std::fill_n(x.begin(), 96, 0.F);
    x[32] = 1e-40F;
    x[64] = 3;  // alone at position 0, it rotates to a constant, whose variance is 0
    x[100] = INFINITY;
    x[130] = NAN;
    for (const char* quantizer : {"QuestMXFP4Quantizer", "AlbertTsengQuantizer"}) {
        for (const char* carrier : {"bf16", "fp8"}) {
            const Values y = round_trip(quantizer, "", x, {{"precision", "bf16"}, {"carrier", carrier}});
            CHECK(Values(y.begin(), y.begin() + 32) == Values(32, 0));
            for (size_t i = 0; i < y.size(); ++i) REQUIRE(std::isfinite(y[i]) == (i < 96 || i >= 160));
        }
    }
}

TEST_CASE("FP8 and bf16 carry MXFP4 operands unchanged") {
    Values x = gaussian(8192);
    for (size_t i = 0; i < x.size(); ++i) x[i] = std::ldexp(x[i], static_cast<int>(i / 32 % 8) - 20);
    for (const char* quantizer : {"QuestMXFP4Quantizer", "AlbertTsengQuantizer"}) {
        const Values exact = round_trip(quantizer, "", x);
        CHECK(round_trip(quantizer, "", x, {{"precision", "bf16"}, {"carrier", "fp8"}}) == exact);
        CHECK(round_trip(quantizer, "", x, {{"precision", "bf16"}, {"carrier", "bf16"}}) == exact);
    }
}

TEST_CASE("rounding noise differs by element, tensor, step and seed, and replays") {
    const Values block = gaussian(32);
    Values x = block;
    x.insert(x.end(), block.begin(), block.end());
    Workbench bench;
    bench.use("slot", configure("quantizer", "AlbertTsengQuantizer"));
    const Tensor input = bench.input("x", {2, 32}, x);
    keep_quantized(bench, "first", input);
    keep_quantized(bench, "second", input);
    const auto first_at = [&](const Clock& clock) { return bench.run(clock), bench.read("first"); };
    const Values first = first_at({});
    CHECK(Values(first.begin(), first.begin() + 32) != Values(first.begin() + 32, first.end()));
    CHECK(bench.read("second") != first);
    CHECK(first_at({.step = 1}) != first);
    CHECK(first_at({.seed = 1}) != first);
    CHECK(first_at({}) == first);
}

TEST_CASE("an activation's draws follow its sample, not the micro-batch") {
    const Values x = gaussian(256);
    const Values whole = round_trip("AlbertTsengQuantizer", "", x, {{"samples", 2}});
    const Values second = round_trip("AlbertTsengQuantizer", "", Values(x.begin() + 128, x.end()), {},
                                     {.first_sample = 1, .micro_batch = 1});
    CHECK(second == Values(whole.begin() + 128, whole.end()));
}

TEST_CASE("the squared error of a stochastic gradient falls as 1/k, under either redrawn rotation") {
    const Values exact = mean_weight_gradient("", 1);
    for (const char* options : {"rerotate = 'signs'", "rerotate = 'O32'"}) {
        const double once = relative_error(mean_weight_gradient(options, 1), exact);
        const double averaged = relative_error(mean_weight_gradient(options, 1024), exact);
        CHECK(once > 0.1);
        CHECK(std::pow(once / averaged, 2) == doctest::Approx(1024).epsilon(0.25));
    }
}

TEST_CASE("redrawn signs change a gradient that is rounded to nearest") {
    const Values exact = mean_weight_gradient("", 1);
    const double fixed = relative_error(mean_weight_gradient("stochastic = false", 64), exact);
    CHECK(relative_error(mean_weight_gradient("stochastic = false\nrerotate = 'signs'", 64), exact) < fixed / 3);
}

TEST_SUITE_END();
