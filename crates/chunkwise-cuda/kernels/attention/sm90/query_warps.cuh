// The query warpgroup: a chunk's A, the rest of its T, the state warps' factors, and the TMA copies.
#pragma once
#include "attention/sm90/prepare.cuh"

class QueryWarpgroup : PrepareWarpgroup {
public:
    __device__ static QueryWarpgroup at(const Params& params, u32 number) { return {params, number}; }

    // Nothing writes there later.
    __device__ void clear_above_diagonals() const {
#pragma unroll 1
        for (int block = warp + 1; block < kChunkBlocks; ++block) {
            for (int i = 0; i < 2; ++i) {
                const Stage own = stage.shifted(i);
                RowOfBlocks(own.t_high(), warp).store(block, {});
                RowOfBlocks(own.t_low(), warp).store(block, {});
                RowOfBlocks(own.a(), warp).store(block, {});
            }
        }
    }

    __device__ static void run(const Params& params) {
        u32 number = 0;
        for (; Stage::of(number).chunk().extent.exists; ++number) {
            at(params, number).make_scores();
            at(params, number).finish();
        }
        if constexpr (kOutputs) at(params, number).store_last_outputs();
    }

private:
    using PrepareWarpgroup::PrepareWarpgroup;

    // Warp w has w + 1 blocks of A. So the long rows of T go to the first warps, and the copies to the one with T's
    // shortest row.
    static constexpr int kBarrier = 2, kCopyingWarp = 2;

    __device__ int row_of_t() const { return warp < 2 ? 3 - warp : warp - 2; }

    // Waits until the state warps release the chunk before the last, whose stages this chunk and later ones take.
    __device__ void acquire_stages() const {
        if (stage.number >= 2) stage.shifted(-2).wait(stage.shared.released);
        run_elected(kCopyingWarp, [&](Copies copies) {
            if (stage.number >= 2) copies.store_output(stage.shifted(-2));
            copies.load_keys(stage.shifted(2));
            copies.load_queries(stage.shifted(1));
            if constexpr (!kOutputs) copies.load_values(stage);
        });
    }

    // `q_norm` is that of this lane's token, times the scale.
    __device__ void store_factors(float q_norm) const {
        KeyResults& keys = stage.keys();
        Factors& factors = stage.factors();
        const int i = token();
        const auto own =
            DecayFactors::of(q_norm, keys.k_norm[i], keys.beta[i], keys.log2_decay[i], keys.log2_decay[kChunkLen - 1]);
        if (lane_index() >= kBlock) return;
        if constexpr (kOutputs) factors.q_read[i] = own.q_read;
        factors.k_read[i] = own.k_read;
        factors.carry[i] = own.carry;
        if (i == kChunkLen - 1) factors.chunk_decay = own.from_start, factors.beta_above_one = keys.beta_above_one;
    }

    __device__ void make_scores() const {
        if constexpr (kOutputs) {
            stage.wait(stage.shared.queries_loaded);
            if (needs_cleaning()) {
                clean(stage.q(), kBarrier);
                stage.wait(stage.shared.keyed);
            }
            stage.wait(stage.shared.keys_loaded);
            ChunkSums sums(Unset{});
            begin_products();
            sums.add<Major::kInner, Major::kInner>(stage.q(), stage.k(), false);
            commit_products();
            const float q_norm = params.problem.scale * norm_of(squares(stage.q()), token());
            stage.wait(stage.shared.keyed);
            at(params, stage.number).acquire_stages();
            finish_products(sums);
            at(params, stage.number).store_scores(sums, q_norm);
        } else {
            stage.wait(stage.shared.keyed);
            acquire_stages();
            store_factors(0.0f);
        }
    }

    __device__ void store_scores(const ChunkSums& sums, float q_norm) const {
        const RowOfBlocks scores(stage.a(), warp);
        const float norms[] = {__shfl_sync(kFullWarp, q_norm, row_in_block(0)),
                               __shfl_sync(kFullWarp, q_norm, row_in_block(2))};
        weigh(sums, norms, [&](int block, const BlockSum& values) {
            const int lead = kBlock * (warp - block) + row_in_block(0) - column_in_block(0);
            scores.store(block, Operand::of([&](int i) {
                             return i % 2 + i / 4 * 8 - i / 2 % 2 * 8 <= lead || i / 2 == 1 ? values(i) : 0.0f;
                         }));
        });
        store_factors(q_norm);
    }

    // Stores one row of blocks of T.
    __device__ void invert() const {
        KeyResults& keys = stage.keys();
        const int row = row_of_t();
        const RowOfBlocks high(stage.t_high(), row);
        const auto store_high = [&](int column, const SplitOperand& block) { high.store(column, block.high); };
        if (inverts_quickly()) return invert_row<true>(row, keys.diagonal, keys.below, store_high);
        const bool beta_above_one = keys.beta_above_one;
        invert_row(row, keys.diagonal, keys.below, [&](int column, const SplitOperand& block) {
            store_high(column, block);
            if (beta_above_one) block.low.store(stage.t_low(), kBlock * row, kBlock * column);
        });
    }

    __device__ void finish() const {
        // By now the store of the last output has probably read the tile that v goes to.
        if constexpr (kOutputs) run_elected(kCopyingWarp, [&](Copies copies) { copies.load_values(stage); });
        if constexpr (kDeltaRule) invert();
        ptx::async_proxy_fence();
        ptx::mbarrier_arrive(stage.in(stage.shared.prepared));
    }

    __device__ void store_last_outputs() const {
        if (warp != kCopyingWarp) return;
#pragma unroll 1
        for (u32 number = larger(stage.number, 2u) - 2; number < stage.number; ++number) {
            Stage::of(number).wait(stage.shared.released);
            run_elected(warp, [&](Copies copies) { copies.store_output(Stage::of(number)); });
        }
        finish_stores();
    }
};
