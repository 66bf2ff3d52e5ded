// The first step of the backward pass: each chunk's `Record`, which depends on no state. `problem.cuh` has the
// mathematics.
//
// Grid: one block of four warps per (slot, key head, up to kHeads of its value heads), which share the products of q
// and k. Each warp has one row of blocks of A and T. One more block comes first, and runs `schedule.cuh`. Where
// the lengths decide whether `fused_scan/` runs, such a block has an earlier launch of its own. If that kernel runs,
// this one only rounds q and k from f32.
//
// Options: kPerChannel; kRoundsKeys, for q and k in f32.
#include "attention/backward/prepare/largest.cuh"
#include "attention/backward/prepare/pairs.cuh"
#include "attention/backward/prepare/schedule.cuh"
#include "common/launch.cuh"

static_assert(kWarps == kTileBlocks && kHeads <= kWarps);

struct Shared {
    PairTiles tiles;
    WeightScratch scratch;
    LoadBarrier loaded;
    HeadGates gates[kHeads];
    float largest[kHeads][2][kWarps];  // with f16 inputs: in each warp's part of v and of do
    // These are kept here to spare registers.
    Chunk chunk;
    int first_head;
    u32 first_place, heads;
};
static_assert(sizeof(Shared) <= kSharedBytes && sizeof(Scheduling<kThreads>) <= kSharedBytes);

// A warp's row of blocks. Lower rows of the triangle are more work, so the assignment rotates by block to balance the
// SM's four warp schedulers.
__device__ inline int own_row() { return (warp_index() + blockIdx.x) % kWarps; }

// Reads the constants of a gate per channel, if there is one. Their loads are in flight while `read_tokens()` runs.
template <class Tiles, class ReadTokens>
__device__ inline void read_gates(const Params& params, Tiles& tiles, int head, ReadTokens read_tokens) {
    if constexpr (kPerChannel) {
        const Gates& gates = params.problem.gates;
        const auto fetch = [&](int i) {
            return gates.fetch_constants(head, smaller<int>(kThreads * i + threadIdx.x, params.problem.key_dim - 1));
        };
        static_assert(kMaxKeyDim == 2 * kThreads);
        const Vector<Fetched, 2> bits[] = {fetch(0), fetch(1)};
        read_tokens();
#pragma unroll
        for (int i = 0; i < 2; ++i) tiles.bias[kThreads * i + threadIdx.x] = gates.decode_constants(bits[i]).bias;
        if (threadIdx.x == 0) tiles.rate = gates.decode_constants(bits[0]).rate;
    } else {
        read_tokens();
    }
}

__device__ inline void store_record(const Params& params, Shared& shared, const PairRow& pairs, u32 head, int warp) {
    // It is looked up for each use, which spares registers.
    const auto record = [&]() -> Record& { return params.records[shared.first_place + head]; };
    const Weights weights(params, shared.scratch, shared.gates[head]);
    weights.weigh(pairs, warp, [&](int column, const Operand& block) { record().a.at(warp, column).store(block); });
    if (warp < 2) {
        weights.store_token(kWarpSize * warp + lane_index(), record().meta, record().factors);
        if constexpr (kScaled) {
            weights.store_bounds(Direction(warp), shared.chunk.inputs, record().bounds);
            const float largest = largest_of_lanes(shared.largest[head][warp][lane_index() % kWarps]);
            if (lane_index() == 0) record().bounds.values[warp] = largest;
        }
    }
    if (!params.delta_rule()) return;
    __syncthreads();
    // ptxas would keep all that follows from `warp` in registers, and spill.
    const int row = own_row();
    weights.invert(row, [&, &target = record()](Part part, int column, const Operand& block) {
        (part == kHigh ? target.t : target.t_low).at(row, column).store(block);
    });
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    attention_backward_prepare(const __grid_constant__ Params params) {
    follow_earlier_kernels();
    if (blockIdx.x == 0) return ptx::shared_memory<Scheduling<kThreads>>().run(params, params.chooses);
    if (!kRoundsKeys && params.is_fused()) return;
    Shared& shared = ptx::shared_memory<Shared>();
    const u32 group = params.problem.group, per_group = ceil_div<u32>(group, kHeads);
    const u32 per_slot = params.problem.value_heads / group * per_group;
    const u32 slot = (blockIdx.x - 1) / per_slot, task = (blockIdx.x - 1) % per_slot,
              within = task % per_group * kHeads;
    const int first_head = task / per_group * group + within, heads = smaller<u32>(group - within, kHeads);
    const Chunk chunk = params.chunk_in(slot);
    if (chunk.inputs == 0) return;
    const int warp = own_row();
    if (threadIdx.x == 0) {
        shared.loaded.init();
        shared.chunk = chunk, shared.first_head = first_head, shared.heads = heads;
        shared.first_place = params.place_of(slot, first_head);
    }
    __syncthreads();
    Pairs pairs(params, shared.loaded, shared.chunk, shared.first_head, warp);
    const bool is_needed = pairs.find(shared.tiles, shared.scratch, [&] {
        if (kRoundsKeys && params.is_fused()) return false;
        read_gates(params, shared.tiles, shared.first_head, [&] {
            if (warp < int(shared.heads)) shared.gates[warp].read(params, shared.chunk, shared.first_head + warp);
        });
#pragma unroll 1
        for (int head = 0; kScaled && head < int(shared.heads); ++head) {
            const auto largest = largest_values<2, kThreads>(params, shared.chunk, shared.first_head + head);
            if (lane_index() == 0)
                shared.largest[head][kForward][warp] = largest.at[0],
                shared.largest[head][kReverse][warp] = largest.at[1];
        }
        return true;
    });
    if (!is_needed) return;
    shared.scratch.find_norms(params.problem, shared.chunk.inputs, pairs.own, warp);
#pragma unroll 1
    for (u32 head = 0; head < (kHeads == 1 ? 1 : shared.heads); ++head) {
        __syncthreads();
        store_record(params, shared, pairs, head, own_row());
    }
    if constexpr (kPerChannel && kWgmma) finish_stores();
}
