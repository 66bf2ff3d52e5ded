// The loop over a block's slices, and the warps that feed it and finish its sums.
#pragma once
#include "attention/ssd/gradients/gates.cuh"

constexpr int kBarrier = 1;

// The steps and barriers that all warpgroups go through, each in its own code.
struct Pipeline {
    const Task& task;
    Shared& shared;

    // Returns when Q, K and the first slice's gates are ready.
    __device__ void start() const {
        sync();
        wait_for_tiles(shared.keys_loaded, 0, shared.keys[0], 2 * kKeyTiles);
    }

    // Calls `use(stage, factors, sums, step)` for each slice, and `after(step)` once all warpgroups have.
    template <class Use, class After>
    __device__ void for_each_slice(Use use, After after) const {
#pragma unroll 1
        for (int step = 0; step < task.slices; ++step) {
            Stage& stage = shared.stages[step % kStages];
            wait_for_tiles(shared.loaded[step % kStages], step / kStages % 2, stage.tokens, 2);
            use(stage, shared.factors[step % 3], shared.sums[step % 2], step);
            sync();
            after(step);
        }
    }

    template <class Use>
    __device__ void for_each_slice(Use use) const {
        for_each_slice([&](Stage& stage, Factors& factors, SliceSums& sums, int) { use(stage, factors, sums); },
                       [](int) {});
    }

    __device__ static void sync() { ptx::named_barrier_sync(kBarrier, kThreads); }

    __device__ void wait_for_tiles(ptx::Mbarrier& barrier, u32 parity, Tile* tiles, int count) const {
        ptx::mbarrier_wait(barrier, parity);
        if (task.len == kChunkLen) return;
        zero_tails(tiles, count, task.len, thread_index(), kThreads);
        ptx::async_proxy_fence();
        sync();
    }
};

class Helper {
public:
    __device__ Helper(const Params& p, const Task& task, Shared& shared) : p(p), task(task), shared(shared) {}

    __device__ void run(Pipeline pipeline) {
        if (job == kLoads && ptx::elect_one()) start_loads();
        if (job == kNextGates) fetch_gates(0), fill_factors(0);
        __syncwarp();
        pipeline.start();
        pipeline.for_each_slice(
            [&](Stage& stage, Factors&, SliceSums&, int step) {
                if (job == kSkip) write_d_skip(p, task, task.first_slice + step, &stage);
                if (job == kNextGates && step + 1 < task.slices) fill_factors(step + 1);
                __syncwarp();
            },
            [&](int step) {
                if (job == kLoads && ptx::elect_one()) load(step + kStages);
                if (job == kEarlierGates)
                    write_d_gates(p, task, task.first_slice + step, shared.factors[step % 3], shared.sums[step % 2]);
                __syncwarp();
            });
        Pipeline::sync();
    }

private:
    // From the longest job to the shortest, since the warps for dA beside them have more work in that order.
    enum Job { kSkip, kEarlierGates, kNextGates, kLoads };

    const Params& p;
    const Task& task;
    Shared& shared;
    const Job job = Job(warp_index() % kWarpgroupWarps);
    GateReader<kChunkLen> reader;
    Vector<Fetched, 2> constants = {};

    __device__ void start_loads() const {
        for (ptx::Mbarrier& loaded : shared.loaded) ptx::mbarrier_init(loaded, 1);
        ptx::mbarrier_init(shared.keys_loaded, 1);
        ptx::mbarrier_init_fence();
        ptx::mbarrier_arrive_expecting(shared.keys_loaded, sizeof(shared.keys));
        for (int tile = 0; tile < kKeyTiles; ++tile) {
            const int at[4] = {task.first_channel() + tile * kSubtileColumns, task.first, task.key_head, task.row};
            load_tile(shared.keys[0][tile], p.q, at, shared.keys_loaded);
            load_tile(shared.keys[1][tile], p.k, at, shared.keys_loaded);
        }
#pragma unroll 1
        for (int step = 0; step < kStages; ++step) load(step);
    }

    __device__ void load(int step) const {
        if (step >= task.slices) return;
        const int slice = task.first_slice + step;
        Stage& stage = shared.stages[step % kStages];
        ptx::Mbarrier& loaded = shared.loaded[step % kStages];
        ptx::mbarrier_arrive_expecting(loaded, sizeof(Stage));
        const int at[4] = {p.slices.first_column(slice), task.first, p.slices.head(slice), task.row};
        load_tile(stage.tokens[0], p.d_out, at, loaded);
        load_tile(stage.tokens[1], p.v, at, loaded);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const u8* saved = p.slices.saved(p.saved[i], task.slot, slice, task.key_range * kKeyTiles);
            ptx::bulk_load(stage.states[i], saved, sizeof(stage.states[i]), loaded);
        }
    }

    __device__ void fetch_gates(int step) {
        const Gates& gates = p.problem.gates;
        const int head = p.slices.head(task.first_slice + step);
        reader.fetch(gates.log_decay, task.row, task.first, head, task.len);
        constants = gates.fetch_constants(head, 0);
    }

    __device__ void fill_factors(int step) {
        shared.factors[step % 3].fill(p.problem, reader, p.problem.gates.decode_constants(constants), task.len);
        if (step + 1 < task.slices) fetch_gates(step + 1);
    }
};
