// The parameters, the shared memory and the barriers of the general forward kernel. `forward.cu` explains the roles.
#pragma once
#include "attention/anchored.cuh"
#include "attention/inverse.cuh"
#include "attention/state.cuh"
#include "config.cuh"
#include "ptx/barrier.cuh"
#include "tile/padded.cuh"

static_assert(kChunkLen == kBlock);
constexpr int kKeyBlocks = kKeyDim / kBlock;
constexpr int kParts = kSliceColumns / kBlock / kChainWarps;  // of the state, in each chain warp

// Its twin is in `src/attention/general/mod.rs`.
struct Params {
    Problem problem;  // the rows of q, k, v and a decay per channel are dense, and start on 16 bytes
    Division division;
    HandOvers hand_overs;
    bool out_in_pieces;  // whether `out` has the inputs' type, and its rows are whole pieces of 16 bytes
};
static_assert(sizeof(Params) == kParamBytes);

using KeyTile = PaddedTile<bf16, kKeyDim>;
using TokenFactors = ColumnFactors<kChunkLen>;

// What only a decay per channel needs.
template <bool kWanted>
struct ChannelParts {
    PaddedTile<Decay, kKeyDim> gate;  // `log_decay`, then `LogDecays`, then the keys times the decay to the chunk's end
    ColumnFactors<kKeyDim> total;     // the chunk's decay
};

template <>
struct ChannelParts<false> {};

// A 16 x 16 matrix in f32 and token order, and then in its place a split right operand in paired order.
using PairMatrix = InverseScratch::Diagonal;

// One chunk. The rows of its tiles are in paired order.
struct Stage : ChannelParts<kPerChannel> {
    KeyTile q, k;  // with a decay per channel, the helper multiplies them by the decay from the chunk's start
    PaddedTile<Input, kSliceColumns> v;
    PairMatrix writes;    // N, and then diag(carry) T
    PairMatrix scores;    // A, and then A T
    TokenFactors q_read;  // q's norm, times the scale and the head's decay from the chunk's start
    TokenFactors k_read;  // k's norm, negated, times that decay
    Chunk chunk;
    Input* out;   // the chunk's first output, if `out_in_pieces`
    float decay;  // the head's, over the whole chunk
};

// A number for each token, in token order.
struct PerToken {
    Vector<float, 4> quads[kChunkLen / 4];

    __device__ float& at(u32 token) { return quads[token / 4].at[token % 4]; }
};

// A helper's own numbers.
struct Notes {
    PerToken q_norm;                       // times the scale
    PerToken k_norm;                       // negated
    PerToken write;                        // beta times k's norm
    PerToken log2_decay;                   // the head's, from the chunk's start
    Vector<float, 2> bias[kKeyBlocks][8];  // for the two channels that a lane has in `LogDecays`
    // chain -> helper: a stage is free. With a named barrier here, compute-sanitizer's racecheck reports hazards.
    ptx::Mbarrier released;
};

struct Shared {
    Stage stages[kDepth][kHelpers];
    Notes notes[kHelpers];
};
static_assert(sizeof(Shared) <= kSharedBytes);

// helper -> chain: a stage is ready. A helper waits for each release before it sends the next of these, so neither
// signal can overtake itself.
struct Prepared {
    static constexpr int kThreads = (kChainWarps + 1) * kWarpSize;

    __device__ static void send(int helper) { ptx::named_barrier_arrive(1 + helper, kThreads); }
    __device__ static void wait(int helper) { ptx::named_barrier_sync(1 + helper, kThreads); }
};
