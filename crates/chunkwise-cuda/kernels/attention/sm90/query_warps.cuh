// The query warpgroup: a chunk's A, the rest of its T, the state warps' factors, and the TMA copies.
#pragma once
#include "attention/sm90/prepare.cuh"

class QueryWarpgroup : PrepareWarpgroup {
public:
    using PrepareWarpgroup::PrepareWarpgroup;

    __device__ void run() {
        clear_above_diagonals();
        for (; stage.chunk().extent.exists; ++stage.number) {
            make_scores();
            finish();
        }
        if constexpr (kOutputs) store_last_outputs();
    }

private:
    // Warp w has w + 1 blocks of A. So the long rows of T go to the first warps, and the copies to the one with T's
    // shortest row.
    static constexpr int kBarrier = 2, kCopyingWarp = 2;

    __device__ int row_of_t() const { return warp < 2 ? 3 - warp : warp - 2; }

    // Nothing writes there later.
    __device__ void clear_above_diagonals() const {
#pragma unroll 1
        for (int i = 2 * (warp + 1); i < 2 * kChunkBlocks; ++i) {
            const Stage own = Stage::of(i % 2);
            RowOfBlocks(own.t_high(), warp).store(i / 2, {});
            RowOfBlocks(own.t_low(), warp).store(i / 2, {});
            RowOfBlocks(own.a(), warp).store(i / 2, {});
        }
    }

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

    // `q_norms` are those of this lane's two rows, times the scale. Two lanes of each four store one row's factors.
    __device__ void store_factors(const float (&q_norms)[2]) const {
        KeyResults& keys = stage.keys();
        Factors& factors = stage.factors();
        const int half = lane_index() & 1;
        const auto own = [&](TokenFactors& of) -> float& { return of.of_row(warp, half); };
        const auto found = DecayFactors::of(chosen(half, q_norms[1], q_norms[0]), own(keys.k_norm), own(keys.beta),
                                            own(keys.log2_decay), keys.log2_decay[kChunkLen - 1]);
        if (lane_index() & 2) return;
        if constexpr (kOutputs) own(factors.q_read) = found.q_read;
        own(factors.k_read) = found.k_read;
        own(factors.carry) = found.carry;
        if (warp == kChunkBlocks - 1 && lane_index() == 29)
            factors.chunk_decay = found.from_start, factors.beta_above_one = keys.beta_above_one;
    }

    __device__ void make_scores() const {
        if constexpr (kOutputs) {
            stage.wait(stage.shared.queries_loaded);
            if (__builtin_expect(needs_cleaning(), false)) {
                clean(stage.q(), kBarrier);
                stage.wait(stage.shared.keyed);
            }
            stage.wait(stage.shared.keys_loaded);
            ChunkSums sums(Unset{});
            begin_products();
            sums.add<Major::kInner, Major::kInner>(stage.q(), stage.k(), false);
            commit_products();
            const Squares squares = squares_of(stage.q());
            const float scale = kScaled ? kScoreLift : params.problem.scale;
            const float q_norms[] = {scale * norm_of(squares, 0), scale * norm_of(squares, 1)};
            stage.wait(stage.shared.keyed);
            acquire_stages();
            finish_products(sums);
            store_scores(sums, q_norms);
        } else {
            stage.wait(stage.shared.keyed);
            acquire_stages();
            store_factors({0.0f, 0.0f});
        }
    }

    __device__ void store_scores(const ChunkSums& sums, const float (&q_norms)[2]) const {
        const RowOfBlocks scores(stage.a(), warp);
        const BlockSum diagonal = weigh(
            sums, q_norms, [&](int block, const BlockSum& values) { scores.store(block, Operand::of<Input>(values)); });
        const int lead = row_in_block(0) - column_in_block(0);
        const u32 keep = lead > 0 ? ~0u : lead == 0 ? 0xffff : 0;
        const Operand whole = Operand::of<Input>(diagonal);
        scores.store(warp, {{whole.pairs[0] & keep, whole.pairs[1], 0, whole.pairs[3] & keep}});
        store_factors(q_norms);
    }

    // Stores one row of blocks of T.
    __device__ void invert() const {
        KeyResults& keys = stage.keys();
        if (kQueryWarpsInvert && inverts_quickly()) {
            InverseScratch::Diagonal& diagonal = keys.diagonal[warp];
            diagonal.set_inverse_quickly(diagonal.inverse.load<ptx::Orientation::kAsStored>(true).low);
            ptx::named_barrier_sync(kBarrier, kWarpgroupSize);
        }
        const int row = row_of_t();
        const RowOfBlocks high(stage.t_high(), row);
        const auto store_high = [&](int column, const SplitOperand& block) { high.store(column, block.high); };
        if (__builtin_expect(inverts_quickly(), true))
            return invert_row<true>(row, keys.diagonal, keys.below, store_high);
        const bool beta_above_one = keys.beta_above_one;
        invert_row(row, keys.diagonal, keys.below, [&](int column, SplitOperand block) {
            if constexpr (kScaled) {
                const auto value = [parts = block](int i) { return parts.high.at(i) + parts.low.at(i); };
                block.high = Operand::of<f16>(value);
                block.low = Operand::of<f16>([&](int i) { return value(i) - block.high.at<f16>(i); });
            }
            store_high(column, block);
            if (beta_above_one) block.low.store(stage.t_low(), kBlock * row, kBlock * column);
        });
    }

    __device__ void finish() const {
        // By now the store of the last output has probably read the tile that v goes to.
        if constexpr (kOutputs)
            run_elected(kCopyingWarp,
                        [&](Copies copies) { copies.load_values(stage), copies.prefetch_queries(stage.shifted(2)); });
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
