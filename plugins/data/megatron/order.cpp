#include "order.hpp"

#include <sys/mman.h>

#include <array>
#include <bit>
#include <random>

namespace lathe::megatron {
namespace {

struct Start {
    uint32_t place;
    uint32_t offset;
};

// Gigabytes that are visited at random: huge pages spare most misses of the TLB.
template <class T>
std::vector<T> with_room_for(int64_t count) {
    std::vector<T> items;
    items.reserve(count);
    void* start = items.data();
    size_t bytes = count * sizeof(T);
    if (std::align(1U << 21U, 1, start, bytes) != nullptr) madvise(start, bytes, MADV_HUGEPAGE);
    return items;
}

// NumPy's RandomState.shuffle. The draws do not depend on the items, so they run ahead and prefetch.
template <class T>
void shuffle(std::span<T> items, std::mt19937& random) {
    std::array<uint32_t, 64> partners{};
    for (int64_t last = std::ssize(items) - 1; last > 0;) {
        const int64_t count = std::min(last, std::ssize(partners));
        for (int64_t drawn = 0; drawn < count;) {
            const auto most = static_cast<uint32_t>(last - drawn);
            partners[drawn] = static_cast<uint32_t>(random()) & (UINT32_MAX >> std::countl_zero(most));
            drawn += partners[drawn] <= most ? 1 : 0;
        }
        for (int64_t i = 0; i < count; ++i) __builtin_prefetch(&items[partners[i]]);
        for (int64_t i = 0; i < count; ++i) std::swap(items[last--], items[partners[i]]);
    }
}

// Cuts the joined sequences into samples.
class Cutter {
public:
    Cutter(std::span<const int32_t> lengths, std::span<const uint32_t> sequences, int64_t length)
        : lengths_(lengths), sequences_(sequences), length_(length) {}

    Start next() {
        while (offset_ >= current_length_) advance();
        const Start start{static_cast<uint32_t>(place_), static_cast<uint32_t>(offset_)};
        offset_ += length_;
        return start;
    }

private:
    void advance() {
        constexpr int64_t lookahead = 32;
        offset_ -= current_length_;
        if (++place_ + lookahead < std::ssize(sequences_))
            __builtin_prefetch(&lengths_[sequences_[place_ + lookahead]]);
        current_length_ = lengths_[sequences_[place_]];
    }

    std::span<const int32_t> lengths_;
    std::span<const uint32_t> sequences_;
    int64_t length_;
    int64_t place_ = -1;
    int64_t current_length_ = 0;
    int64_t offset_ = 0;
};

}  // namespace

Order::Order(const IndexedSet& set, const Range& range, int64_t length, int64_t seed, int64_t wanted)
    : set_(&set), range_(range), length_(length), seed_(seed) {
    // Above this, NumPy draws in another way and Megatron's own indices overflow.
    const auto require_fit = [&](bool fits, const char* what) {
        require(fits, set.prefix(), ": an order for ", wanted, " samples would hold more than ", UINT32_MAX, ' ', what);
    };
    require_fit(wanted <= UINT32_MAX && length <= INT32_MAX, "samples");
    epochs_ = wanted * length / range.tokens + 1;
    require_fit(samples() <= UINT32_MAX, "samples");
    require_fit(epochs_ <= UINT32_MAX / range.sequences, "sequences");
    last_epoch_apart_ = epochs_ > 1 && wanted - samples_in(epochs_ - 1) <
                                           static_cast<int64_t>(0.8 * static_cast<double>(samples_in(1)));
}

std::string Order::inputs() const {
    return text("order 1: ", join(Ints{static_cast<int64_t>(set_->fingerprint()), range_.first, range_.sequences,
                                       range_.tokens, length_, seed_, epochs_, last_epoch_apart_ ? 1 : 0}));
}

void Order::load(const Cache& cache, const std::string& split) {
    // The set's fingerprint only samples the index, and the table follows from every length in it.
    const std::string key = text(inputs(), "; index ", set_->index_content()->hash());
    table_ = cache.get({text("the ", split, " order of ", set_->prefix()), key, 2 * samples() + places(),
                        [this](TableWriter& writer) { build(writer); }});
}

void Order::build(TableWriter& writer) const {
    // A copy, since the writing would push the mapped ones out of memory while they are read at random.
    auto lengths = with_room_for<int32_t>(range_.sequences);
    set_->index_content()->watch([&] { set_->read_lengths(range_, lengths); });
    std::mt19937 random(seed_);
    auto sequences = with_room_for<uint32_t>(places());
    for (int64_t epoch = 0; epoch < epochs_; ++epoch) {
        for (int64_t sequence = 0; sequence < range_.sequences; ++sequence) sequences.push_back(sequence);
    }
    const int64_t mixed_epochs = epochs_ - (last_epoch_apart_ ? 1 : 0);
    if (seed_ != unshuffled) {
        shuffle(std::span(sequences).first(mixed_epochs * range_.sequences), random);
        shuffle(std::span(sequences).subspan(mixed_epochs * range_.sequences), random);
    }

    // Megatron shuffles the samples' numbers. The same swaps on their starts save that table.
    Cutter cutter(lengths, sequences, length_);
    for (const int64_t count : {samples_in(mixed_epochs), samples() - samples_in(mixed_epochs)}) {
        auto starts = with_room_for<Start>(count);
        while (std::ssize(starts) < count) starts.push_back(cutter.next());
        if (seed_ != unshuffled) shuffle(std::span(starts), random);
        writer.append(std::as_bytes(std::span(starts)));
    }
    writer.append(std::as_bytes(std::span(sequences)));
}

void Order::read(int64_t sample, std::span<int32_t> ids) const {
    const auto copy = [&] {
        int64_t word = 2 * samples() + table_.at(2 * sample);
        for (int64_t skip = table_.at(2 * sample + 1); !ids.empty(); skip = 0)
            ids = ids.subspan(set_->read(range_.first + table_.at(word++), skip, ids));
    };
    set_->index_content()->watch([&] { set_->ids_content()->watch(copy); });
}

}  // namespace lathe::megatron
