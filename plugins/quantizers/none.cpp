#include <lathe/operand.hpp>
#include <lathe/plugin.hpp>

namespace lathe {
namespace {

struct NoQuantizer {
    static Record facts() { return {{"identity", true}}; }
    static Record build(const Record& request) {
        return Quantized::unchanged(QuantizeRequest::from(request).x).record();
    }
};

LATHE_PLUGIN(builder<NoQuantizer>("quantizer", {"NoQuantizer", "Leaves the operand in the compute type"}));

}  // namespace
}  // namespace lathe
