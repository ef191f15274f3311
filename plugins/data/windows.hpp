// Next-token samples from a stream of ids: what the `text` and `tokens` sources share.
#pragma once

#include "content.hpp"
#include "ids.hpp"
#include "rows.hpp"

namespace lathe {

// A stretch of ids in memory, and the file that an error should name.
struct Shard {
    std::string path;
    std::shared_ptr<const std::byte> bytes;  // of the whole file
    IdLayout layout;
    std::shared_ptr<Content> content;  // null where the bytes are a copy, which cannot change

    // Throws, naming the file and the offset, at an id outside `vocab`.
    void read(int64_t first, std::span<int32_t> ids, int64_t vocab) const;
};

// Shards, joined in order.
class Stream {
public:
    void append(Shard shard);
    int64_t size() const { return ends_.empty() ? 0 : ends_.back(); }
    // Throws, naming the file, at an id outside `vocab` and where the file has changed.
    void read(int64_t first, std::span<int32_t> ids, int64_t vocab) const;

private:
    std::vector<Shard> shards_;
    Ints ends_;
};

class Windows {
public:
    explicit Windows(Options& options);

    bool has_default_split() const { return shares_ == Floats{99, 1}; }

    // Validation starts at `boundary`, or else where `split` puts it. An empty stream gives random ids.
    Record open(const Record& request, Stream stream, int64_t vocab, int64_t boundary = -1);
    double fill(Split split, int64_t first, std::span<const LatheArray> fields) const;

    Marks marks;

private:
    struct Range {
        int64_t first = 0;
        int64_t size = 0;
        int64_t windows = 0;
    };

    Range range_of(int64_t first, int64_t end) const;
    std::string validation_hash() const;
    int64_t start_of(Split split, int64_t sample) const;

    int64_t length_;
    Floats shares_;
    bool stored_order_;
    Options options_;
    Stream stream_;
    int64_t vocab_ = 0;
    int64_t seed_ = 0;
    Range training_, validation_;
};

}  // namespace lathe
