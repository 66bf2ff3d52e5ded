// The gradients of q, k and the gates of Mamba-2, for every chunk at once. `layout.cuh` has the mathematics.
//
// Grid: one block per `Task`. It takes the slices in turn, with a barrier after each, and sums dq and dk over them in
// its accumulators. Warpgroups 0 and 1 have dq and dk, and warpgroup 2 has dA. Each warp of the last warpgroup has
// one of the jobs in `Helper`.
#include "attention/ssd/gradients/pipeline.cuh"
#include "common/launch.cuh"

constexpr int kMainRegisters = 152, kHelperRegisters = 56;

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
            auto* target = reinterpret_cast<Vec128*>(tensor.at<Input>(start + row * tensor.stride[1] + column));
            if (row < task.len && column < channels) *target = *reinterpret_cast<Vec128*>(buffer.at(row, column));
        }
    }
}

// Side 0 is dq, and side 1 is dk. Both run the same code, since the instruction cache has no room for two copies.
__device__ inline void run_key_warps(const Params& p, const Task& task, Shared& shared, Pipeline pipeline, int side) {
    pipeline.start();
    TileSums totals[kKeyTiles];
    pipeline.for_each_slice([&](Stage& stage, Factors& factors, SliceSums& sums) {
        auto& row_factors = side == 0 ? factors.from_start : factors.to_end;
        const float own[2] = {row_factors[own_row(0)], row_factors[own_row(1)]};
        float dots[2] = {};
#pragma unroll
        for (int tile = 0; tile < kKeyTiles; ++tile) {
            TileSums product(Unset{});
            begin_products(product);
            product.add<Major::kInner, Major::kOuter>(stage.tokens[side], stage.states[side][tile], false);
            commit_products();
            const TileOperand rows = TileOperand::load<Major::kInner>(shared.keys[side][tile]);
            finish_products(product);
            product.for_each([&](float x, int block, int i) {
                totals[tile](block, i) = fmaf(x, own[i / 2 % 2], totals[tile](block, i));
                dots[i / 2 % 2] = fmaf(x, rows.blocks[block].at<Input>(i), dots[i / 2 % 2]);
            });
        }
        write_row_sums(dots, sums.through_state[side]);
        sum_states(stage, sums);
    });
    Pipeline::sync();
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
        // Each side takes the left operand in its own orientation.
        const auto d_scores = side == 0 ? TileOperand::load<Major::kInner>(shared.d_scores)
                                        : TileOperand::load<Major::kOuter>(shared.d_scores);
        begin_products(totals[tile]);
        totals[tile].add<Major::kOuter>(d_scores, shared.keys[1 - side][tile]);
        commit_products();
        finish_products(totals[tile]);
        store_d_key(p, task, p.d_keys[side], task.first_channel() + tile * kSubtileColumns, totals[tile],
                    shared.stages[0].states[side][tile]);
    }
}

// Sums each of a block's columns over the warp's rows, and writes the totals.
__device__ inline void write_column_sums(const float (&columns)[4], float* totals) {
    const int lane = lane_index();
    const auto exchange = [&](float first, float second, int bit) {
        return (lane & bit ? second : first) + __shfl_xor_sync(kFullWarp, lane & bit ? first : second, bit);
    };
    const float half = exchange(exchange(columns[0], columns[2], 16), exchange(columns[1], columns[3], 16), 8);
    const float total = half + __shfl_xor_sync(kFullWarp, half, 4);
    if (lane % 8 < 4) totals[lane / 16 * 8 + lane % 4 * 2 + lane / 8 % 2] = total;
}

// The warpgroup of dA. It keeps each sum's block on the diagonal apart, as in the scan's `write_scores`.
__device__ inline void run_score_warps(const Params& p, Shared& shared, Pipeline pipeline) {
    const int warp = warp_in_group();
    for (SliceSums& sums : shared.sums)
        sums.columns[warp][lane_index()] = sums.columns[warp][kWarpSize + lane_index()] = 0.0f;
    pipeline.start();
    TileSums products(Unset{});
    begin_products(products);
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile)
        products.add<Major::kInner, Major::kInner>(shared.keys[0][tile], shared.keys[1][tile], tile > 0);
    commit_products();
    finish_products(products);
    const BlockSum diagonal_products = diagonal_block(products);
    BlockSum d_scores[kBlocks - 1], d_diagonal;
    pipeline.for_each_slice([&](Stage& stage, Factors& factors, SliceSums& sums) {
        TileSums pairs(Unset{});
        begin_products(pairs);
        pairs.add<Major::kInner, Major::kInner>(stage.tokens[0], stage.tokens[1], false);
        commit_products();
        const float row_decays[2] = {factors.log2_decay[own_row(0)], factors.log2_decay[own_row(1)]};
        finish_products(pairs);
        float rows[2] = {}, diagonal[2] = {};
        // Adds a block of W * M without dt, of which `counts(i)` are on the diagonal or below.
        const auto add = [&](int block, BlockSum& d_block, auto decayed, auto product, auto counts, auto is_below) {
            const auto dts = factors.dt.of_block(block);
            float columns[4] = {};
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const float own = counts(i) ? decayed(i) : 0.0f, z = own * product(i), below = is_below(i) ? z : 0.0f;
                d_block.values[i] = fmaf(own, dts(i), d_block(i));
                if (counts(i) && !is_below(i)) diagonal[i / 2 % 2] = z;
                rows[i / 2 % 2] = fmaf(below, dts(i), rows[i / 2 % 2]);
                columns[i / 4 * 2 + i % 2] += below;
            }
            write_column_sums(columns, sums.columns[warp] + kBlock * block);
        };
        const auto decayed = [&](float pair, int i, auto decays) {
            return pair * p.problem.scale * ptx::exp2(row_decays[i / 2 % 2] - decays(i));
        };
        const BlockSum diagonal_pairs = diagonal_block(pairs);
        const auto own_decays = factors.log2_decay.of_block(warp);
        add(
            warp, d_diagonal, [&](int i) { return decayed(diagonal_pairs(i), i, own_decays); }, diagonal_products,
            [](int i) { return is_on_or_below_diagonal(i); }, [](int i) { return !is_on_or_above_diagonal(i); });
#pragma unroll
        for (int block = 0; block < kBlocks - 1; ++block) {
            if (block >= warp) break;
            const auto decays = factors.log2_decay.of_block(block);
            const auto always = [](int) { return true; };
            add(
                block, d_scores[block], [&](int i) { return decayed(pairs(block, i), i, decays); },
                [&](int i) { return products(block, i); }, always, always);
        }
        write_row_sums(rows, sums.rows);
        write_row_sums(diagonal, sums.diagonal);
    });
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
        const Operand rounded = block < kBlocks - 1 ? Operand::of<Input>(d_scores[block % (kBlocks - 1)]) : Operand{};
        if (block != warp) rounded.store(shared.d_scores, kBlock * warp, kBlock * block);
    }
    Operand::of<Input>(d_diagonal).store(shared.d_scores, kBlock * warp, kBlock * warp);
    ptx::async_proxy_fence();
    Pipeline::sync();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) attention_ssd_gradients(const __grid_constant__ Params p) {
    follow_earlier_kernels();
    Shared& shared = ptx::shared_memory<Shared>();
    const Task task(p);
    if (task.len == 0) {
        for (int s = warp_index(); s < task.slices; s += kThreads / kWarpSize)
            write_d_skip(p, task, task.first_slice + s, nullptr);
        return;
    }
    const Pipeline pipeline = {task, shared};
    const int group = warp_index() / kWarpgroupWarps;
    if (group == 3) {
        ptx::shrink_registers<kHelperRegisters>();
        return Helper(p, task, shared).run(pipeline);
    }
    ptx::grow_registers<kMainRegisters>();
    if (group < 2) {
        run_key_warps(p, task, shared, pipeline, group);
    } else {
        run_score_warps(p, shared, pipeline);
    }
}
