// The query warpgroup: a chunk's A, the rest of its T, the state warps' factors, and the TMA copies.
#pragma once
#include "attention/sm90/prepare.cuh"

class QueryWarpgroup : PrepareWarpgroup {
public:
    using PrepareWarpgroup::PrepareWarpgroup;

    __device__ void run() {
        clear_above_diagonals(warp);
        for (; stage.chunk().extent.exists; ++stage.number) {
            make_scores();
            // By now the store of the last output has probably read the tile that v goes to.
            run_elected(kCopyingWarp,
                        [&](Copies copies) { copies.load_values(stage), copies.prefetch_queries(stage.shifted(2)); });
            if constexpr (kDeltaRule) store_row_of_t(row_of_t());
            publish();
        }
        store_last_outputs();
    }

private:
    // Warp w has w + 1 blocks of A. So the long rows of T go to the first warps, and the copies to the one with T's
    // shortest row.
    static constexpr int kBarrier = 2, kCopyingWarp = 2;

    __device__ int row_of_t() const { return warp < 2 ? 3 - warp : warp - 2; }

    __device__ void start_copies() const {
        run_elected(kCopyingWarp, [&](Copies copies) {
            if (stage.number >= 2) copies.store_output(stage.shifted(-2));
            copies.load_keys(stage.shifted(2));
            copies.load_queries(stage.shifted(1));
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
        own(factors.q_read) = found.q_read;
        own(factors.k_read) = found.k_read;
        own(factors.carry) = found.carry;
        if (warp == kChunkBlocks - 1 && lane_index() == 29)
            factors.chunk_decay = found.from_start, factors.beta_above_one = keys.beta_above_one;
    }

    __device__ void make_scores() const {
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
        wait_for_stages();
        start_copies();
        finish_products(sums);
        store_scores(sums, q_norms);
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
