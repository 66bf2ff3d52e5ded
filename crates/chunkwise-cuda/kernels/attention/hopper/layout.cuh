// The parameters and the shared memory of the Hopper forward kernel. `forward.cu` explains the roles.
#pragma once
#include "attention/inverse.cuh"
#include "attention/problem.cuh"
#include "attention/schedule.cuh"
#include "attention/state.cuh"
#include "config.cuh"
#include "ptx/tma.cuh"
#include "tile/block.cuh"
#include "tile/swizzled.cuh"

constexpr int kKeyDim = 128;  // smaller heads are padded with zeros by TMA
constexpr int kChunkBlocks = kChunkLen / kBlock;
constexpr int kKeyBlocks = kKeyDim / kBlock;
constexpr int kStateWarps = kSliceColumns / kBlock;
// Without outputs a helper needs less memory and the state fewer registers, which leaves room for a third.
constexpr int kStations = kOutputs ? 2 : 3;

// Its twin is in `src/attention/hopper.rs`.
struct Params {
    ptx::TensorMap q_map, k_map, v_map, out_map;  // boxes of one panel of one chunk
    Problem problem;
    Division division;
    HandOvers hand_overs;
    bool out_is_mapped;  // whether `out` has the inputs' type and a layout that TMA can write

    // Whether a chunk's output leaves through shared memory and TMA, or else from registers.
    __device__ bool stores_in_bulk(Extent extent) const { return out_is_mapped && extent.outputs == kChunkLen; }
};
static_assert(sizeof(Params) == kParamBytes);

using KeyTile = SwizzledTile<bf16, kChunkLen, kKeyDim>;
using ValueTile = SwizzledTile<Input, kChunkLen, kSliceColumns>;
using PairTile = SwizzledTile<bf16, kChunkLen, kChunkLen>;
using TokenFactors = ColumnFactors<kChunkLen>;

// The numbers per token that a helper makes A and N with. A "norm" is the factor that normalises a raw q or k.
struct Weights {
    TokenFactors log2_decay;   // from the chunk's start through each token
    TokenFactors write;        // beta, and then beta times k's norm
    TokenFactors block_carry;  // `write` times the decay to the end of the token's block
    bool overshoots;           // some beta is above 1, so T needs its low part
};

// The numbers that the state warpgroups need.
struct Factors {
    TokenFactors q_read;  // the scale, times q's norm, times the decay from the chunk's start
    TokenFactors k_read;  // minus k's norm times the same decay
    TokenFactors carry;   // `write` times the decay to the chunk's end
    float chunk_decay;
    bool overshoots;
};

// A helper fills these for the chunks that it takes, and the state warpgroups use them.
struct StationTiles {
    KeyTile keys[1 + kOutputs][2];  // k, and q: one being used, one being loaded
    ValueTile values;               // v, and then the output in its place
    PairTile pairs[2 + kOutputs];   // the two parts of T, and A
};

// Stores the blocks of one row of a `PairTile`, with one operation for each address.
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

// N and A.
enum Matrix { kOverlaps, kScores };

struct StationNotes {
    float row_norms[2][kChunkLen];  // of each `Matrix`: minus k's norm, and q's times the scale
    Weights weights[2];
    Factors factors[2];
    InverseScratch::Diagonal diagonal[kChunkBlocks];
    Chunk chunks[4];  // a ring: the last turn's, the current one's, and the next two
    Cursor cursor;
    // Every thread arrives for itself, since compute-sanitizer cannot follow one that speaks for its warp.
    ptx::Mbarrier keys_loaded[2];  // TMA -> helper
    ptx::Mbarrier values_loaded;   // TMA -> state
    ptx::Mbarrier prepared;        // helper -> state: the factors, T and A are there
    ptx::Mbarrier released;        // state -> helper: the output is there, and all else is free
};

struct Shared {
    StationTiles tiles[kStations];
    StationNotes notes[kStations];
};
static_assert(sizeof(Shared) <= kSharedBytes);

// A station as one of its chunks sees it. `turn` counts the station's chunks.
struct Station {
    StationTiles& tiles;
    StationNotes& notes;
    u32 turn;

    __device__ Station shifted(int turns) const { return {tiles, notes, turn + turns}; }
    __device__ Chunk& chunk() const { return notes.chunks[turn % 4]; }
    __device__ Weights& weights() const { return notes.weights[turn % 2]; }
    __device__ Factors& factors() const { return notes.factors[turn % 2]; }
    __device__ KeyTile& k() const { return tiles.keys[0][turn % 2]; }
    __device__ KeyTile& q() const { return tiles.keys[kOutputs][turn % 2]; }
    __device__ PairTile& t_high() const { return tiles.pairs[0]; }
    __device__ PairTile& t_low() const { return tiles.pairs[1]; }
    __device__ PairTile& a() const { return tiles.pairs[1 + kOutputs]; }
    __device__ ptx::Mbarrier& keys_loaded() const { return notes.keys_loaded[turn % 2]; }

    // The inverse borrows a tile. The low part of T is seldom used, so that one is free before the release.
    __device__ InverseScratch::Below& below() const {
        static_assert(sizeof(InverseScratch::Below) <= sizeof(PairTile));
        void* other = kOutputs ? static_cast<void*>(&a()) : &tiles.values;
        return *static_cast<InverseScratch::Below*>(weights().overshoots ? other : &t_low());
    }
};

// Starts copying a chunk's rows of one head, from `column` on.
template <class Tile>
__device__ inline void load_tile(Tile& tile, const ptx::TensorMap& map, const Chunk& chunk, int head, int column,
                                 ptx::Mbarrier& barrier) {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const int at[] = {column + panel * kPanelColumns, chunk.token, head, chunk.row};
        ptx::tma_load(tile.panel[panel], map, at, barrier);
    }
}

// Starts storing a chunk's output, if it left through shared memory.
__device__ inline void store_tile(const Params& params, const Chunk chunk, ValueTile& tile) {
    if (!params.stores_in_bulk(chunk.extent)) return;
#pragma unroll
    for (int panel = 0; panel < ValueTile::kPanels; ++panel) {
        const int at[] = {chunk.column + panel * kPanelColumns, chunk.token, chunk.head, chunk.row};
        ptx::tma_store(params.out_map, at, tile.panel[panel]);
    }
    ptx::tma_store_commit();
}
