// The parameters, the shared memory and the barriers of the Hopper kernel for a decay per channel. `forward.cu`
// explains the roles.
#pragma once
#include "attention/common/anchored.cuh"
#include "attention/common/solve.cuh"
#include "attention/common/state.cuh"
#include "config.cuh"
#include "ptx/cluster.cuh"
#include "tile/copies.cuh"

static_assert(kChunkLen == kBlock);
constexpr int kKeyDim = 128;  // smaller heads are padded with zeros by TMA
constexpr int kKeyBlocks = kKeyDim / kBlock;
constexpr int kColumnsOfBlocks = kSubtileColumns / kBlock;
constexpr bool kPaired = kClusterBlocks == 2;
constexpr int kStateWarps = kSliceColumns / kBlock / kClusterBlocks;  // of a block
constexpr int kPrepareWarps = 8;

// Its host mirror is in `src/attention/hopper_channels.rs`.
struct Params {
    ptx::TensorMap q_map, k_map, v_map, decay_map;  // boxes of 128 bytes of a chunk's rows
    Problem problem;
    Schedule schedule;
    bool out_is_vectorized;  // whether `out` is bf16, and its rows are whole 16-byte vectors
};
static_assert(sizeof(Params) == kParamBytes);

// The rows of k are followed by those of q, so that one product reads the state for both.
constexpr int kQueryRow = kChunkLen;
using KeyTile = SwizzledTile<bf16, (1 + kOutputs) * kChunkLen, kKeyDim>;
using CarriedTile = SwizzledTile<bf16, kChunkLen, kKeyDim>;
using ValueTile = SwizzledTile<bf16, kChunkLen, kSliceColumns>;
// `log_decay`. An f32 value takes two columns, and the subtiles then start at the channels 0, 64, 32 and 96. In that
// order `apply_gate` has read each value before it overwrites it.
using GateTile = SwizzledTile<bf16, kChunkLen, kKeyDim * sizeof(Decay) / 2>;

// The blocks of a `PairTile`. T has a high and a low bf16 part, which a repeated key with beta near 2 needs.
enum PairBlock { kWritesHigh, kWritesLow, kScores };
using PairTile = SwizzledTile<bf16, kChunkLen, kSubtileColumns>;

// What a prepare warp makes in the place of the gate.
struct MadeTiles {
    CarriedTile carried;  // the log-decays, and then k times the decay to the chunk's end
    union {
        Vector<float, 4> exact[4][kWarpSize];  // each lane's sums from `steep.cuh`
        InverseScratch::Diagonal kkt;          // N
        PairTile pairs;
    };
};

// The tiles of one pipeline stage.
struct StageTiles {
    ValueTile values;  // v, and then the output
    KeyTile keys;      // as loaded, and then times the lifted decay from the chunk's start
    union {
        GateTile gate;
        MadeTiles made;
    };
};

// The small data of one pipeline stage.
struct StageData {
    union {
        Vector<float, 4> bias[kColumnsOfBlocks][8];  // of the channels that a lane has in two blocks of `LogDecays`
        ColumnFactors<kKeyDim> total;                // the chunk's decay
    };
    ColumnFactors<kChunkLen> q_read;  // q's norm, times the scale, over the lift
    ColumnFactors<kChunkLen> k_read;  // minus k's norm over the lift, or just the norm without the delta rule
    Chunk chunk;
};

struct StageMeta : StageData {
    ptx::Mbarrier loaded;    // TMA -> prepare warp
    ptx::Mbarrier prepared;  // prepare warp, or its copy from the other block -> state warps
    ptx::Mbarrier released;  // the state warps of all the cluster's blocks -> prepare warps
};

// Each prepare warp of a pair also passes over the other block's chunk before its own.
using ChunkScheduler = Scheduler<kClusterBlocks * kPrepareWarps, kClusterBlocks, kPaired ? kFirstLegPercent : 0>;

// Whether a chunk is in the lead-in of a relay. Another chunk of the same ticket follows it.
__device__ inline bool leads_in(const Params& params, int inputs, int outputs) {
    return kPaired && params.schedule.relays && inputs == kChunkLen && outputs == 0;
}

// In a lone block the stages form one ring, and those beyond one for each prepare warp are being loaded or are with the
// state warps. In a pair each prepare warp has one stage, and the others form a ring that receives the other block's
// chunks.
constexpr int kStages = (kSharedBytes - sizeof(ChunkScheduler) - (kPrepareWarps + 2) * sizeof(Chunk)) /
                        (sizeof(StageTiles) + sizeof(StageMeta));
constexpr int kReceivingStages = kPaired ? kStages - kPrepareWarps : 0;
static_assert(kStages >= kPrepareWarps + 2 && kReceivingStages < kPrepareWarps && kStages <= kWarpSize);

// A view of the stage that holds a chunk.
struct Stage {
    StageTiles& tiles;
    StageMeta& meta;
    u32 lap;  // how many chunks the stage has held before

    __device__ void wait(ptx::Mbarrier& barrier) const { ptx::mbarrier_wait(barrier, lap % 2); }
};

// Chunks are numbered in the order in which the state warps take them. Returns whether this block prepares that one.
__device__ inline bool is_own(u32 number) { return !kPaired || number % 2 == ptx::cluster_rank(); }

struct Shared {
    StageTiles tiles[kStages];
    StageMeta meta[kStages];
    ChunkScheduler scheduler;
    Chunk upcoming[kPrepareWarps];  // in a pair: each prepare warp's next chunk, until its stage is free
    Chunk first;                    // a copy of chunk 0
    ptx::Mbarrier first_found;      // the first prepare warp -> state warps

    // Every thread of a block's own warps arrives itself, because compute-sanitizer cannot follow one that arrives for
    // its warp.
    __device__ void init_barriers(int stage) {
        ptx::mbarrier_init(meta[stage].loaded, 1);
        ptx::mbarrier_init(meta[stage].prepared, stage < kStages - kReceivingStages ? kWarpSize : 1);
        ptx::mbarrier_init(meta[stage].released, kStateWarps * (kWarpSize + kPaired));
        if (stage == 0) ptx::mbarrier_init(first_found, 1);
        ptx::mbarrier_init_fence();
    }

    // The stage in which a chunk is prepared, the one that it is copied to, and the one of those that is in this block.
    __device__ Stage origin_of(u32 number) { return find(number, true); }
    __device__ Stage destination_of(u32 number) { return find(number, false); }
    __device__ Stage stage_of(u32 number) { return find(number, is_own(number)); }

private:
    __device__ Stage find(u32 number, bool is_origin) {
        constexpr u32 kOwn = kStages - kReceivingStages, kOther = larger(kReceivingStages, 1);
        const u32 count = number / kClusterBlocks, index = is_origin ? count % kOwn : kOwn + count % kOther;
        return {tiles[index], meta[index], is_origin ? count / kOwn : count / kOther};
    }
};
static_assert(sizeof(Shared) <= kSharedBytes);

__device__ inline u32 offset_in(const StageTiles& tiles, const void* place) {
    return u32(static_cast<const u8*>(place) - reinterpret_cast<const u8*>(&tiles));
}

// One block of channels of k and q.
struct KeyBlock {
    Operand k, q;
};

// The blocks at one column of all subtiles of a stage. The swizzle is the same for them all, so each address is one
// register plus a constant.
class BlockColumn {
public:
    // The first column.
    __device__ explicit BlockColumn(StageTiles& tiles) : tiles_(tiles) {
        const u32 row = addressed_row(), bytes = 2 * addressed_column() ^ row % 8 * 16;
        address_ = ptx::opaque(ptx::shared_address(&tiles) + 128 * row + bytes);
    }

    __device__ BlockColumn operator[](int column) const {
        BlockColumn other = *this;
        other.address_ = ptx::opaque(address_ ^ 2 * kBlock * column);
        return other;
    }

    // The 16 bytes that this lane addresses in a block. `row` is a multiple of 16.
    template <class Tile>
    __device__ Vec128& own(Tile& tile, int subtile = 0, int row = 0) const {
        return ptx::at_shared_address<Vec128>(address_ + offset_in(tiles_, tile.subtile[subtile][row]));
    }

    template <ptx::Orientation kOrientation = ptx::Orientation::kAsStored, class Tile>
    __device__ Operand load(Tile& tile, int subtile, int row = 0) const {
        Operand loaded;
        ptx::load_matrices<kOrientation>(loaded.pairs, &own(tile, subtile, row));
        return loaded;
    }

    template <class Tile>
    __device__ void store(const Operand& values, Tile& tile, int subtile = 0, int row = 0) const {
        ptx::store_matrices<ptx::Orientation::kAsStored>(&own(tile, subtile, row), values.pairs);
    }

    // Without kQueries there is no q, and the compiler drops all that is computed from it.
    template <bool kQueries = kOutputs>
    __device__ KeyBlock keys(int subtile) const {
        return {load(tiles_.keys, subtile), kQueries ? load(tiles_.keys, subtile, kQueryRow) : Operand{}};
    }

    // They lie where the carried keys will be.
    __device__ LogDecays logs(int subtile) const { return {own(tiles_.made.carried, subtile)}; }

private:
    StageTiles& tiles_;
    u32 address_;
};
