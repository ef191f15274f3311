// Finds the ids in a token file: after NumPy's or llm.c's header, or bare, as nanoGPT writes them.
#pragma once

#include <optional>
#include <string_view>

#include "ids.hpp"

namespace lathe {

// These throw BadInput with a cause that can follow the file's name.

struct TokenHeader {
    IdLayout layout;
    int64_t vocab;  // 0 where the header does not tell
};

// None for a file that has no header. One of another format, such as an archive, is refused.
std::optional<TokenHeader> read_token_header(std::string_view bytes);

// `bits` is 0 to go by the vocabulary. Nothing in the file says its width, so one that the ids contradict is refused.
IdLayout bare_layout(std::string_view bytes, int64_t bits, int64_t vocab);

}  // namespace lathe
