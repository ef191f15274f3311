// The bytes of an alignment file, as alignments.
#pragma once

#include <functional>

#include "alignment.hpp"

namespace lathe::msa {

enum class Format { automatic, a3m, fasta, stockholm };
inline constexpr std::array format_names{"auto", "a3m", "fasta", "stockholm"};

struct Parsed {
    Alignment alignment;
    Format format;            // the rule that read it
    int64_t written_columns;  // before any was dropped; 0 in A3M, whose rows are ragged
};

// Takes a message that names the file, the place and the cause. If it returns, reading goes on at the next alignment.
using Refuse = std::function<void(const std::string&)>;

// Gives each alignment to `take`, in order. The bytes may be compressed. `name` is for messages, and for its extension.
void parse_alignments(std::string_view bytes, const std::string& name, Format format,
                      const std::function<void(Parsed)>& take, const Refuse& refuse);

struct FileName {
    std::string stem;
    std::string extension;  // with its dot, in lower case, and not counting that of a compression
};
FileName split_name(const std::string& path);

}  // namespace lathe::msa
