// The support warpgroup, which replaces the query warpgroup in a summary. It does the same work without q and A.
#pragma once
#include "attention/sm90/control.cuh"

class SupportWarpgroup : ControlWarpgroup {
public:
    using ControlWarpgroup::ControlWarpgroup;

    __device__ void run() {
        start();
        for (; stage.chunk().extent.exists; ++stage.number) {
            stage.shifted(-2).wait(stage.shared.released);
            if (warp == kValueWarp) run_elected([copies = Copies(params, stage)] { copies.load_values(); });
            if (warp == kLoadingWarp)
                run_elected([copies = Copies(params, stage.shifted(kLead))] { copies.load_keys(); });
            stage.wait(stage.shared.keyed);
            if constexpr (kDeltaRule) store_row_of_t(warp, stage.gates().beta_above_one, own_lane());
            publish();
            control(stage.shifted(kLead));
        }
    }

private:
    static constexpr int kValueWarp = 3;
};
