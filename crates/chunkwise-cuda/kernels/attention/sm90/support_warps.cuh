// The support warpgroup, which replaces the query warpgroup in a summary. Its first two warps only read the gates. Each
// of the others loads k or v, and computes two rows of T.
#pragma once
#include "attention/sm90/gates.cuh"

class SupportWarpgroup : GateWarpgroup {
public:
    using GateWarpgroup::GateWarpgroup;

    __device__ void run() {
        start();
        if (warp < kGateWarps) {
            for (; stage.chunk().extent.exists; ++stage.number) {
                stage.wait(stage.shared.keyed);
                pass_gates(stage.shifted(kLead));
            }
        } else {
            for (; stage.chunk().extent.exists; ++stage.number) prepare();
        }
    }

private:
    static constexpr int kValueWarp = kGateWarps;

    __device__ void prepare() const {
        const Copies copies(params, stage.shifted(warp == kValueWarp ? 0 : kLead));
        stage.shifted(-2).wait(stage.shared.released);
        run_elected([&] { warp == kValueWarp ? copies.load_values() : copies.load_keys(); });
        stage.wait(stage.shared.keyed);
        if constexpr (kDeltaRule) {
            const bool beta_above_one = stage.gates().beta_above_one;
#pragma unroll 1
            for (int row = warp;; row = kChunkBlocks - 1 - warp) {
                store_row_of_t(row, beta_above_one, own_lane());
                if (row != warp) break;
            }
        }
        publish();
    }
};
