// The thin interface to cuDNN's fused attention. Everything that can be decided without cuDNN is in slices.hpp.
#pragma once

#include <array>
#include <future>
#include <lathe/kernel/call.hpp>
#include <memory>

#include "shape.hpp"

namespace lathe {

// Some consecutive samples and key heads of the tensors in `whole`, which fixes the strides. It has all heads, or one
// sample.
struct AttentionSlice {
    AttentionShape whole;
    int64_t batch;
    int64_t kv_heads;
    bool backward;
    bool deterministic;
    int64_t architecture;

    // cuDNN knows a causal window. Any other mask is added to its scores, as [batch, 1, time, time].
    bool is_biased() const { return whole.has_documents || (whole.window > 0 && !whole.causal); }
    int64_t bias_bytes() const { return is_biased() ? round_up(2 * batch * whole.length * whole.length, 256) : 0; }
};

void write_bias(const Call& call, const Mask& mask, const Array& bias);

// The forward pass uses the first five, and perhaps the bias.
enum SliceTensor {
    slice_q,
    slice_k,
    slice_v,
    slice_o,
    slice_lse,
    slice_do,
    slice_dq,
    slice_dk,
    slice_dv,
    slice_bias,
    slice_tensors
};
using SlicePointers = std::array<void*, slice_tensors>;

// The operand that a tensor lies like.
inline AttentionInput part_of(SliceTensor tensor) {
    return static_cast<AttentionInput>(tensor >= slice_dq ? tensor - slice_dq : tensor);
}

class AttentionPlan {
public:
    virtual ~AttentionPlan() = default;
    virtual int64_t workspace() const = 0;
    virtual void run(const SlicePointers& pointers, void* workspace, void* stream) const = 0;
};

using PendingPlan = std::shared_future<std::shared_ptr<AttentionPlan>>;

// Builds it on a thread of its own.
PendingPlan plan_attention(const AttentionSlice& slice);

// Builds it for a GPU that need not be there, and returns its workspace. `properties` is cuDNN's JSON of that GPU.
int64_t workspace_of_plan(const AttentionSlice& slice, const std::string& properties);

}  // namespace lathe
