// The header that numpy.save writes before an array.
#pragma once

#include <string_view>

#include "ids.hpp"

namespace lathe {

// The name tells nothing: Dolma and OLMo call their bare ids .npy.
inline bool is_npy(std::string_view bytes) { return bytes.starts_with("\x93NUMPY"); }

// The rows of an array with several axes are joined. Throws BadInput with a cause that can follow the file's name.
IdLayout read_npy_header(std::string_view bytes);

}  // namespace lathe
