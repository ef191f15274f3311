// The alignments of all the files that the options name, in order.
#pragma once

#include <lathe/options.hpp>
#include <memory>

#include "../stage.hpp"
#include "parse.hpp"
#include "shard.hpp"

namespace lathe::msa {

class Corpus {
public:
    explicit Corpus(Options& options);

    // Text files are held in memory, and the others are mapped.
    void open(const Record& request);
    // Writes all alignments to a pack, holding one at a time, and says what it holds.
    std::string pack(const std::string& path) const;

    int64_t count() const { return ends_.empty() ? 0 : ends_.back(); }
    uint64_t fingerprint() const { return fingerprint_.value; }
    // The fingerprint covers only the queries and sizes of Megatron items. This covers all letters of all files.
    uint64_t content_hash() const;
    Alignment read(int64_t index) const;

private:
    // Gives `take` each indexed file, and each alignment of a text file as a shard of its own.
    Fingerprint scan(const Strings& files, const std::function<void(std::shared_ptr<const Shard>)>& take) const;

    Strings patterns_;
    Format format_;
    bool skip_bad_;
    Stage stage_;
    Options options_;
    std::vector<std::shared_ptr<const Shard>> shards_;
    std::vector<std::shared_ptr<Content>> contents_;  // of each shard; null for one that is held in memory
    Ints ends_;
    Fingerprint fingerprint_;
};

}  // namespace lathe::msa
