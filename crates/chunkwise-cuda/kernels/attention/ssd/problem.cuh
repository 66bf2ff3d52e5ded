// Mamba-2 on Hopper, in the chunk form of its state space duality (SSD). There is no triangular solve. With G the
// base-2 log-decay from a chunk's start through each token, and S the state before the chunk:
//
//     W[i, j] = scale dt[j] 2^(G[i] - G[j])  for j <= i      E[i] = scale 2^G[i]      F[j] = dt[j] 2^(G[last] - G[j])
//
//     O = diag(E) Q S + (W * Q K^T) V + skip * V             S' = 2^G[last] S + K^T diag(F) V
//
// The backward pass scans the chunks in both directions, and keeps the state before each chunk, S, and the gradient of
// that after it, D, in bf16. The reverse scan is the forward one with q and k, E and F, and V and dO exchanged:
//
//     dV = diag(F) K D + (W * Q K^T)^T dO + skip * dO        D' = 2^G[last] D + Q^T diag(E) dO
//
// `gradients.cu` then finds the other gradients of every chunk at once.
//
// A slice is 64 value columns of a value head. The slices of a key head share Q, K and Q K^T.
#pragma once
#include "attention/common/decay.cuh"
#include "attention/common/problem.cuh"
#include "tile/copies.cuh"
#include "tile/warpgroup.cuh"

constexpr int kChunkLen = 64;
constexpr int kBlocks = kChunkLen / kBlock;

// Every operand is made of these: 64 tokens or value columns, by 64 channels or tokens.
using Tile = SwizzledTile<Input, kChunkLen, kSubtileColumns>;
using TileSums = RowSums<kBlocks>;
using TileOperand = RowOperand<kBlocks, Input>;

// The slices are numbered through all value heads. Its host mirror is in `src/attention/ssd/mod.rs`.
struct Slices {
    int per_head, per_key_head, count;
    int key_tiles;  // of a saved state

    __device__ int head(int slice) const { return slice / per_head; }
    __device__ int first_column(int slice) const { return slice % per_head * kSubtileColumns; }

    // A tile of a saved state, laid out as in shared memory. It has a row for each value column.
    __device__ u8* saved(u8* states, i64 slot, int slice, int tile = 0) const {
        return states + ((slot * count + slice) * key_tiles + tile) * sizeof(Tile);
    }
};

// The slot in which the backward pass keeps the states of a sequence's first chunk. Its other chunks follow.
__device__ inline i64 first_slot(const Sequences& sequences, i64 sequence) {
    if (sequences.packed()) return sequences.boundary(sequence) / kChunkLen + sequence;
    return sequence * ceil_div(sequences.tokens, i64(kChunkLen));
}

// What the gates of one slice give for a chunk. All but G are 0 past its end, where G stays constant.
struct Factors {
    ColumnFactors<kChunkLen> log2_decay, dt;
    ColumnFactors<kChunkLen> from_start, to_end;  // E and F
    // A column's share of W outside the diagonal blocks: dt times the decay to its block's end. For W's transpose it is
    // the decay from its block's start.
    ColumnFactors<kChunkLen> in_block;
    alignas(16) float chunk_decay;

    // A whole warp calls it.
    template <bool kTransposed = false>
    __device__ void fill(const Problem& p, const GateReader<kChunkLen>& reader, GateConstants constants, int len) {
        Vector<float, 2> scales;
        const auto through = reader.limited_log2_decays(p.gates, constants, len, scales);
        const float anchor = __shfl_sync(kFullWarp, through.at[1], ((lane_index() | 7) - (kTransposed ? 8 : 0)) & 31);
        const float last = __shfl_sync(kFullWarp, through.at[1], kWarpSize - 1);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int token = reader.token(i);
            log2_decay[token] = through.at[i];
            dt[token] = scales.at[i];
            from_start[token] = token < len ? p.scale * ptx::exp2(through.at[i]) : 0.0f;
            // The first block of a transpose has no other block before it, and its values are not used.
            in_block[token] =
                kTransposed ? ptx::exp2(through.at[i] - anchor) : scales.at[i] * ptx::exp2(anchor - through.at[i]);
            to_end[token] = scales.at[i] * ptx::exp2(last - through.at[i]);
        }
        if (lane_index() == 0) chunk_decay = ptx::exp2(last);
    }
};

// This warp's block on the diagonal.
__device__ inline BlockSum diagonal_block(const TileSums& sums) {
    const int warp = warp_in_group();
    BlockSum diagonal;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        diagonal.values[i] = sums(0, i);
#pragma unroll
        for (int block = 1; block < kBlocks; ++block)
            diagonal.values[i] = chosen(block == warp, sums(block, i), diagonal(i));
    }
    return diagonal;
}

// Where value `i` of this lane's eight lies in such a block. For two of its quarters that is known at compile time.
__device__ inline bool is_on_or_below_diagonal(int i) {
    return i / 2 == 1 || (i / 2 != 2 && row_in_block(0) >= column_in_block(i % 2));
}
__device__ inline bool is_on_or_above_diagonal(int i) {
    return i / 2 == 2 || (i / 2 != 1 && row_in_block(0) <= column_in_block(i % 2));
}

// Zeroes the rows from `len` on of `count` tiles. TMA has filled them from the next sequence, and 0 times NaN is NaN.
__device__ inline void zero_tails(Tile* tiles, int count, int len, int thread, int threads) {
    constexpr int kRowVectors = kSubtileColumns / 8;
#pragma unroll 1
    for (int tile = 0; tile < count; ++tile) {
        auto* vectors = reinterpret_cast<Vec128*>(tiles + tile);
#pragma unroll 1
        for (int i = len * kRowVectors + thread; i < kChunkLen * kRowVectors; i += threads) vectors[i] = {};
    }
}
