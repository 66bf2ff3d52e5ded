// What the kernels that work on tiles keep in scratch memory for each place.
//
// With f16 inputs, every matrix that the kernels make is stored and multiplied in a unit (`attention/common/unit.cuh`).
// A small beta would leave a token's column of A and of T, and its dv, below the range of f16. So those are also
// divided by beta, which is then at least kMinBeta.
#pragma once
#include "attention/backward/common/tile.cuh"
#include "attention/common/unit.cuh"

constexpr bool kScaled = kSame<Input, f16>;
constexpr int kMaxKeyDim = 256;

// With f16 inputs: the factors that take one step of a scan from unit to unit.
struct StepScales {
    float state;     // on the product of the keys with the state
    float values;    // on v, or on the product of A with do
    float decay;     // on the state; it includes the chunk's decay
    float written;   // on W or dv, as they are written to the state
    float read;      // on do, likewise
    float entering;  // the state's unit before the step
    float leaving;   // and after it
};

// With f16 inputs: the units of what a scan stores.
struct KeptUnits {
    float state, solved;
};

// With f16 inputs: upper bounds from which `units.cu` chooses the units. Lengths of q and k include the norms and the
// scale. Arrays are for each `Direction`.
struct Bounds {
    float q, k;        // lengths
    float a_unit;      // the unit of A
    float values[2];   // any element of v, and of do
    float growth[2];   // what the chunk adds to the length of a column of the state, before any decay
    float carried[2];  // the same after the decay
    float write;       // beta times k's norm
    float q_read;
};

// The products use q and k as loaded, and these factors are applied to the results. A "norm" is the factor that
// normalises a raw q or k, or 0 past the chunk's end. They include a decay per head, but not one per channel.
struct alignas(16) ScanFactors {
    TokenFactors q_read;  // the scale, times q's norm, times the decay from the chunk's start
    TokenFactors k_read;  // minus k's norm times the same decay; 0 without the delta rule
    TokenFactors carry;   // beta, times k's norm, times the decay to the chunk's end
    TokenFactors beta;    // with f16 inputs, where `carry` is without it
    StepScales scales[2];
    float decay;          // of the whole chunk
    bool beta_above_one;  // some beta is above 1, so T has its low part
};

struct TokenMeta {
    TokenFactors log2_decay;  // from the chunk's start through each token
    TokenFactors q_norm, k_norm;
    TokenFactors write;  // k's norm times beta, or times kMinBeta if that is more
    TokenFactors own;    // q.k
    KeptUnits units[2];
};

// What `prepare.cu` finds for one chunk of one head.
struct alignas(128) Record {
    Triangle a, t, t_low;  // T is without its diagonal of ones
    ColumnFactors<kMaxKeyDim> channel_decay;
    TokenMeta meta;
    ScanFactors factors;
    Bounds bounds;
};
static_assert(sizeof(Record) == kRecordBytes);

// With a decay per channel, the scans read these in place of q and k.
enum Decayed {
    kReadQueries,  // q times the decay from the chunk's start
    kReadKeys,     // k times the same
    kCarriedKeys,  // k times the decay to the chunk's end
    kDecayedKinds
};

__device__ inline GlobalTile* decayed_tiles(const Params& params, u32 place, Decayed kind) {
    return params.decayed + (place * kDecayedKinds + kind) * tiles_of(params.problem.key_dim);
}

enum Part { kHigh, kLow };

// The stored tiles, along K, for one tile of a state's value columns.
__device__ inline GlobalTile* state_tiles(const Params& params, Direction direction, u32 place, int value_tile,
                                          Part part = kHigh) {
    const Scan& scan = params.scans[direction];
    const u32 before = place * tiles_of(params.problem.value_dim) + value_tile;
    return static_cast<GlobalTile*>(part == kHigh ? scan.states : scan.low_parts) +
           before * tiles_of(params.problem.key_dim);
}
