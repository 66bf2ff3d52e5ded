// The warpgroup that runs ahead of the states. It multiplies Q and K once for all slices of the block, and weights that
// product by each slice's W.
#pragma once
#include "attention/ssd/scan/layout.cuh"

// Whether this warp's row of the scores has that block outside its diagonal. The blocks on the other side are 0.
__device__ inline bool has_full_block(int block) {
    return kReverse ? block > warp_in_group() : block < warp_in_group();
}

// Writes W * `products`, or in a reverse scan its transpose, for which `products` is K Q^T. `diagonal` is their block
// on the diagonal. In the others W is a row's factor times a column's, and both decays are at most 1.
__device__ inline void write_scores(const TileSums& products, const BlockSum& diagonal, Factors& factors, float scale,
                                    Tile& scores) {
    const int warp = warp_in_group();
    float row_decays[2], row_factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int row = kBlock * warp + row_in_block(2 * half);
        row_decays[half] = factors.log2_decay[row];
        row_factors[half] = kReverse ? scale * factors.dt[row] : scale;
    }
    const auto to_row = [&](int half, float log2_decay) {
        return row_factors[half] * ptx::exp2(kReverse ? log2_decay - row_decays[half] : row_decays[half] - log2_decay);
    };
    const auto decays = factors.log2_decay.of_block(warp), dts = factors.dt.of_block(warp);
    Operand::of<Input>([&](int i) {
        const float weighted = diagonal(i) * to_row(i / 2 % 2, decays(i)) * (kReverse ? 1.0f : dts(i));
        return (kReverse ? is_on_or_above_diagonal(i) : is_on_or_below_diagonal(i)) ? weighted : 0.0f;
    }).store(scores, kBlock * warp, kBlock * warp);
#pragma unroll
    for (int block = kReverse; block < kBlocks - !kReverse; ++block) {
        if (!has_full_block(block)) continue;
        const float anchor = factors.log2_decay[kBlock * (block + !kReverse) - 1];
        const float rows[] = {to_row(0, anchor), to_row(1, anchor)};
        const auto columns = factors.in_block.of_block(block);
        Operand::of<Input>([&](int i) {
            return products(block, i) * columns(i) * rows[i / 2 % 2];
        }).store(scores, kBlock * warp, kBlock * block);
    }
}

__device__ inline void run_prepare_warps(const Params& p, Shared& shared) {
    constexpr int kBarrier = 1;
    const int slices = Unit(p).slices;
    StagePosition position;
    ScorePosition buffer;
    // The stage of the chunk that used the same scores before. The first two chunks find its barrier's earlier phase.
    StagePosition earlier = {kStages - 2, 1};
    zero_tails(&shared.scores(0, 0), kScoreTiles, 0, thread_index() % kWarpgroupSize, kWarpgroupSize);
    ptx::named_barrier_sync(kBarrier, kWarpgroupSize);
    for_each_sequence(p, false, [&](const Sequence& sequence) {
#pragma unroll 1
        for (int step = 0; step < sequence.chunks(); ++step) {
            const u32 stage = position.stage;
            ptx::mbarrier_wait(shared.keys_loaded[stage], position.parity);
            if (const int len = sequence.chunk(step).len; len < kChunkLen) {
                ptx::mbarrier_wait(shared.values_loaded[stage], position.parity);
                zero_tails(shared.queries(stage), kStageTiles, len, thread_index() % kWarpgroupSize, kWarpgroupSize);
                ptx::async_proxy_fence();
                ptx::named_barrier_sync(kBarrier, kWarpgroupSize);
            }
            if (sequence.has_outputs(step)) {
                TileSums products(Unset{});
                begin_products(products);
#pragma unroll
                for (int tile = 0; tile < kKeyTiles; ++tile)
                    products.add<Major::kInner, Major::kInner>(shared.queries(stage)[tile], shared.keys(stage)[tile],
                                                               tile > 0);
                commit_products();
                finish_products(products);
                const BlockSum diagonal = diagonal_block(products);
                ptx::mbarrier_wait(shared.consumed[earlier.stage], earlier.parity);
#pragma unroll 1
                for (int s = 0; s < slices; ++s)
                    write_scores(products, diagonal, shared.factors[stage][s], p.problem.scale,
                                 shared.scores(buffer.stage, s));
                ptx::async_proxy_fence();
            } else {
                ptx::mbarrier_wait(shared.consumed[earlier.stage], earlier.parity);
            }
            arrive(shared.prepared[buffer.stage]);
            position.advance(), earlier.advance(), buffer.advance();
        }
    });
}
