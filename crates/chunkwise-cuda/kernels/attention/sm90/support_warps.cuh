// The support warpgroup, which replaces the query warpgroup in a summary. Each of its warps runs a loop of its own:
//
//   - The first two compute the long rows of T.
//   - The third loads v, and computes the short rows.
//   - The fourth, the control warp, schedules the chunks, loads k, and reads the gates.
#pragma once
#include "attention/sm90/gates.cuh"
#include "attention/sm90/prepare.cuh"

class SupportWarpgroup : PrepareWarpgroup {
public:
    using PrepareWarpgroup::PrepareWarpgroup;

    __device__ void run() {
        if (warp == kRowWarps) return control();
        for_each_row([&](int row) { clear_above_diagonals(row); });
        for (; stage.chunk().extent.exists; ++stage.number) {
            stage.shifted(-2).wait(stage.shared.released);
            if (warp == kValueWarp) run_elected([&] { Copies(params, stage).load_values(); });
            stage.wait(stage.shared.keyed);
            const bool beta_above_one = stage.gates().beta_above_one;
            if constexpr (kDeltaRule) for_each_row([&](int row) { store_row_of_t(row, beta_above_one, own_lane()); });
            publish();
        }
    }

private:
    static constexpr int kValueWarp = kRowWarps - 1;

    template <class Use>
    __device__ void for_each_row(Use use) const {
#pragma unroll 1
        for (int row = kChunkBlocks - 1 - warp;; row = 0) {
            use(row);
            if (row != 1) return;
        }
    }

    // The first chunk has been scheduled. This warp runs as far ahead as the stages of k allow. The gates' loads are in
    // flight while it loads k and schedules the next chunk.
    __device__ void control() {
        const Gates& gates = params.problem.gates;
        for (; stage.chunk().extent.exists; ++stage.number) {
            const Reader decays = fetch_gate(gates.log_decay, stage), betas = fetch_gate(gates.beta, stage);
            stage.shifted(-Shared::kKeyStages).wait(stage.shared.released);
            run_elected([copies = Copies(params, stage)] { copies.load_keys(), copies.prefetch(); });
            stage.shifted(1).schedule(params);
            store_decays(gates, stage, decays), store_betas(gates, stage, betas);
            ptx::mbarrier_arrive(stage.in(stage.shared.gated));
        }
    }
};
