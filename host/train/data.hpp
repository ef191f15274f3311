// An opened data source with its objective, and batches on their way to the device.
#pragma once

#include <array>
#include <lathe/random.hpp>

#include "graph/engine.hpp"
#include "train/experiment.hpp"

namespace lathe::host {

struct Field {
    std::string name;
    Type type;  // of one sample

    Type batched(int64_t samples) const;
    // Graphs for different numbers of samples share an engine, so each has inputs of its own.
    std::string variable(int64_t samples) const { return text("input.", samples, '.', name); }
};

// A survey puts off what only training samples need. A synthetic source opens no file, and gives random samples of the
// right shape.
enum class Opening { for_training, survey, synthetic };

class Data {
public:
    // `known` holds what a stored run knows of its tokens, and the split that it "evaluates" if that is another.
    Data(const Experiment& experiment, Opening opening, const Record& known = {});

    // What the source and the objective said, with "vocab" the model's and "data_vocab" the source's.
    const Record& facts() const { return facts_; }
    const std::vector<Field>& fields() const { return fields_; }
    int64_t length() const { return facts_.get<int64_t>("length"); }
    // Whether samples have sizes of their own, so that `length` is a bound.
    bool varies() const { return facts_.has("sizes.shape"); }
    int64_t samples(int32_t split) const;
    double fill(int32_t split, int64_t first, const std::vector<LatheArray>& arrays) const;

private:
    const Instance& source_;
    const Instance* objective_;
    Record facts_;
    std::vector<Field> fields_;
};

// Of each `ranks` consecutive micro-batches, one.
struct Turn {
    int64_t rank = 0;
    int64_t ranks = 1;
};

// One rank's samples of one update, in memory that the device copies from while it works.
class Batch {
public:
    // `samples` is the most that it holds, over all ranks.
    Batch(const Data& data, Engine& engine, int64_t samples, int64_t micro_batch, Turn turn = {});

    // With `samples` of them, or by default as many as it holds.
    void fill(int32_t split, int64_t first, int64_t samples = 0);
    // With validation samples, of which those from `end` on are padding, as they are beyond the split.
    void fill_for_validation(int64_t first, int64_t end);
    int64_t samples() const { return passes() * micro_batch_; }
    double weight() const { return weight_; }
    int64_t tokens() const;
    // Has the backward pass start from `scale` over the weight of all ranks' samples, instead of 1 over this one's.
    void weigh(double total_weight, double scale);
    // On this rank, and on all.
    int64_t micro_batches() const { return micro_batches_; }
    int64_t passes() const { return micro_batches_ * turn_.ranks; }

    // Enqueues the copies of one micro-batch, its clock and the seeds. `clock` is that of the update's first.
    void upload(int64_t index, const Clock& clock);

    // Of a sum over the update's targets, of a mean over its passes, and what undoes the loss scale.
    static constexpr std::array seed_names{"loss_scale", "pass_scale", "unscale"};

private:
    int64_t pass_of(int64_t index) const { return index * turn_.ranks + turn_.rank; }
    LatheArray part(size_t field, int64_t index) const;
    // Of one micro-batch, the samples from `skipped` on. Returns their weight.
    double fill_part(int32_t split, int64_t first, int64_t index, int64_t skipped, int64_t count);
    std::span<const int32_t> sizes(int64_t index) const;

    const Data& data_;
    Engine& engine_;
    int64_t micro_batch_;
    Turn turn_;
    int64_t micro_batches_;
    std::vector<Memory> memory_;
    std::vector<std::byte*> fields_;
    std::span<Clock> clocks_;
    float* seeds_;
    double weight_ = 0;
};

}  // namespace lathe::host
