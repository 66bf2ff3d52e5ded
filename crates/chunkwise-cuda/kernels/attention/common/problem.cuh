// What the prefill and backward kernels of linear attention are given. Its host mirror is in `src/attention/params.rs`.
#pragma once
#include "attention/common/gate.cuh"
#include "common/faults.cuh"
#include "common/sequences.cuh"
#include "common/states.cuh"

// In a `listed` table: the decoding kernel has run this sequence.
constexpr int kDecodedSlot = -2;

struct Problem {
    Tensor<4> q, k, v;
    Tensor<4> out;  // absent where only the states are wanted
    i64 k_update_stride, v_update_stride;
    Gates gates;
    Sequences sequences;
    States<4> states;
    IndexCheck check;
    int value_heads;
    int group;  // value heads per key head
    int key_dim;
    int value_dim;
    float scale;
    float norm_eps;
    bool normalize;
    u8 min_tokens;  // a shorter sequence is left to the decoding kernel
    bool listed;    // whether that kernel wrote `states.read`, in which it marks the long sequences that it ran

    __device__ bool takes(i64 sequence, i64 len) const {
        return len >= min_tokens && !(listed && *states.read.at<i32>(sequence) == kDecodedSlot);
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
