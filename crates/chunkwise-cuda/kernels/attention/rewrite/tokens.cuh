// What the passes around a rewritten call know of its tokens. `src/attention/rewrite/mod.rs` explains them.
#pragma once
#include "attention/common/problem.cuh"
#include "config.cuh"
#include "tile/lanes.cuh"

// A position among the B * T.
struct Token {
    i64 row, index;

    __device__ Token(const Problem& p, i64 position)
        : row(position / p.sequences.tokens), index(position - row * p.sequences.tokens) {}

    // Whether it is outside every sequence, or in a pool's padding row. Its output and gradients are then 0.
    __device__ bool is_padding(const Problem& p) const {
        const Sequences& sequences = p.sequences;
        if (!sequences.packed()) return p.states.is_padding(row);
        if (index < sequences.boundary(0) || index >= sequences.boundary(sequences.count)) return true;
        if (!p.states.pooled) return false;
        i64 first = 0, end = sequences.count;
        while (end - first > 1) {
            const i64 middle = (first + end) / 2;
            (sequences.boundary(middle) <= index ? first : end) = middle;
        }
        return p.states.is_padding(first);
    }

    __device__ float raw_decay(const Gates& gates, int head, int channel) const {
        return gates.log_decay.load(gates.log_decay.offset(row, index, head, channel));
    }
};
