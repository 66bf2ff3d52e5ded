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
// With several updates a token, at most half of a chunk's have a query. Those fill the first rows of q, A and the
// output.
constexpr int kQueryBlocks = kUpdates > 1 ? kChunkBlocks / 2 : kChunkBlocks;
constexpr int kStateWarps = kSliceColumns / kBlock;
constexpr int kFirstKeyWarp = kStateWarps, kFirstQueryWarp = kFirstKeyWarp + kWarpgroupWarps;
constexpr int kSchedulingWarp = 0;                // within the key warpgroup
constexpr int kKeyWarpgroups = kOutputs ? 1 : 2;  // which take the chunks in turn
constexpr int kScheduleLead = kOutputs ? 3 : 4;   // it schedules the chunk that is this far after its own
constexpr int kLead = 2;       // by how many chunks the gates are ahead, and with outputs the loads of k
constexpr int kGateWarps = 2;  // the first ones of a query, spare or summary warpgroup

// Its host mirror is in `src/attention/hopper.rs`.
struct Params {
    ptx::TensorMap q_map, k_map, v_map, out_map;  // boxes of one subtile of one chunk
    Problem problem;
    Schedule schedule;
    bool out_is_mapped;  // whether `out` has the inputs' type and a layout that TMA can write

    // Whether the query warpgroup stores a chunk's output from shared memory. Otherwise it is stored from registers.
    __device__ bool stores_in_bulk(int outputs) const {
        return kUpdates > 1 || (out_is_mapped && outputs == kChunkLen);
    }
};
static_assert(sizeof(Params) == kParamBytes);

// How many tokens end within the first `count` updates of a chunk.
__device__ inline int tokens_in(const Chunk& chunk, int count) {
    return (u32(chunk.token) % kUpdates + count) / kUpdates;
}

// f16 inputs come with the norms, so A is at most 2 without the scale. It is stored that way, times kScoreLift.
constexpr bool kScaled = kSame<Input, f16>;
constexpr float kScoreLift = 0x1p13f;

// With f16 inputs the query warpgroup has more work, so the key warpgroup sums q's squares if no spare one does.
constexpr bool kKeysSumQueries = kScaled && kOutputs;

// Whether some slices hold a summary's M.
constexpr bool kMaps = kDeltaRule && !kOutputs;

// Whether a slow decay is applied to the state only once it amounts to much, or the state leaves the registers. Until
// then the tokens' factors stand in for it. The bits then depend on where a task is cut, which only a summary's may.
constexpr bool kDefersDecay = !kOutputs && !kScaled;
constexpr float kMinDeferredLog2 = -8.0f;

// Whether keys without the norms take the quick form of the inverse, whose rows are corrected from a long key on.
constexpr bool kMayCorrect = kDeltaRule && kOutputs && !kNormalize;
static_assert(kNormalize || !kScaled);

using KeyTile = SwizzledTile<Input, kChunkLen, kKeyDim>;
using ValueTile = SwizzledTile<Input, kChunkLen, kSliceColumns>;
using PairTile = SwizzledTile<Input, kChunkLen, kChunkLen>;
using ChunkSums = RowSums<kChunkBlocks>;
using TokenFactors = ColumnFactors<kChunkLen>;

struct ChunkGates {
    TokenFactors log2_decay;      // from the chunk's start through each token
    TokenFactors beta;            // 0 past the chunk's end
    Vector<float, 4> block_ends;  // `log2_decay` at the last token of each block
    bool beta_above_one;          // some beta is above 1, so T needs its low part
    // With kDefersDecay, base-2 log-decays: what the state lacks before the chunk, what it gets, and what it still
    // lacks.
    float deferred, applied, still_deferred;
};

// What the key warpgroup finds. A "norm" is the factor that normalises a raw q or k.
struct KeyResults {
    InverseScratch::Diagonal diagonal[kChunkBlocks];
    InverseScratch::Below below;
    TokenFactors k_norm;
    TokenFactors write;          // beta times k's norm
    TokenFactors decayed_write;  // the same times the decay to the end of the token's block
    u32 short_keys;  // without the norms: a byte for each block, which counts its keys before the first long one
};

// The per-token factors that the state warpgroups apply.
struct Factors {
    TokenFactors q_read;  // the scale, times q's norm, times the decay from the chunk's start
    TokenFactors k_read;  // minus k's norm times the same decay
    TokenFactors carry;   // beta, times k's norm, times the decay to the chunk's end
    float chunk_decay;
    bool beta_above_one;
};

// Stores the blocks of one row of a `PairTile`. Each swizzled address costs one XOR.
class RowOfBlocks {
public:
    __device__ RowOfBlocks(PairTile& tile, int row, u32 lane = lane_index())
        : first_(ptx::shared_address(tile.subtile[0][kBlock * row]) + lane % 16 * 128 + (lane / 16 ^ lane % 8) * 16) {}

    __device__ void store(int column, const Operand& block) const {
        ptx::store_matrices<ptx::Orientation::kAsStored>(&ptx::at_shared_address<u32>(first_ ^ 2 * kBlock * column),
                                                         block.pairs);
    }

private:
    u32 first_;
};

constexpr int kQueryStages = 3;

template <bool kWanted>
struct QueryTiles {
    KeyTile q[kQueryStages];
    PairTile a[2];
};

template <>
struct QueryTiles<false> {};

// Each array is a ring of pipeline stages, with as many as its contents' life takes.
struct Shared : QueryTiles<kOutputs> {
    static constexpr int kKeyStages = kOutputs ? 4 : 6, kValueStages = kOutputs ? 2 : 4;
    static constexpr int kGateStages = 4, kChunks = kOutputs ? 8 : 16;

    KeyTile k[kKeyStages];
    ValueTile values[kValueStages];  // v, and then the output in its place
    PairTile t_high[2], t_low[2];
    KeyResults keys[2];
    ChunkGates gates[kGateStages];
    Factors factors[kGateStages];
    TokenFactors q_squares[kQueryStages];  // each query's sum of squares, if the query warps do not compute it
    Chunk chunks[kChunks];
    Scheduler<kKeyWarpgroups> scheduler;
    // Every thread arrives at these itself, because compute-sanitizer cannot follow one thread that arrives for its
    // warp.
    ptx::Mbarrier keys_loaded[kKeyStages];       // by TMA
    ptx::Mbarrier queries_loaded[kQueryStages];  // by TMA
    ptx::Mbarrier queries_summed[kQueryStages];  // by the spare or key warps: q is loaded, and `q_squares` written
    ptx::Mbarrier values_loaded[kValueStages];   // by TMA
    ptx::Mbarrier gated[kGateStages];            // by the warps that read the gates
    ptx::Mbarrier keyed[2];     // by the key warps: `KeyResults` are written, and a later chunk is scheduled
    ptx::Mbarrier prepared[2];  // by the query or summary warps: T and A are written, and `KeyResults` read
    ptx::Mbarrier released[2];  // by the state or spare warps: the output is written, and the other tiles are free
    ptx::Mbarrier started[kScheduleLead];  // by the key warps, once: that chunk is scheduled
    ptx::Mbarrier warpgroups[2];           // by all of a summary or query warpgroup, as its barrier

    // One thread of each warp calls this.
    __device__ void init_barriers(int index) {
        const auto init = [&](auto& ring, u32 arrivals) {
            if (index < int(sizeof(ring) / sizeof(ring[0]))) ptx::mbarrier_init(ring[index], arrivals);
        };
        init(keys_loaded, 1), init(queries_loaded, 1), init(values_loaded, 1);
        init(queries_summed, kWarpgroupSize), init(keyed, kWarpgroupSize), init(prepared, kWarpgroupSize);
        init(started, kWarpgroupSize), init(warpgroups, kWarpgroupSize);
        init(gated, kGateWarps * kWarpSize), init(released, kStateWarps * kWarpSize);
        ptx::mbarrier_init_fence();
    }
};
static_assert(sizeof(Shared) <= kSharedBytes);

// The phase of a barrier that belongs to one chunk.
struct Phase {
    ptx::Mbarrier& barrier;
    u32 parity;
};

__device__ inline void wait_for_all(Phase first, Phase second, Phase third) {
    ptx::mbarrier_wait(first.barrier, first.parity, second.barrier, second.parity, third.barrier, third.parity);
}

// The stages that hold one of the block's chunks.
struct Stage {
    Shared& shared;
    u32 number;

    // The stages of the first chunk. The whole warp calls this. The shuffle keeps the address in a register, where
    // ptxas would compute it anew from a special register.
    __device__ static Stage first() {
        const u32 address = ptx::shared_address(&ptx::shared_memory<Shared>());
        return {ptx::at_shared_address<Shared>(__shfl_sync(kFullWarp, address, 0)), 0};
    }

    __device__ Stage at(u32 other) const { return {shared, other}; }
    __device__ Stage shifted(int chunks) const { return {shared, number + chunks}; }

    template <class T, int kStages>
    __device__ T& in(T (&ring)[kStages]) const {
        return ring[number % kStages];
    }

    // A wait for a chunk before the first, whose number has wrapped around, returns at once.
    template <int kStages>
    __device__ Phase phase(ptx::Mbarrier (&ring)[kStages]) const {
        return {in(ring), number / kStages % 2};
    }

    template <int kStages>
    __device__ void wait(ptx::Mbarrier (&ring)[kStages]) const {
        ptx::mbarrier_wait(in(ring), phase(ring).parity);
    }

    // Waits until one of the first chunks is scheduled.
    __device__ void wait_for_start(int chunk) const { ptx::mbarrier_wait(shared.started[chunk], 0); }

    __device__ Chunk& chunk() const { return in(shared.chunks); }
    __device__ ChunkGates& gates() const { return in(shared.gates); }
    __device__ KeyResults& keys() const { return in(shared.keys); }
    __device__ Factors& factors() const { return in(shared.factors); }
    __device__ KeyTile& k() const { return in(shared.k); }
    __device__ ValueTile& values() const { return in(shared.values); }
    __device__ PairTile& t_high() const { return in(shared.t_high); }
    __device__ PairTile& t_low() const { return in(shared.t_low); }

    // With outputs only.
    __device__ KeyTile& q() const { return in(reinterpret_cast<QueryTiles<true>&>(shared).q); }
    __device__ PairTile& a() const { return in(reinterpret_cast<QueryTiles<true>&>(shared).a); }

    // Finds the chunk. A whole warp calls it.
    __device__ void schedule(const Params& params) const {
        shared.scheduler.next(params.problem, params.schedule, number % kKeyWarpgroups, number / kKeyWarpgroups,
                              chunk());
    }
};
