// The options, parameters and shared memory of the scan. `attention/ssd/problem.cuh` has the mathematics.
//
// Options: Input; kKeyTiles, K in tiles; kSlices, the slices of a block; kStages; kReverse; kOutputs, whether O or dV
// is wanted; kSaves, whether the state is saved before each chunk.
#pragma once
#include "attention/ssd/problem.cuh"
#include "ptx/cluster.cuh"

constexpr bool kMayShare = kSlices == 1 && !kSaves;

// Its host mirror is in `src/attention/ssd/scan.rs`. In a reverse scan the problem has the exchanged tensors.
struct Params {
    ptx::TensorMap q, k, v, out;
    Problem problem;
    Slices slices;
    u8* saved;
    int units;        // the blocks that share a sequence
    int lanes;        // the sequences that run at once
    int first_share;  // in 16ths: the chunks whose outputs the first block of a cluster computes; 0 without clusters
    bool out_is_mapped;

    __device__ bool is_shared() const { return kMayShare && first_share > 0; }
    // This block's number, or its cluster's.
    __device__ u32 block() const { return blockIdx.x >> is_shared(); }
};

constexpr int kQueryTiles = kOutputs ? kKeyTiles : 0;
constexpr int kStageTiles = kQueryTiles + kKeyTiles + kSlices;
constexpr int kScoreTiles = kOutputs ? 2 * kSlices : 0;

// Where the producer stores a stage's outputs once it has been consumed.
struct PendingStore {
    int row, first;
    bool is_due;
};

using StagePosition = RingPosition<kStages>;
using ScorePosition = RingPosition<2>;

struct Shared {
    Tile tiles[kStages * kStageTiles + kScoreTiles + (kSaves ? kSlices * kKeyTiles : 0)];
    Factors factors[kStages][kSlices];
    PendingStore pending[kStages];
    ptx::Mbarrier keys_loaded[kStages];    // TMA and the gate warps -> all others
    ptx::Mbarrier values_loaded[kStages];  // TMA -> all others
    ptx::Mbarrier prepared[2];             // prepare warps -> state warps: the scores are written, and the tails zeroed
    ptx::Mbarrier consumed[kStages];       // state warps -> all others: the stage and its scores are free
    ptx::Mbarrier started;  // a cluster's first state warps -> its second ones: the starting state has been read

    __device__ Tile* queries(u32 stage) { return tiles + stage * kStageTiles; }
    __device__ Tile* keys(u32 stage) { return queries(stage) + kQueryTiles; }
    // A slice's outputs take the place of its values.
    __device__ Tile& values(u32 stage, int slice) { return keys(stage)[kKeyTiles + slice]; }
    // W * Q K^T, with a row for each output.
    __device__ Tile& scores(u32 buffer, int slice) { return queries(kStages)[buffer * kSlices + slice]; }
    __device__ Tile* state_buffer(int slice) { return queries(kStages) + kScoreTiles + slice * kKeyTiles; }
};
static_assert(sizeof(Shared) <= kSharedBytes && sizeof(Params) == kParamBytes);

// The slices of this block.
struct Unit {
    int key_head;
    int first_slice;
    int slices;  // fewer than kSlices at the end of a key head

    __device__ explicit Unit(const Params& p) {
        const int per_key_head = ceil_div(p.slices.per_key_head, kSlices), unit = p.block() % p.units;
        const int within = unit % per_key_head * kSlices;
        key_head = unit / per_key_head;
        first_slice = key_head * p.slices.per_key_head + within;
        slices = smaller(kSlices, p.slices.per_key_head - within);
    }
};

struct Chunk {
    int first, len;  // in the batch row
};

struct Sequence {
    int index, row, start, len;
    int silent;   // the first chunks, which this block takes for their state alone
    bool stores;  // whether this block stores its states

    // This block's part of a sequence.
    __device__ static Sequence of(const Params& p, int index, int row, int start, int len) {
        if (!p.is_shared()) return {index, row, start, len, 0, true};
        const int cut = ceil_div(len, kChunkLen) * p.first_share / 16;
        if (blockIdx.x % 2 == 0) return {index, row, start, cut * kChunkLen, 0, false};
        return {index, row, start, len, cut, true};
    }

    __device__ bool has_outputs(int step) const { return kOutputs && !(kMayShare && step < silent); }

    __device__ int chunks() const { return ceil_div(len, kChunkLen); }

    // The number within the sequence of the chunk that comes at that step of the scan.
    __device__ int number(int step) const { return kReverse ? chunks() - 1 - step : step; }

    __device__ Chunk chunk(int step) const {
        const int done = number(step) * kChunkLen;
        return {start + done, smaller(kChunkLen, len - done)};
    }
};

// Calls `use` for each sequence of this block that is a pool's padding, or for each other one. A whole warp calls it.
template <class Use>
__device__ inline void for_each_sequence(const Params& p, bool padding, Use use) {
    const Problem& problem = p.problem;
    const u32 count = problem.sequences.count;
#pragma unroll 1
    for (u32 first = p.block() / p.units; first < count; first += kWarpSize * p.lanes) {
        const u32 own = first + lane_index() * p.lanes;
        const bool is_taken = own < count && problem.takes(own, problem.sequences.span(own).len) &&
                              problem.states.is_padding(own) == padding;
#pragma unroll 1
        for (u32 taken = __ballot_sync(kFullWarp, is_taken); taken; taken &= taken - 1) {
            const int index = first + (__ffs(taken) - 1) * p.lanes;
            const Span span = problem.sequences.span(index);
            // The shuffle tells the compiler that the loop over chunks is warp-uniform.
            use(Sequence::of(p, index, int(span.row), int(span.start), __shfl_sync(kFullWarp, int(span.len), 0)));
        }
    }
}

// One arrival for the whole warp, after all that its lanes have done.
__device__ inline void arrive(ptx::Mbarrier& barrier) {
    __syncwarp();
    if (lane_index() == 0) ptx::mbarrier_arrive(barrier);
}
