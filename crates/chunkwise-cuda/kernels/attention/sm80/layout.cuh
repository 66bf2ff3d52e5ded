// The parameters, the shared memory and the barriers of the general forward kernel. `forward.cu` explains the roles.
#pragma once
#include "attention/common/anchored.cuh"
#include "attention/common/solve.cuh"
#include "attention/common/state.cuh"
#include "config.cuh"
#include "ptx/barrier.cuh"
#include "tile/padded.cuh"

static_assert(kChunkLen == kBlock);
static_assert(!(kPerChannel && (kMamba || kUpdates > 1)) && !(kMamba && kDeltaRule));
constexpr int kKeyBlocks = kKeyDim / kBlock;
constexpr int kParts = kSliceColumns / kBlock / kStateWarps;  // runs of 16 state columns in each state warp

// Its host mirror is in `src/attention/general/mod.rs`.
struct Params {
    Problem problem;  // the rows of q, k, v and a decay per channel are dense, and start on 16 bytes
    Schedule schedule;
    bool out_is_vectorized;  // whether `out` has the inputs' type, and its rows are whole 16-byte vectors
};
static_assert(sizeof(Params) == kParamBytes);

constexpr bool kScaled = kSame<Input, f16>;
static_assert(!(kScaled && kPerChannel), "a decay per channel needs the range of bf16");

// It is loaded as Key, and f32 is then rounded to Input in place.
using KeyTile = PaddedTile<Key, kKeyDim>;

__device__ inline auto key_block(KeyTile& tile, int block) { return tile.block<Input>(block); }

using TokenFactors = ColumnFactors<kChunkLen>;

// What only a decay per channel needs.
template <bool kWanted>
struct ChannelParts {
    PaddedTile<Decay, kKeyDim> gate;  // `log_decay`, then `LogDecays`, then the keys times the decay to the chunk's end
    ColumnFactors<kKeyDim> total;     // the chunk's decay
};

template <>
struct ChannelParts<false> {};

// First a 16 x 16 matrix in f32, in token order. It is then overwritten by a right operand in two bf16 parts, in the
// paired order of `attention/common/levels.cuh`.
using PairMatrix = InverseScratch::Diagonal;

// One pipeline stage, which holds one chunk. The rows of its tiles are in paired order.
struct Stage : ChannelParts<kPerChannel> {
    KeyTile q, k;  // with a decay per channel, these are multiplied by the decay from the chunk's start
    PaddedTile<Input, kSliceColumns> v;
    PairMatrix writes;    // N, and then diag(carry) T
    PairMatrix scores;    // A, and then A T
    TokenFactors q_read;  // q's norm, times the scale and the head's decay from the chunk's start
    TokenFactors k_read;  // k's norm, negated, times that decay
    Chunk chunk;
    Input* out;   // the chunk's first output, if `out_is_vectorized`
    float decay;  // the head's, over the whole chunk
};

// A number for each token, in token order.
struct PerToken {
    Vector<float, 4> quads[kChunkLen / 4];

    __device__ float& at(u32 token) { return quads[token / 4].at[token % 4]; }
};

// The private data of one prepare warp, and its barrier.
struct WarpMeta {
    PerToken q_norm;                       // times the scale
    PerToken k_norm;                       // negated
    PerToken write;                        // beta times k's norm
    PerToken log2_decay;                   // the head's, from the chunk's start
    Vector<float, 2> bias[kKeyBlocks][8];  // for the two channels that a lane has in `LogDecays`
    // State warps -> prepare warp: a stage is free. With a named barrier here, compute-sanitizer's racecheck reports
    // hazards.
    ptx::Mbarrier released;
};

struct Shared {
    Stage stages[kDepth][kPrepareWarps];
    WarpMeta meta[kPrepareWarps];
    Scheduler<kPrepareWarps> scheduler;
};
static_assert(sizeof(Shared) <= kSharedBytes);

// Prepare warp -> state warps: a stage is ready. A prepare warp waits for each release before it signals this again, so
// at most one signal is outstanding on either barrier.
struct Prepared {
    static constexpr int kThreads = (kStateWarps + 1) * kWarpSize;

    __device__ static void send(int prepare_warp) { ptx::named_barrier_arrive(1 + prepare_warp, kThreads); }
    __device__ static void wait(int prepare_warp) { ptx::named_barrier_sync(1 + prepare_warp, kThreads); }
};
