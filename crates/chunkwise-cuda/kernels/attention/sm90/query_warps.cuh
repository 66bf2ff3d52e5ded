// The query warpgroup: a chunk's A, the rest of its T, and the TMA copies.
#pragma once
#include "attention/sm90/gates.cuh"
#include "attention/sm90/token_queries.cuh"

class QueryWarpgroup : GateWarpgroup {
public:
    using GateWarpgroup::GateWarpgroup;

    __device__ void run() {
        start();
        const auto clean = [&](int inputs) {
            stage.wait(stage.shared.queries_loaded);
            clear_rows(stage.q(), tokens_in(stage.chunk(), inputs), kBarrier);
        };
        for_each_chunk(clean, [&](int inputs) {
            const int next_inputs = prepare(inputs);
            if (warp < kGateWarps && !stage.chunk().extent.is_half) pass_gates(stage.shifted(kLead));
            return next_inputs;
        });
        store_last_outputs();
    }

private:
    // Three warps issue a copy each while the product runs. The one that stores the output also loads v. With several
    // updates a token only the first two have scores, so that is the third.
    static constexpr int kBarrier = 2, kKeyWarp = 1, kQueryWarp = 2, kValueWarp = kUpdates > 1 ? 2 : 0;

    // Returns the next chunk's `inputs`.
    __device__ int prepare(int inputs) {
        const int lane = own_lane();
        Shared& shared = stage.shared;
        // The chunk before the last leaves its stages to this chunk and to the next two.
        wait_for_all(stage.phase(shared.queries_loaded), stage.phase(shared.keyed),
                     stage.shifted(-2).phase(shared.released));
        const PairWeights weights(stage.gates(), warp, lane);
        const RowPair squares = squares_of(stage.q(), lane);
        const Copies copies(params, stage.shifted(warp == kKeyWarp ? kLead : warp == kQueryWarp ? 1 : -2));
        ChunkSums sums(Unset{});
        begin_products();
        sums.add<Major::kInner, Major::kInner>(stage.q(), stage.k(), false);
        commit_products();
        run_elected([&] {
            if (warp == kKeyWarp) copies.load_keys();
            if (warp == kQueryWarp) copies.load_queries();
            if (kUpdates == 1 && warp == kValueWarp && stage.number >= 2) copies.store_output();
        });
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
        } else {
            store_scores(sums, weights, norms, lane);
        }
        const bool beta_above_one = stage.gates().beta_above_one;
        if (warp == kValueWarp) {
            if (kUpdates > 1 && stage.number >= 2) store_token_outputs(params.problem, stage.shifted(-2), lane);
            // By now a bulk store of the last output has probably read the tile that v goes to.
            run_elected([&] { Copies(params, stage).load_values(); });
        }
        const int next_inputs = stage.shifted(1).chunk().extent.inputs;
        renew_index();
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
            if constexpr (kUpdates > 1) {
                store_token_outputs(params.problem, stage.at(number), lane_index());
            } else {
                run_elected([&] { Copies(params, stage.at(number)).store_output(); });
            }
        }
        finish_stores();
    }
};
