// The warpgroup that runs ahead of the states. It multiplies Q and K once for all slices of the block, and weights that
// product by each slice's W.
#pragma once
#include "attention/ssd/scan/layout.cuh"

// Writes W * `products`, or in a reverse scan its transpose, for which `products` is K Q^T.
__device__ inline void write_scores(const TileSums& products, Factors& factors, float scale, Tile& scores) {
    const int warp = warp_in_group();
    float row_decays[2], row_factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int row = kBlock * warp + row_in_block(2 * half);
        row_decays[half] = factors.log2_decay[row];
        row_factors[half] = kReverse ? scale * factors.dt[row] : scale;
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
        Operand weighted = {};
        if (kReverse ? block >= warp : block <= warp) {
            const auto decays = factors.log2_decay.of_block(block), dts = factors.dt.of_block(block);
            const int lead = kBlock * (warp - block) + row_in_block(0) - column_in_block(0);
            weighted = Operand::of<Input>([&](int i) {
                const int half = i / 2 % 2, row_minus_column = lead + 8 * half - (i % 2 + 8 * (i / 4));
                const float log2_decay = kReverse ? decays(i) - row_decays[half] : row_decays[half] - decays(i);
                const float factor = kReverse ? row_factors[half] : row_factors[half] * dts(i);
                const bool is_causal = kReverse ? row_minus_column <= 0 : row_minus_column >= 0;
                return is_causal ? products(block, i) * factor * ptx::exp2(log2_decay) : 0.0f;
            });
        }
        weighted.store(scores, kBlock * warp, kBlock * block);
    }
}

__device__ inline void run_prepare_warps(const Params& p, Shared& shared) {
    constexpr int kBarrier = 1;
    const int slices = Unit(p).slices;
    StagePosition position;
    ScorePosition buffer;
    // The stage of the chunk that used the same scores before. The first two chunks find its barrier's earlier phase.
    StagePosition earlier = {kStages - 2, 1};
    for_each_sequence(p, false, [&](const Sequence& sequence) {
#pragma unroll 1
        for (int step = 0; step < sequence.chunks(); ++step) {
            const u32 stage = position.stage;
            ptx::mbarrier_wait(shared.loaded[stage], position.parity);
            if (const int len = sequence.chunk(step).len; len < kChunkLen) {
                zero_tails(shared.queries(stage), kStageTiles, len, thread_index() % kWarpgroupSize, kWarpgroupSize);
                ptx::async_proxy_fence();
                ptx::named_barrier_sync(kBarrier, kWarpgroupSize);
            }
            if constexpr (kOutputs) {
                TileSums products(Unset{});
                begin_products(products);
#pragma unroll
                for (int tile = 0; tile < kKeyTiles; ++tile)
                    products.add<Major::kInner, Major::kInner>(shared.queries(stage)[tile], shared.keys(stage)[tile],
                                                               tile > 0);
                commit_products();
                finish_products(products);
                ptx::mbarrier_wait(shared.consumed[earlier.stage], earlier.parity);
#pragma unroll 1
                for (int s = 0; s < slices; ++s)
                    write_scores(products, shared.factors[stage][s], p.problem.scale, shared.scores(buffer.stage, s));
                ptx::async_proxy_fence();
            } else {
                ptx::mbarrier_wait(shared.consumed[earlier.stage], earlier.parity);
            }
            arrive(shared.prepared[buffer.stage]);
            position.advance(), earlier.advance(), buffer.advance();
        }
    });
}
