// The spare warpgroup: the second state warpgroup of a block with half a slice, which has no columns. The query
// warpgroup is then the slowest, so this one reads the gates in its place, from the third chunk on.
#pragma once
#include "attention/sm90/gates.cuh"

class SpareWarpgroup : GateWarpgroup {
public:
    using GateWarpgroup::GateWarpgroup;

    __device__ void run() {
#pragma unroll 1
        for (; stage.chunk().extent.exists; ++stage.number) {
            if (kOutputs && warp < kGateWarps) {
                stage.wait(stage.shared.keyed);
                if (stage.number == 0) fetch(stage.shifted(kLead).chunk());
                pass_gates(stage.shifted(kLead));
            }
            stage.wait(stage.shared.prepared);
            ptx::mbarrier_arrive(stage.in(stage.shared.released));
        }
    }
};
