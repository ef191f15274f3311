#include "support/program.hpp"

using namespace lathe::test;

TEST_SUITE_BEGIN("learning");

// PyTorch reaches 1.661 and 1.693.
TEST_CASE_FIXTURE(Scratch, "a small Llama learns Shakespeare in fp32, and nearly as well under Quartet") {
    write("plain.toml", "extends = '" LATHE_SOURCE
                        "/experiments/sizes/llama-1m.toml'\n[data]\ntype = 'text'\nfiles = '" +
                            (test_data() / "data/text/tinyshakespeare.txt").string() + R"('
length = 128
split = [9, 1]
[train]
steps = 1000
batch = 16
precision = "fp32"
[optimizer]
lr = 3e-3
[schedule]
type = "cosine"
warmup = 0.1
[eval]
every = 0
final = "all"
)");
    write("quantized.toml", "extends = 'plain.toml'\n" + quartet_tables);
    succeed("run plain.toml");
    succeed("run quantized.toml");
    const double plain = metrics("runs/plain").back()["val_loss"],
                 quantized = metrics("runs/quantized").back()["val_loss"];
    MESSAGE("fp32: ", plain, "; Quartet: ", quantized);
    CHECK(plain <= 1.70);
    CHECK(quantized <= plain + 0.07);
}

TEST_SUITE_END();
