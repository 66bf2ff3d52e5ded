// The gradients of q, k and the gates of Mamba-2, for every chunk at once. `layout.cuh` has the mathematics.
//
// Grid: one block per `Task`. It takes the slices in turn, with a barrier after each, and sums dq and dk over them in
// its accumulators. Warpgroups 0 and 1 have dq and dk, and warpgroup 2 has dA. Beside that, warp 0 computes the next
// slice's gates, warp 1 starts the loads, and warp 2 finishes the previous slice's sums.
#include "attention/ssd/gradients/gates.cuh"

constexpr int kBarrier = 1;

class Pipeline {
public:
    __device__ Pipeline(const Params& p, const Task& task, Shared& shared) : p(p), task(task), shared(shared) {}

    // Returns when Q, K and the first slice's gates are ready.
    __device__ void start() {
        if (warp == 1 && lane_index() == 0) {
            for (ptx::Mbarrier& loaded : shared.loaded) ptx::mbarrier_init(loaded, 1);
            ptx::mbarrier_init(shared.keys_loaded, 1);
            ptx::mbarrier_init_fence();
            ptx::mbarrier_arrive_expecting(shared.keys_loaded, sizeof(shared.keys));
            for (int tile = 0; tile < kKeyTiles; ++tile) {
                const int at[4] = {task.first_channel() + tile * kSubtileColumns, task.first, task.key_head, task.row};
                load_tile(shared.keys[0][tile], p.q, at, shared.keys_loaded);
                load_tile(shared.keys[1][tile], p.k, at, shared.keys_loaded);
            }
            for (int step = 0; step < kStages; ++step) load(step);
        }
        if (warp == 0) fetch_gates(0), fill_factors(0);
        sync();
        wait_for_tiles(shared.keys_loaded, 0, shared.keys[0], 2 * kKeyTiles);
    }

    // Calls `use(stage, factors, sums)` for each slice. Every warpgroup must run it.
    template <class Use>
    __device__ void for_each_slice(Use use) {
#pragma unroll 1
        for (int step = 0; step < task.slices; ++step) {
            Stage& stage = shared.stages[step % kStages];
            wait_for_tiles(shared.loaded[step % kStages], step / kStages % 2, stage.tokens, 2);
            use(stage, shared.factors[step % 3], shared.sums[step % 2]);
            if (warp == 0 && step + 1 < task.slices) fill_factors(step + 1);
            sync();
            if (warp == 1 && lane_index() == 0) load(step + kStages);
            if (warp == 2) {
                write_d_gates(p, task, task.first_slice + step, shared.factors[step % 3], shared.sums[step % 2]);
                write_d_skip(p, task, task.first_slice + step, &shared.sums[step % 2]);
            }
            __syncwarp();
        }
    }

    // A barrier of the whole block, which the warpgroups reach from different code.
    __device__ static void sync() { ptx::named_barrier_sync(kBarrier, kThreads); }

private:
    const Params& p;
    const Task& task;
    Shared& shared;
    const int warp = warp_index();
    GateReader<kChunkLen> reader;
    Fetched a_log = {}, dt_bias = {};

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

    __device__ void wait_for_tiles(ptx::Mbarrier& barrier, u32 parity, Tile* tiles, int count) const {
        ptx::mbarrier_wait(barrier, parity);
        if (task.len == kChunkLen) return;
        zero_tails(tiles, count, task.len, thread_index(), kThreads);
        ptx::async_proxy_fence();
        sync();
    }

    __device__ void fetch_gates(int step) {
        const Gates& gates = p.problem.gates;
        const int head = p.slices.head(task.first_slice + step);
        reader.fetch(gates.log_decay, task.row, task.first, head, task.len);
        if (gates.a_log.present()) a_log = gates.a_log.fetch(gates.a_log.offset(head));
        if (gates.dt_bias.present()) dt_bias = gates.dt_bias.fetch(gates.dt_bias.offset(head));
    }

    __device__ void fill_factors(int step) {
        const Gates& gates = p.problem.gates;
        const GateConstants constants = {gates.rate_of(gates.a_log.decode(a_log)), gates.dt_bias.decode(dt_bias)};
        shared.factors[step % 3].fill(p.problem, reader, constants, task.len);
        if (step + 1 < task.slices) fetch_gates(step + 1);
    }
};

__device__ inline int own_row(int half) { return kBlock * warp_in_group() + row_in_block(2 * half); }

// Sums a value of each of this thread's two rows over its quad, and writes the totals.
__device__ inline void write_row_sums(const float (&halves)[2], float* totals) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float total = sum_lanes<1, 4>(halves[half]);
        if (lane_index() % 4 == 0) totals[own_row(half)] = total;
    }
}

// Stores a tile of dq or dk. As Input it passes through `buffer`, so that it leaves in 16-byte vectors.
__device__ inline void store_d_key(const Params& p, const Task& task, const Tensor<5>& tensor, int channel,
                                   TileSums& sums, Tile& buffer) {
    const i64 start = tensor.offset(task.row, task.first, task.key_head, channel, task.run);
    const int channels = p.problem.key_dim - channel;
    if (tensor.dtype == DType::kF32) {
#pragma unroll
        for (int i = 0; i < 8 * kBlocks; i += 2) {
            const int row = own_row(i / 2 % 2), column = kBlock * (i / 8) + column_in_block(i % 8);
            auto* pair = reinterpret_cast<Vector<float, 2>*>(tensor.at<float>(start + row * tensor.stride[1] + column));
            if (row < task.len && column < channels) *pair = {{sums.values[i], sums.values[i + 1]}};
        }
    } else if (tensor.present()) {
        sums.rounded<Input>().store<Major::kInner>(buffer);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int row = kBlock * warp_in_group() + 4 * i + lane_index() / 8, column = lane_index() % 8 * 8;
            auto* target = reinterpret_cast<Vector<u32, 4>*>(tensor.at<Input>(start + row * tensor.stride[1] + column));
            if (row < task.len && column < channels)
                *target = *reinterpret_cast<Vector<u32, 4>*>(buffer.at(row, column));
        }
    }
}

// Side 0 is dq, and side 1 is dk.
template <int kSide>
__device__ inline void run_key_warps(const Params& p, const Task& task, Shared& shared, Pipeline& pipeline) {
    TileSums totals[kKeyTiles];
    pipeline.for_each_slice([&](Stage& stage, Factors& factors, SliceSums& sums) {
        auto& row_factors = kSide == 0 ? factors.from_start : factors.to_end;
        const float own[2] = {row_factors[own_row(0)], row_factors[own_row(1)]};
        float dots[2] = {};
#pragma unroll
        for (int tile = 0; tile < kKeyTiles; ++tile) {
            TileSums product(Unset{});
            begin_products(product);
            product.add<Major::kInner, Major::kOuter>(stage.tokens[kSide], stage.states[kSide][tile], false);
            commit_products();
            const TileOperand rows = TileOperand::load<Major::kInner>(shared.keys[kSide][tile]);
            finish_products(product);
            product.for_each([&](float x, int block, int i) {
                totals[tile](block, i) = fmaf(x, own[i / 2 % 2], totals[tile](block, i));
                dots[i / 2 % 2] = fmaf(x, rows.blocks[block].at<Input>(i), dots[i / 2 % 2]);
            });
        }
        write_row_sums(dots, sums.through_state[kSide]);
        sum_states(stage, sums);
        if (kSide == 1 && p.d_skip) sum_skips(stage, sums);
    });
    Pipeline::sync();
    constexpr Major kSummed = kSide == 0 ? Major::kInner : Major::kOuter;
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
        begin_products(totals[tile]);
        totals[tile].template add<kSummed, Major::kOuter>(shared.d_scores, shared.keys[1 - kSide][tile]);
        commit_products();
        finish_products(totals[tile]);
        store_d_key(p, task, p.d_keys[kSide], task.first_channel() + tile * kSubtileColumns, totals[tile],
                    shared.stages[0].states[kSide][tile]);
    }
}

__device__ inline void run_score_warps(const Params& p, Shared& shared, Pipeline& pipeline) {
    TileSums products(Unset{}), d_scores;
    begin_products(products);
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile)
        products.add<Major::kInner, Major::kInner>(shared.keys[0][tile], shared.keys[1][tile], tile > 0);
    commit_products();
    finish_products(products);
    pipeline.for_each_slice([&](Stage& stage, Factors& factors, SliceSums& sums) {
        TileSums pairs(Unset{});
        begin_products(pairs);
        pairs.add<Major::kInner, Major::kInner>(stage.tokens[0], stage.tokens[1], false);
        commit_products();
        const float row_decays[2] = {factors.log2_decay[own_row(0)], factors.log2_decay[own_row(1)]};
        finish_products(pairs);
        const int warp = warp_in_group();
        float rows[2] = {}, diagonal[2] = {};
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
            float columns[4] = {};
            if (block <= warp) {
                const auto decays = factors.log2_decay.of_block(block), dts = factors.dt.of_block(block);
                const int lead = kBlock * (warp - block) + row_in_block(0) - column_in_block(0);
#pragma unroll
                for (int i = 0; i < 8; ++i) {
                    const int half = i / 2 % 2, row_minus_column = lead + 8 * half - (i % 2 + 8 * (i / 4));
                    const float decayed = pairs(block, i) * p.problem.scale * ptx::exp2(row_decays[half] - decays(i));
                    const float z = decayed * products(block, i), below = row_minus_column > 0 ? z : 0.0f;
                    if (row_minus_column >= 0) d_scores(block, i) = fmaf(decayed, dts(i), d_scores(block, i));
                    if (row_minus_column == 0) diagonal[half] = z;
                    rows[half] = fmaf(below, dts(i), rows[half]);
                    columns[i / 4 * 2 + i % 2] += below;
                }
#pragma unroll
                for (float& column : columns) column = sum_lanes<4>(column);
            }
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                if (lane_index() < 4)
                    sums.columns[warp][kBlock * block + column_in_block(i / 2 * 4 + i % 2)] = columns[i];
            }
        }
        write_row_sums(rows, sums.rows);
        write_row_sums(diagonal, sums.diagonal);
    });
    d_scores.rounded<Input>().store<Major::kInner>(shared.d_scores);
    ptx::async_proxy_fence();
    Pipeline::sync();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) attention_ssd_gradients(const __grid_constant__ Params p) {
    Shared& shared = ptx::shared_memory<Shared>();
    const Task task(p);
    if (task.len == 0) {
        for (int s = warp_index(); s < task.slices; s += kThreads / kWarpSize)
            write_d_skip(p, task, task.first_slice + s, nullptr);
        return;
    }
    Pipeline pipeline(p, task, shared);
    pipeline.start();
    const int group = warp_index() / kWarpgroupWarps;
    if (group == 0) {
        run_key_warps<0>(p, task, shared, pipeline);
    } else if (group == 1) {
        run_key_warps<1>(p, task, shared, pipeline);
    } else {
        run_score_warps(p, shared, pipeline);
    }
}
