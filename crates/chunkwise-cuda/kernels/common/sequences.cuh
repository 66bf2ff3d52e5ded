// How a [B, T, ...] tensor divides into sequences. Its host mirror is in `src/params.rs`.
//
// Every offset is clamped to the tensor here, and `common/faults.cuh` reports the bad ones.
#pragma once
#include "common/tensor.cuh"

struct Span {
    i64 row;
    i64 start;
    i64 len;
};

struct Sequences {
    Tensor<1> offsets;  // [count + 1], or absent for one sequence per row
    i64 count;
    i64 tokens;
    int unit;  // what a token counts as in a span: 1, or its updates in a kernel that scans those

    __device__ bool packed() const { return offsets.present(); }

    // Packed only. Tokens before boundary 0, and from boundary `count` on, are padding.
    __device__ i64 boundary(i64 index) const {
        return clamped(offsets.load_index(offsets.offset(index)), i64(0), tokens);
    }

    __device__ Span span(i64 sequence) const {
        if (!packed()) return {sequence, 0, tokens * unit};
        const i64 start = boundary(sequence);
        return {0, start * unit, larger(boundary(sequence + 1) - start, i64(0)) * unit};
    }
};
