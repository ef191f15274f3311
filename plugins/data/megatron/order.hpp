// Megatron's order of the samples of one range of sequences.
#pragma once

#include "cache.hpp"
#include "indexed.hpp"

namespace lathe::megatron {

class Order {
public:
    // The seed that leaves sequences and samples as they are stored.
    static constexpr int64_t unshuffled = -1;

    // Takes the fewest epochs that give `wanted` samples. The range must hold one sample. Nothing is read yet.
    Order(const IndexedSet& set, const Range& range, int64_t length, int64_t seed, int64_t wanted);

    int64_t samples() const { return samples_in(epochs_); }
    // Neighbours share an id.
    int64_t samples_in(int64_t epochs) const { return (epochs * range_.tokens - 1) / length_; }
    int64_t epochs() const { return epochs_; }
    // What decides the samples, with the set's fingerprint. The count that was wanted does so only through the epochs.
    std::string inputs() const;

    void load(const Cache& cache, const std::string& split);
    void read(int64_t sample, std::span<int32_t> ids) const;

private:
    int64_t places() const { return epochs_ * range_.sequences; }
    void build(TableWriter& writer) const;

    const IndexedSet* set_;
    Range range_;
    int64_t length_;
    int64_t seed_;
    int64_t epochs_;
    bool last_epoch_apart_;
    // For each sample, in its shuffled position, where it starts: a place in the list of sequences, and an offset.
    // Then that list.
    Table table_;
};

}  // namespace lathe::megatron
