// The optional outputs are asked for by the attributes of their names, which rewrites set.
#pragma once

#include <cstdint>

namespace lathe::activation {

// The rows that one row of `peaks` or `sums` covers. It divides a group's tile.
inline constexpr int strip_rows = 32;

// With tiles, the padding rows of groups stay out of the sums. The rest of an EpilogueInput may follow them, and the
// attribute "dtype" then names that of the results.
enum Input { x_input, dy_input, tiles_input };
// The result is y or dx; `again` is y once more, from the backward op.
enum Output { result_output, peaks_output, sums_output, again_output };

}  // namespace lathe::activation
