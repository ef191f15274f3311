// Reading gzip, zstd, xz and bzip2.
#pragma once

#include <string>
#include <string_view>

namespace lathe {

// The name of the compression that the bytes begin with, or an empty one.
std::string_view compression_of(std::string_view bytes);

// All streams of a compressed file, joined. Throws BadInput with the cause.
std::string decompress(std::string_view bytes);

}  // namespace lathe
