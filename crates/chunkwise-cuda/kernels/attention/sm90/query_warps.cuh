// The query warpgroup: a chunk's A, the rest of its T, and the TMA copies.
#pragma once
#include "attention/sm90/token_queries.cuh"

class QueryWarpgroup : PrepareWarpgroup {
public:
    using PrepareWarpgroup::PrepareWarpgroup;

    __device__ void run() {
        clear_above_diagonals(warp);
        const auto clean = [&](int inputs) {
            stage.wait(stage.shared.queries_loaded);
            clear_rows(stage.q(), tokens_in(stage.chunk(), inputs), kBarrier);
        };
        for_each_chunk(clean, [&](int inputs) { return prepare(inputs); });
        store_last_outputs();
    }

private:
    // Warp w computes row w of T, so the first has time to store the output and load v. With several updates a token,
    // only the first two have scores, and the third does those copies.
    static constexpr int kBarrier = 2, kValueWarp = kUpdates > 1 ? 2 : 0;

    __device__ void store_output(Stage of) const {
        if constexpr (kUpdates > 1) {
            if (warp == kValueWarp) store_token_outputs(params.problem, of, held_lane.get());
        } else {
            run_elected(kValueWarp, [&](Copies copies) { copies.store_output(of); });
        }
    }

    // Each warp issues one kind of copy.
    __device__ void start_copies() const {
        if (kUpdates == 1 && stage.number >= 2) store_output(stage.shifted(-2));
        run_elected(1, [&](Copies copies) { copies.load_queries(stage.shifted(1)); });
        run_elected(2 - kValueWarp, [&](Copies copies) { copies.load_keys(stage.shifted(2)); });
        run_elected(3, [&](Copies copies) { copies.prefetch(stage.shifted(2)); });
    }

    // Returns the next chunk's `inputs`.
    __device__ int prepare(int inputs) const {
        const int lane = held_lane.get();
        stage.wait(stage.shared.queries_loaded);
        const RowPair squares = squares_of(stage.q(), lane);
        stage.wait(stage.shared.keyed);
        ChunkSums sums(Unset{});
        begin_products();
        sums.add<Major::kInner, Major::kInner>(stage.q(), stage.k(), false);
        commit_products();
        const PairWeights weights(stage.gates(), warp, lane);
        const bool beta_above_one = stage.gates().beta_above_one;
        const int next_inputs = stage.shifted(1).chunk().extent.inputs;
        wait_for_stages();
        start_copies();
        RowPair norms = norms_of(squares, tokens_in(stage.chunk(), inputs), lane);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            norms.at[half] *= kScaled ? kScoreLift : params.problem.scale;
            const float q_read = DecayFactors::of(norms.at[half], 0.0f, 0.0f, weights.through().at[half], 0.0f).q_read;
            if (kUpdates == 1 && lane % 4 == 0) stage.factors().q_read.of_row(warp, half, lane) = q_read;
        }
        finish_products(sums);
        if constexpr (kUpdates > 1) {
            store_token_scores(stage, sums, norms, warp, lane);
            if (stage.number >= 2) store_output(stage.shifted(-2));
        } else {
            store_scores(sums, weights, norms, lane);
        }
        // By now the store of the last output has probably read the tile that v goes to.
        run_elected(kValueWarp, [&](Copies copies) { copies.load_values(stage); });
        if constexpr (kDeltaRule) store_row_of_t(warp, beta_above_one, lane);
        publish();
        return next_inputs;
    }

    __device__ void store_scores(const ChunkSums& sums, const PairWeights& weights, RowPair norms, int lane) const {
        const KeyResults& keys = stage.keys();
        const RowOfBlocks scores(stage.a(), warp, lane);
        const Operand own = Operand::of<Input>(weights.on_diagonal(diagonal_of(sums, warp), norms, keys));
        weights.store_left<Input>(sums, norms, keys,
                                  [&](int column, const Operand& left) { scores.store(column, left); });
        const int lead = row_in_block(0, lane) - column_in_block(0, lane);
        const u32 keep = lead > 0 ? ~0u : lead == 0 ? 0xffff : 0;
        scores.store(warp, {{own.pairs[0] & keep, own.pairs[1], 0, own.pairs[3] & keep}});
    }

    __device__ void store_last_outputs() const {
        if (warp != kValueWarp) return;
#pragma unroll 1
        for (u32 number = larger(stage.number, 2u) - 2; number < stage.number; ++number) {
            stage.at(number).wait(stage.shared.released);
            store_output(stage.at(number));
        }
        finish_stores();
    }
};
