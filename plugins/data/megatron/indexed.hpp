// One PREFIX.bin with its PREFIX.idx. Opening reads only samples of them, since an index can have 10 GB.
#pragma once

#include <cstring>
#include <span>

#include "../content.hpp"
#include "../ids.hpp"

namespace lathe::megatron {

// Consecutive sequences.
struct Range {
    int64_t first = 0;
    int64_t sequences = 0;
    int64_t tokens = 0;
};

class IndexedSet {
public:
    // Every member throws BadInput, with the file and the cause, at damage or at an id outside `vocab`.
    IndexedSet(std::string prefix, int64_t vocab, MappedFile::Access access = MappedFile::Access::scattered);

    const std::string& prefix() const { return prefix_; }
    int64_t sequences() const { return sequences_; }
    int64_t id_bytes() const { return width_; }
    // Of the sizes and sampled content of both files.
    uint64_t fingerprint() const { return fingerprint_; }
    // All of the sequences' lengths and offsets, and all of their ids. Neither has been hashed yet.
    const std::shared_ptr<Content>& index_content() const { return index_content_; }
    const std::shared_ptr<Content>& ids_content() const { return ids_content_; }
    std::vector<MappedFile> files() const { return {index_, ids_}; }

    // Checks all of the range, in the file's order, and appends its sequences' lengths.
    void read_lengths(const Range& range, std::vector<int32_t>& lengths) const;
    Range range(int64_t first, int64_t end) const;
    // Copies the ids after the first `skip` of a sequence, as far as they fit, and returns their count.
    int64_t read(int64_t sequence, int64_t skip, std::span<int32_t> ids) const;

private:
    static constexpr int64_t header_bytes = 34;

    // The arrays are not aligned.
    template <class T>
    T entry(int64_t byte) const {
        T value;
        std::memcpy(&value, index_.bytes.get() + byte, sizeof value);
        return value;
    }
    int64_t length(int64_t sequence) const { return entry<int32_t>(header_bytes + 4 * sequence); }
    int64_t offset(int64_t sequence) const { return entry<int64_t>(header_bytes + 4 * sequences_ + 8 * sequence); }
    int64_t document(int64_t number) const { return entry<int64_t>(header_bytes + 12 * sequences_ + 8 * number); }

    void read_header();
    void read_samples();
    std::shared_ptr<Content> describe_index() const;
    void check_sequence(int64_t sequence) const;
    void check_document(int64_t number) const;
    void read_ids(int64_t byte, std::span<int32_t> ids) const;
    template <class... Parts>
    [[noreturn]] void refuse(const Parts&... cause) const {
        throw BadInput(text(prefix_, ".idx ", cause...));
    }

    std::string prefix_;
    int64_t vocab_;
    MappedFile index_, ids_;
    int64_t width_ = 0;
    bool is_signed_ = false;
    int64_t sequences_ = 0;
    int64_t document_marks_ = 0;
    uint64_t fingerprint_ = 0;
    std::shared_ptr<Content> index_content_, ids_content_;
};

}  // namespace lathe::megatron
