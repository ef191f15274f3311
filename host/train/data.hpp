// An opened data source, and batches on their way to the device.
#pragma once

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

class Data {
public:
    // A synthetic source opens no file, and gives random samples of the right shape.
    Data(const Experiment& experiment, bool synthetic, int64_t known_vocab = 0);

    // What the source said, with "vocab" the model's and "data_vocab" its own.
    const Record& facts() const { return facts_; }
    const std::vector<Field>& fields() const { return fields_; }
    int64_t length() const { return facts_.get<int64_t>("length"); }
    int64_t samples(int32_t split) const;
    double fill(int32_t split, int64_t first, const std::vector<LatheArray>& arrays) const;

private:
    const Instance& source_;
    Record facts_;
    std::vector<Field> fields_;
};

// The samples of one update, in memory that the device copies from while it works.
class Batch {
public:
    Batch(const Data& data, const Engine& engine, int64_t samples, int64_t micro_batch);

    void fill(int32_t split, int64_t first);
    double weight() const { return weight_; }
    int64_t micro_batches() const { return std::ssize(clocks_); }

    // Enqueues the copies of one micro-batch, its clock and the loss's scale. `clock` is that of the first.
    void upload(int64_t index, const Clock& clock);

private:
    const Data& data_;
    const Engine& engine_;
    int64_t micro_batch_;
    std::vector<Memory> memory_;
    std::vector<LatheArray> arrays_;
    std::span<Clock> clocks_;
    float* loss_scale_;
    double weight_ = 0;
};

}  // namespace lathe::host
