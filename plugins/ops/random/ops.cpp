#include <lathe/op.hpp>

namespace lathe {
namespace {

Types infer_normal(const Signature& call) { return {{f32, call.get<Shape>("shape")}}; }

Types infer_random_ids(const Signature& call) {
    require(call.get<int64_t>("least") < call.get<int64_t>("end"), "there is no id to draw");
    return {{i32, call.get<Shape>("shape")}};
}

LATHE_PLUGIN(op({.name = "normal", .help = "Gaussian draws", .infer = infer_normal}),
             op({.name = "random_ids", .help = "Whole numbers, drawn evenly from a range", .infer = infer_random_ids}),
             op_case({"normal/draws", [] {
                          return Tensors{normal("x", {3, 101}, 0.5), random_ids("ids", {301}, -1, 9)};
                      }}));

}  // namespace
}  // namespace lathe
