// The first step of the backward pass and the reverse scan in one kernel, before a sweep. q and k are then read once
// for both, and A never reaches global memory. The scan is bound by memory traffic, so the first step takes almost no
// further time. A step's latency is higher than in `scan.cu`, so this is for batches whose whole sequences fill the
// GPU.
//
// Grid: one block per (sequence, value head). Packed sequences come in the order of the list of scans. The rows of a
// batch need no list, so one more block runs `schedule.cuh` for the sweep. K and V are two tiles each. A chunk passes
// through three roles in turn, and `layout.cuh` says who signals each barrier.
//
//   1. The producer warps (`producers.cuh`) load it.
//   2. The prepare warpgroup computes A, T and the factors, as `prepare.cu` does. It also stores what the sweep reads.
//   3. Two consumer warpgroups take their tiles of value columns through it, as in `scan.cu`.
#include "attention/backward/common/state.cuh"
#include "attention/backward/fused_scan/producers.cuh"
#include "attention/backward/prepare/schedule.cuh"
#include "common/code_order.cuh"
#include "common/launch.cuh"

constexpr int kConsumerRegisters = 168, kPrepareRegisters = 120;
constexpr int kProducerRegisters = 512 - kGroups * kConsumerRegisters - kPrepareRegisters;

__device__ inline PairRow multiply_keys(Tile* q, Tile* k, int warp) {
    const auto start = [](TileSums& sums, Tile* left, Tile* right) {
#pragma unroll
        for (int tile = 0; tile < kKeyTiles; ++tile)
            sums.add<Major::kInner, Major::kInner>(left[tile], right[tile], tile > 0);
        commit_products();
    };
    // Only the diagonal of Q Q^T is needed, and there are no registers for all three products.
    TileSums scores{Unset()}, kkt{Unset()};
    begin_products();
    start(kkt, q, q), start(scores, q, k);
    finish_products(kkt, scores);
    const BlockSum own = kkt.block_at(warp);
    float diagonal[] = {own(0), own(1), own(6), own(7)};
    ptx::pin(diagonal);
    const BlockSum queries = {{diagonal[0], diagonal[1], 0.0f, 0.0f, 0.0f, 0.0f, diagonal[2], diagonal[3]}};
    begin_products();
    start(kkt, k, k);
    finish_products(kkt);
    PairRow row = {{scores.block_at(warp), kkt.block_at(warp), queries}};
#pragma unroll
    for (int i = 0; i < 8 * (kTileBlocks - 1); ++i)
        row.scores[i / 8].values[i % 8] = scores.values[i], row.kkt[i / 8].values[i % 8] = kkt.values[i];
    return row;
}

__device__ inline void prepare(const Params& params, Shared& shared, int step) {
    const auto sync = [] { ptx::named_barrier_sync(1, kWarpgroupSize); };
    const auto record = [&]() -> Record& { return params.records[shared.task.place_at(params, step)]; };
    const int warp = warp_index() % kWarpgroupWarps;
    wait_for_step(shared.gated, step);
    at_step(shared.keys_loaded, step).wait(u32(step) / Shared::kKeyStages);
    const PairRow pairs = multiply_keys(at_step(shared.q, step), at_step(shared.k, step), warp);
    const int inputs = shared.task.chunk_at(step).inputs;
    wait_for_step(shared.prepared, step - 1);
    shared.scratch.find_norms(params.problem, inputs, pairs.own, warp);
    wait_for_step(shared.released, step - Shared::kStages);
    sync();
    const Weights weights(params, shared.scratch, at_step(shared.gates, step));
    weights.weigh(pairs, warp, [&](int column, const Operand& block) {
        block.store(at_step(shared.a, step), kBlock * warp, kBlock * column);
    });
    sync();
    if (params.delta_rule()) {
        weights.invert(warp, [&, &target = record()](Part part, int column, const Operand& block) {
            block.store(part == kHigh ? at_step(shared.t, step) : at_step(shared.t_low, step), kBlock * warp,
                        kBlock * column);
            (part == kHigh ? target.t : target.t_low).at(warp, column).store(block);
        });
    }
    // These two warps have the shortest rows of T.
    if (warp < 2) {
        weights.store_token(kWarpSize * warp + lane_index(), record().meta, record().factors,
                            at_step(shared.factors, step));
        if constexpr (kScaled) weights.store_bounds(Direction(warp), inputs, at_step(shared.bounds, step));
    }
    ptx::async_proxy_fence();
    ptx::mbarrier_arrive(at_step(shared.prepared, step));
}

__device__ inline void advance(const Params& params, Shared& shared, State& state, int step) {
    Tile *k = at_step(shared.k, step), *staged = shared.kept[group_index()];
    const TileOperand rounded[] = {state.tiles[0].rounded<Input>(), state.tiles[1].rounded<Input>()};
    finish_stores();
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) rounded[i].store<Major::kInner>(staged[i]);
    start_stores([&] {
        const StoredState target = {params, kReverse, shared.task.place_at(params, step)};
#pragma unroll
        for (int i = 0; i < kKeyTiles; ++i) target.store_row(staged[i], group_index(), i, warp_in_group());
    });
    // The sweep's units need a bound on v. The consumers have the most time to read it.
    float largest = 0.0f;
    if constexpr (kScaled)
        largest =
            largest_values<1, kGroups * kWarpgroupSize>(params, shared.task.chunk_at(step), shared.task.head).at[0];
    wait_for_step(shared.ready, step);
    if (kScaled && lane_index() == 0) at_step(shared.largest_values, step)[thread_index() / kWarpSize] = largest;
    const StepFactors<kReverse> factors = {at_step(shared.factors, step)};
    TileSums sums{Unset()};
    begin_products();
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) sums.add<Major::kInner>(rounded[i], k[i], i > 0);
    commit_products();
    finish_products(sums);
    state.decay([decay = factors.decay()](int, int) { return decay; });
    Tile& values = at_step(shared.values, step)[group_index()];
    factors.add_pairs(sums, values, at_step(shared.a, step));
    if (params.delta_rule()) factors.solve(sums, at_step(shared.t, step), at_step(shared.t_low, step));
    factors.start_reads(state, values, at_step(shared.q, step));
    factors.start_writes(state, sums, k, factors.on_writes());
    sums.rounded<Input>().store<Major::kOuter>(values);
    finish_products(state);
    ptx::async_proxy_fence();
    ptx::mbarrier_arrive(at_step(shared.released, step));
    ptx::mbarrier_arrive(at_step(shared.keys_released, step));
}

__device__ inline void consume(const Params& params, Shared& shared, int steps) {
    const Task& task = shared.task;
    const Scan& scan = params.scans[kReverse];
    State state;
    const auto load = [&] {
        state.load(params.problem, scan.first_state, task.piece.sequence, task.head, group_index(), 1.0f);
    };
    run_after(scan.first_state.present(), load, [&] {
        if (kScaled && steps > 0) {
            const float largest = fmaxf(largest_in_warp(state.tiles[0].values), largest_in_warp(state.tiles[1].values));
            if (lane_index() == 0) shared.largest_state[thread_index() / kWarpSize] = largest;
            ptx::mbarrier_arrive(shared.measured);
            state.decay([factor = inverse_of(shared.first_bound().unit)](int, int) { return factor; });
        }
#pragma unroll 1
        for (int step = 0; step < steps; ++step) advance(params, shared, state, step);
    });
    finish_stores();
    const float unit = kScaled && steps > 0 ? shared.running.unit : 1.0f;
    state.store(params.problem, scan.last_state, task.piece.sequence, task.head, group_index(), unit);
}

__device__ __forceinline__ void scan(const Params& params, bool is_listed) {
    Shared& shared = ptx::shared_memory<Shared>();
#pragma unroll 1
    for (int stage = 0; stage < Shared::kStages; ++stage)
        clear(shared.a[stage]), clear(shared.t[stage]), clear(shared.t_low[stage]);
    if (threadIdx.x == 0) shared.init_barriers();
    follow_earlier_kernels();
    const u32 heads = params.problem.value_heads, index = blockIdx.x / heads;
    const u32 sequence = is_listed ? params.lists.scans[index].sequence : params.sequence_in(0) + index;
    if (sequence == Work::kNone || !params.is_fused()) return;
    if (threadIdx.x == 0) {
        const Piece piece = params.piece_of(sequence);
        shared.task = {piece, int(blockIdx.x % heads), piece.count()};
    }
    publish_tiles();
    const int warp = warp_index();
    // Each role reads this itself. Otherwise the ptxas of CUDA 12.6 spills.
    const auto steps = [&] { return __shfl_sync(kFullWarp, shared.task.steps, 0); };
    if (warp < kGroups * kWarpgroupWarps) {
        ptx::grow_registers<kConsumerRegisters>();
        consume(params, shared, steps());
    } else if (warp < (kGroups + 1) * kWarpgroupWarps) {
        ptx::shrink_registers<kPrepareRegisters>();
#pragma unroll 1
        for (int step = 0, end = steps(); step < end; ++step) prepare(params, shared, step);
    } else {
        ptx::shrink_registers<kProducerRegisters>();
        const Producer producer = {params, shared};
        const int job = warp % kWarpgroupWarps;
        if (job < Shared::kStages) return producer.move_values(job);
        if (job == Shared::kStages) producer.load_keys();
    }
}

extern "C" __global__ void __launch_bounds__(kAllThreads, 1)
    attention_backward_fused_scan(const __grid_constant__ Params params) {
    const bool is_listed = params.lists.fusing == Fusing::kChosen;
    run_either(
        !is_listed && blockIdx.x == gridDim.x - 1, [&] { scan(params, is_listed); },
        [&] {
            follow_earlier_kernels();
            ptx::shared_memory<Scheduling<kAllThreads>>().run(params, true);
        });
}
