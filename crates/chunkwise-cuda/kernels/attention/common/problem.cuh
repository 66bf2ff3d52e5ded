// What the prefill and backward kernels of linear attention are given. Its host mirror is in `src/attention/params.rs`.
#pragma once
#include "attention/common/gate.cuh"
#include "common/faults.cuh"
#include "common/sequences.cuh"
#include "common/states.cuh"

// A special value for a segment's start or end slot: the caller's state for that sequence.
constexpr int kCallersState = -2;
// A special value for a start slot: V columns of zeros, and then the identity.
constexpr int kIdentity = -3;

// In a `listed` table: the decoding kernel has run this sequence.
constexpr int kDecodedSlot = -2;

// A stretch of a sequence, and the slots of the states at its ends. `split/layout.cuh` explains them.
struct Segment {
    Span span;
    i64 sequence;
    int start_slot, end_slot;
    int first_column;
};

struct Segments {
    const Segment* list;  // null where each sequence is one segment
    const i64* count;
    Tensor<4> states;
};

struct Problem {
    Tensor<4> q, k, v;
    Tensor<4> out;  // absent where only the states are wanted
    Gates gates;
    Sequences sequences;
    States<4> states;
    Segments segments;
    IndexCheck check;
    int value_heads;
    int group;  // value heads per key head
    int key_dim;
    int value_dim;
    int state_columns;  // `value_dim`, or more where `out` is absent: v counts as 0 in the further columns
    float scale;
    float norm_eps;
    bool normalize;
    u8 min_tokens;  // a shorter sequence is left to the decoding kernel
    bool listed;    // whether that kernel wrote `states.read`, in which it marks the long sequences that it ran

    __device__ bool takes(i64 sequence, i64 len) const {
        return len >= min_tokens && !(listed && *states.read.at<i32>(sequence) == kDecodedSlot);
    }

    __device__ i64 segment_count() const { return segments.list ? *segments.count : sequences.count; }

    __device__ i64 sequence_of(i64 segment) const { return segments.list ? segments.list[segment].sequence : segment; }

    __device__ Segment segment(i64 index) const {
        return segments.list ? segments.list[index]
                             : Segment{sequences.span(index), index, kCallersState, kCallersState, 0};
    }

    // The factor that normalises a q or k with this sum of squares.
    __device__ float norm_factor(float squares) const {
        return normalize ? ptx::reciprocal_sqrt(squares + norm_eps) : 1.0f;
    }

    // Zeroes the output of the tokens outside every sequence. `warp` is one of the `warps` that call it.
    __device__ void zero_padding(i64 warp, i64 warps) const {
        if (!sequences.packed() || !out.present()) return;
        const i64 before = sequences.boundary(0);
        const i64 end = larger(sequences.boundary(sequences.count), before);
        for (i64 i = warp; i < before + sequences.tokens - end; i += warps) {
            const i64 token = i < before ? i : i - before + end;
#pragma unroll 1
            for (int head = 0; head < value_heads; ++head) {
#pragma unroll 1
                for (int column = threadIdx.x % kWarpSize; column < value_dim; column += kWarpSize) {
                    out.store(out.offset(0, token, head, column), 0.0f);
                }
            }
        }
    }
};
