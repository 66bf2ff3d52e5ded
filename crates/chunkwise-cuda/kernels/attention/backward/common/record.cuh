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

// With f16 inputs: upper bounds from which `units.cuh` chooses the units. Lengths include the norms and the scale.
// Arrays are for each `Direction`.
struct Bounds {
    float k;           // its length
    float a_unit;      // the unit of A
    float values[2];   // any element of v, and of do
    float growth[2];   // what the chunk adds to the length of a column of the state, for `values` of 1 and no decay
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

// One part of a state that a scan has stored, transposed. With kWgmma it is a matrix whose rows are padded to 16 bytes,
// which TMA moves. Otherwise it is whole tiles.
struct StoredState {
    const Params& params;
    Direction direction;
    u32 place;
    Part part = kHigh;

    __device__ static u32 elements(const Problem& problem) {
        if constexpr (kWgmma) return problem.value_dim * ceil_div<u32>(problem.key_dim, 8) * 8;
        return tiles_of(problem.value_dim) * tiles_of(problem.key_dim) * kTileColumns * kTileColumns;
    }

    __device__ Input* data() const {
        const Scan& scan = params.scans[direction];
        return static_cast<Input*>(part == kHigh ? scan.states : scan.low_parts) +
               u64(place) * elements(params.problem);
    }

    // Without kWgmma: the tiles along K, for one tile of value columns.
    __device__ GlobalTile* tiles(int value_tile) const {
        return reinterpret_cast<GlobalTile*>(data()) + value_tile * tiles_of(params.problem.key_dim);
    }

    // With kWgmma, one lane starts these two copies. What lies outside the state is loaded as zeros, and not stored.
    __device__ void load(Tile& tile, int value_tile, int key_tile, ptx::Mbarrier& barrier) const {
        const int at[] = {kTileColumns * key_tile, kTileColumns * value_tile, int(place), array()};
        ptx::tma_load(&tile, params.state_tiles, at, barrier);
    }

    __device__ void store_row(Tile& tile, int value_tile, int key_tile, int row) const {
        const int at[] = {kTileColumns * key_tile, kTileColumns * value_tile + kBlock * row, int(place), array()};
        ptx::tma_store(params.state_rows, at, tile.at(kBlock * row, 0));
    }

private:
    // The arrays that a call may lack come last.
    __device__ int array() const { return 2 * part + (direction == kForward); }
};
