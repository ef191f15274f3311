// The MXFP4 quantizers of Quartet (Castro et al., 2025).
#include "parts.hpp"

namespace lathe::parts {
namespace {

using Quest = Mxfp4<MxStd, Nearest, MxClip>;
using AlbertTseng = Mxfp4<MxMax, StochasticOrNearest, StraightThrough>;

struct AlignedAlbertTseng : Mxfp4<MxMax, Nearest, StraightThrough> {
    // Undoes the shrinkage that rounding to nearest has on Gaussian values.
    explicit AlignedAlbertTseng(Options& options) : Mxfp4(options) { factor *= 1.009276; }
};

LATHE_PLUGIN(
    quantizer<Quest>({"QuestMXFP4Quantizer", "Hadamard, a scale from the deviation, and no gradient where clipped"}),
    quantizer<AlbertTseng>({"AlbertTsengQuantizer", "Hadamard, and a scale from the maximum that never clips"}),
    quantizer<AlignedAlbertTseng>({"AlignedAlbertTsengQuantizer",
                                   "AlbertTseng rounded to nearest, without its shrinkage"}));

}  // namespace
}  // namespace lathe::parts
