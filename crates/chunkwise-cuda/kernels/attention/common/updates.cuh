// With several updates a token, the prefill kernels scan the updates: each counts as a token in spans, chunks and
// `after`. A token's first update has its decay, and its last has its query and its output.
#pragma once
#include "common/tensor.cuh"

// The update at `position` of a batch row.
template <int kUpdates, class Index = u32>
struct TokenUpdate {
    Index position;

    __device__ Index token() const { return position / kUpdates; }
    __device__ bool is_first() const { return position % kUpdates == 0; }
    __device__ bool is_last() const { return position % kUpdates == kUpdates - 1; }

    // The update `count` places further on, counted from the start of this one's token.
    __device__ TokenUpdate ahead(Index count) const { return {position % kUpdates + count}; }

    // Its offset in a tensor with those strides.
    __device__ i64 offset(i64 token_stride, i64 update_stride = 0) const {
        return token() * token_stride + position % kUpdates * update_stride;
    }
};
