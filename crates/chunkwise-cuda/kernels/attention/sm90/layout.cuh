// The parameters and the shared memory of the Hopper forward kernel. `forward.cu` explains the roles.
#pragma once
#include "attention/common/decay.cuh"
#include "attention/common/problem.cuh"
#include "attention/common/schedule.cuh"
#include "attention/common/solve.cuh"
#include "attention/common/state.cuh"
#include "config.cuh"
#include "tile/copies.cuh"
#include "tile/warpgroup.cuh"

constexpr int kKeyDim = 128;  // smaller heads are padded with zeros by TMA
constexpr int kChunkBlocks = kChunkLen / kBlock;
constexpr int kKeyBlocks = kKeyDim / kBlock;
constexpr int kStateWarps = kSliceColumns / kBlock;
// Without outputs a stage needs less shared memory and the state warps fewer registers, which leaves room for a third
// stage and its prepare warpgroup.
constexpr int kStages = kOutputs ? 2 : 3;

// Its host mirror is in `src/attention/hopper.rs`.
struct Params {
    ptx::TensorMap q_map, k_map, v_map, out_map;  // boxes of one subtile of one chunk
    Problem problem;
    Schedule schedule;
    bool out_is_mapped;  // whether `out` has the inputs' type and a layout that TMA can write

    // Whether a chunk's output is stored through shared memory and TMA. Otherwise it is stored from registers.
    __device__ bool stores_in_bulk(Extent extent) const { return out_is_mapped && extent.outputs == kChunkLen; }
};
static_assert(sizeof(Params) == kParamBytes);

using KeyTile = SwizzledTile<bf16, kChunkLen, kKeyDim>;
using ValueTile = SwizzledTile<Input, kChunkLen, kSliceColumns>;
using PairTile = SwizzledTile<bf16, kChunkLen, kChunkLen>;
using ChunkSums = RowSums<kChunkBlocks>;
using TokenFactors = ColumnFactors<kChunkLen>;

// The per-token factors from which the prepare warps compute A and N. A "norm" is the factor that normalises a raw q or
// k.
struct Weights {
    TokenFactors log2_decay;   // from the chunk's start through each token
    TokenFactors write;        // beta, and then beta times k's norm
    TokenFactors block_carry;  // `write` times the decay to the end of the token's block
    bool beta_above_one;       // some beta is above 1, so T needs its low part
};

// The per-token factors that the state warpgroups apply.
struct Factors {
    TokenFactors q_read;  // the scale, times q's norm, times the decay from the chunk's start
    TokenFactors k_read;  // minus k's norm times the same decay
    TokenFactors carry;   // `write` times the decay to the chunk's end
    float chunk_decay;
    bool beta_above_one;
};

// The tiles of one pipeline stage. Its prepare warpgroup fills them, and the state warpgroups consume them.
struct StageTiles {
    KeyTile keys[1 + kOutputs][2];  // k, and q: one being used, one being loaded
    ValueTile values;               // v, and then the output in its place
    PairTile pairs[2 + kOutputs];   // the two parts of T, and A
};

// Stores the blocks of one row of a `PairTile`. Each swizzled address costs one XOR.
class RowOfBlocks {
public:
    __device__ RowOfBlocks(PairTile& tile, int row)
        : tile_(tile), first_(u32(tile.at(kBlock * row + addressed_row(), addressed_column()) - tile.at(0, 0))) {}

    __device__ void store(int column, const Operand& block) const {
        ptx::store_matrices<ptx::Orientation::kAsStored>(tile_.at(0, 0) + (first_ ^ kBlock * column), block.pairs);
    }

private:
    PairTile& tile_;
    u32 first_;
};

// The two products of a chunk with its keys: K K^T, which becomes N, and Q K^T, which becomes A.
enum Matrix { kKkt, kScores };

// The small data of one pipeline stage, and its barriers.
struct StageMeta {
    float row_norms[2][kChunkLen];  // of each `Matrix`: minus k's norm, and q's times the scale
    Weights weights[2];
    Factors factors[2];
    InverseScratch::Diagonal diagonal[kChunkBlocks];
    Chunk chunks[4];  // a ring: the previous chunk, the current one, and the next two
    // Every thread arrives at these itself, because compute-sanitizer cannot follow one thread that arrives for its
    // warp.
    ptx::Mbarrier keys_loaded[2];  // TMA -> prepare warps
    ptx::Mbarrier values_loaded;   // TMA -> state warps
    ptx::Mbarrier prepared;        // prepare -> state warps: the factors, T and A are written
    ptx::Mbarrier released;        // state -> prepare warps: the output is written, and the rest is free
};

struct Shared {
    StageTiles tiles[kStages];
    StageMeta meta[kStages];
    Scheduler<kStages> scheduler;
};
static_assert(sizeof(Shared) <= kSharedBytes);

// A view of a stage for one of its chunks. `turn` counts the stage's chunks, and selects among its double buffers.
struct Stage {
    StageTiles& tiles;
    StageMeta& meta;
    u32 turn;

    __device__ Stage shifted(int turns) const { return {tiles, meta, turn + turns}; }
    __device__ Chunk& chunk() const { return meta.chunks[turn % 4]; }
    __device__ Weights& weights() const { return meta.weights[turn % 2]; }
    __device__ Factors& factors() const { return meta.factors[turn % 2]; }
    __device__ KeyTile& k() const { return tiles.keys[0][turn % 2]; }
    __device__ KeyTile& q() const { return tiles.keys[kOutputs][turn % 2]; }
    __device__ PairTile& t_high() const { return tiles.pairs[0]; }
    __device__ PairTile& t_low() const { return tiles.pairs[1]; }
    __device__ PairTile& a() const { return tiles.pairs[1 + kOutputs]; }
    __device__ ptx::Mbarrier& keys_loaded() const { return meta.keys_loaded[turn % 2]; }

    // Scratch memory for the inversion, in a borrowed tile. That is normally the tile of T's low part, which is seldom
    // used and so is free before the stage is released. Where beta is above 1 it is the tile of A, or of v without
    // outputs.
    __device__ InverseScratch::Below& below() const {
        static_assert(sizeof(InverseScratch::Below) <= sizeof(PairTile));
        void* other = kOutputs ? static_cast<void*>(&a()) : &tiles.values;
        return *static_cast<InverseScratch::Below*>(weights().beta_above_one ? other : &t_low());
    }
};
