// The parameters and shared memory of the kernel for dq, dk and the gates' gradients. With the names of
// `attention/ssd/problem.cuh`, M = dO V^T, and sums over the slices of a key head:
//
//     dA = sum of W * M        dQ = dA K + sum of diag(E) dO S^T        dK = dA^T Q + sum of diag(F) V D^T
//
// For each slice, with Z = W * M * Q K^T below the diagonal, the log-decay of token t has the gradient
//
//     sum over i >= t of (E q . (dO S^T) + row sum of Z - column sum of Z)[i]
//       + sum over j < t of (F k . (V D^T))[j]  +  2^G[last] (S . D)
//
// Every term has a decay in it, so none is lost to rounding under a strong decay. The gradient of dt[j] as the values'
// factor is what W and F contribute to column j, without that factor.
//
// Options: Input; kKeyTiles, the tiles of K that a block takes.
#pragma once
#include "attention/ssd/problem.cuh"

constexpr int kStages = 3;
constexpr int kThreads = 4 * kWarpgroupSize;

// Its host mirror is in `src/attention/ssd/backward.rs`.
struct Params {
    ptx::TensorMap q, k, v, d_out;
    Problem problem;
    Slices slices;
    u8* saved[2];                 // S and D
    Tensor<5> d_keys[2];          // dq and dk, [B, T, H, K, runs]: aligned rows of Input, or of f32 for partial sums
    Tensor<4> d_log_decay, d_dt;  // [B, T, HV, parts] in f32: a part for each slice of a head and each range of K
    float* d_skip;                // [slots, HV, V], or for a skip per head [slots, slices of a head, HV]; or null
    int key_heads;
    int key_ranges;     // of kKeyTiles tiles
    int runs, run_len;  // the runs of slices that a key head is cut into
    bool skip_per_channel;
};

struct Stage {
    Tile tokens[2];             // dO and V
    Tile states[2][kKeyTiles];  // S and D
};

// What the warpgroups find for one slice. Where there is an entry for each warp, those are partial sums.
struct SliceSums {
    float through_state[2][kChunkLen];  // q . (dO S^T) and k . (V D^T)
    float rows[kChunkLen];              // of Z
    float diagonal[kChunkLen];          // these two leave out dt
    float columns[kWarpgroupWarps][kChunkLen];
    float states[2 * kWarpgroupWarps];  // S . D
};

struct Shared {
    Tile keys[2][kKeyTiles];  // Q and K
    Stage stages[kStages];
    Tile d_scores;       // dA
    Factors factors[3];  // of the slice before, this one and the next
    SliceSums sums[2];
    ptx::Mbarrier loaded[kStages], keys_loaded;
};
static_assert(sizeof(Shared) <= kSharedBytes && sizeof(Params) == kParamBytes);

// The last sequence whose first slot is not after `slot`. A whole warp calls it, and tries 32 sequences at a time.
__device__ inline int sequence_of_slot(const Sequences& sequences, int slot) {
    if (!sequences.packed()) return slot / int(ceil_div(sequences.tokens, i64(kChunkLen)));
    int first = 0;
#pragma unroll 1
    for (int count = sequences.count; count > 1;) {
        const int step = ceil_div(count, kWarpSize), own = lane_index() * step;
        const bool is_reached = own > 0 && own < count && first_slot(sequences, first + own) <= slot;
        const int skipped = __popc(__ballot_sync(kFullWarp, is_reached)) * step;
        first += skipped, count = smaller(step, count - skipped);
    }
    return first;
}

// A block's work: one chunk, one range of K, and one run of a key head's slices.
struct Task {
    int slot, key_head, key_range, run;
    int first_slice, slices;
    int row, first, len;  // no tokens where the slot holds no chunk

    __device__ explicit Task(const Params& p) {
        int rest = blockIdx.x;
        key_range = rest % p.key_ranges, rest /= p.key_ranges;
        run = rest % p.runs, rest /= p.runs;
        key_head = rest % p.key_heads, slot = rest / p.key_heads;
        first_slice = key_head * p.slices.per_key_head + run * p.run_len;
        slices = smaller(p.run_len, p.slices.per_key_head - run * p.run_len);
        const Sequences& sequences = p.problem.sequences;
        const int sequence = sequence_of_slot(sequences, slot);
        const Span span = sequences.span(sequence);
        const i64 done = (slot - first_slot(sequences, sequence)) * kChunkLen;
        row = span.row, first = span.start + done;
        len = __shfl_sync(kFullWarp, done < 0 ? 0 : int(clamped(span.len - done, i64(0), i64(kChunkLen))), 0);
    }

    __device__ int first_channel() const { return key_range * kKeyTiles * kSubtileColumns; }
};
