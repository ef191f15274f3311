// Whether cuDNN takes a call, and the slices in which it runs under a capped workspace.
#pragma once

#include <cudnn_version.h>

#include "library.hpp"

namespace lathe {

inline constexpr int64_t workspace_cap = int64_t{1} << 30U;
inline constexpr int64_t workspace_slack = int64_t{16} << 20U;

// From cuDNN's support table, and its known faults. It holds for both passes, so that evaluation takes the path that
// training does.
inline std::string refusal(const AttentionSlice& slice) {
    const AttentionShape& shape = slice.whole;
    if (slice.architecture < 80) return "cuDNN's attention needs sm_80";
    if (!is_half(shape.dtype)) return "cuDNN's attention takes no fp32 or tf32";
    if (shape.head_size % 8 != 0) return "cuDNN's attention needs a head size that is a multiple of 8";
    const int64_t largest = slice.architecture == 90 ? 256 : 128;
    if (shape.head_size > largest) return text("cuDNN's attention takes head sizes up to ", largest, " on this card");
    if (shape.length == 1) return "cuDNN's attention takes no length 1";
    if (slice.is_biased() && shape.length % 8 != 0)
        return "cuDNN's attention needs a multiple of 8 tokens for this mask";
    if (slice.architecture / 10 == 10 && slice.is_biased() && slice.deterministic && CUDNN_VERSION < 92700)
        return "cuDNN has no deterministic backward pass for this mask on sm_100 before 9.27";
    // It scores the padding of its last tile of keys as 0, which overflows where a query's true scores are below -88.
    if (slice.architecture == 90 && shape.length % 128 == 64 && (!shape.causal || slice.is_biased()))
        return "cuDNN's backward pass can give NaN for this mask on sm_90, at lengths of 64 modulo 128";
    return {};
}

// A bound on what cuDNN asks for, which tests/cudnn holds to the library's own figures.
inline int64_t estimated_workspace(const AttentionSlice& slice) {
    if (!slice.backward) return workspace_slack;
    const AttentionShape& shape = slice.whole;
    const int64_t length = round_up(shape.length, 128);
    // To repeat its bits, and for the shortest samples, it keeps each head's scores. Otherwise it keeps dq in fp32.
    // Blackwell's deterministic kernel needs neither.
    const bool blackwell = slice.architecture / 10 == 10;
    const bool keeps_scores = slice.deterministic ? !blackwell : length == 128;
    const int64_t scores = keeps_scores ? length * (slice.architecture == 90 ? 2 : 4) : 0;
    const int64_t dq = blackwell && slice.deterministic ? 0 : 4 * shape.head_size;
    const int64_t per_row = std::max(scores, dq) + (shape.group() > 1 ? 8 * shape.head_size : 0) + 16;
    return slice.batch * slice.kv_heads * shape.group() * length * per_row + workspace_slack;
}

// To the next smaller slice that divides the whole: first fewer samples, then fewer heads.
inline bool shrink(AttentionSlice& slice) {
    const bool by_batch = slice.batch > 1;
    int64_t& size = by_batch ? slice.batch : slice.kv_heads;
    if (size == 1) return false;
    do --size;
    while ((by_batch ? slice.whole.batch : slice.whole.kv_heads) % size != 0);
    return true;
}

inline AttentionSlice first_slice(const Signature& call) {
    const AttentionShape shape = AttentionShape::of(call);
    AttentionSlice slice{shape,
                         shape.batch,
                         shape.kv_heads,
                         bool(call.input(do_input)),
                         call.settings.get<bool>("deterministic"),
                         call.settings.get<int64_t>("architecture")};
    while (estimated_workspace(slice) + slice.bias_bytes() > workspace_cap && shrink(slice)) {
    }
    return slice;
}

}  // namespace lathe
