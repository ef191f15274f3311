// The alignments of one file.
#pragma once

#include <xxhash.h>

#include "../content.hpp"
#include "alignment.hpp"

namespace lathe::msa {

inline uint64_t hash_of(const Alignment& alignment) {
    return XXH3_64bits_withSeed(alignment.letters.data(), alignment.letters.size(), alignment.columns);
}

// A polynomial in the hashes of a list of alignments, so that it does not depend on their division into files.
struct Fingerprint {
    uint64_t value = 0;
    uint64_t power = 1;

    void add(uint64_t hash) { add({hash, 0x9E3779B97F4A7C15U}); }
    void add(const Fingerprint& later) { *this = {value * later.power + later.value, power * later.power}; }
};

class Shard {
public:
    virtual ~Shard() = default;
    virtual int64_t count() const = 0;
    virtual Fingerprint fingerprint() const = 0;
    // Of a mapped file. Its hash is the `value` of a Fingerprint of all its alignments, as text files of them would
    // give.
    virtual std::shared_ptr<Content> content() const { return nullptr; }
    // Throws BadInput, with the file and the cause, at damage.
    virtual Alignment read(int64_t index) const = 0;
};

}  // namespace lathe::msa
