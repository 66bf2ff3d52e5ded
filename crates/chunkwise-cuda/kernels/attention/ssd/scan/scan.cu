// The scan of Mamba-2 over a sequence's chunks, in either direction.
//
// Grid: `lanes` times `units` blocks. A block takes kSlices slices of one key head, in every `lanes`-th sequence.
// Warpgroups: one for the state of each slice, the prepare warps, and the producers. `layout.cuh` lists the barriers.
//
// Where half the SMs would be idle, a cluster of two blocks takes the place of each. The first one ends early. The
// second runs through the same chunks without outputs, which is much faster, and then does the rest. That changes no
// bit.
#include "attention/ssd/scan/prepare_warps.cuh"
#include "attention/ssd/scan/producer_warps.cuh"
#include "attention/ssd/scan/state_warps.cuh"
#include "common/launch.cuh"

constexpr int kThreads = (kSlices + 2) * kWarpgroupSize;
constexpr int kStateRegisters = kSlices == 1 ? 248 : 192, kPrepareRegisters = kSlices == 1 ? 128 : 72;
constexpr int kProducerRegisters = kSlices == 1 ? 128 : 56;

extern "C" __global__ void __launch_bounds__(kThreads, 1) attention_ssd(const __grid_constant__ Params p) {
    Shared& shared = ptx::shared_memory<Shared>();
    const int slices = Unit(p).slices, warp = warp_index(), group = warp / kWarpgroupWarps;
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < kStages; ++stage) {
            ptx::mbarrier_init(shared.keys_loaded[stage], 1 + slices);
            ptx::mbarrier_init(shared.values_loaded[stage], 1);
            ptx::mbarrier_init(shared.consumed[stage], kWarpgroupWarps * slices);
            shared.pending[stage] = {};
        }
        for (ptx::Mbarrier& prepared : shared.prepared) ptx::mbarrier_init(prepared, kWarpgroupWarps);
        ptx::mbarrier_init(shared.started, kWarpgroupWarps);
        ptx::mbarrier_init_fence();
    }
    follow_earlier_kernels();
    p.problem.check.run_in_blocks(gridDim.x);
    __syncthreads();
    if (p.is_shared()) ptx::cluster_arrive(), ptx::cluster_wait();
    if (group < kSlices) {
        ptx::grow_registers<kStateRegisters>();
        if (group < slices) StateWarps(p, shared, group).run();
    } else if (group == kSlices) {
        ptx::shrink_registers<kPrepareRegisters>();
        run_prepare_warps(p, shared);
    } else {
        ptx::shrink_registers<kProducerRegisters>();
        const int role = warp % kWarpgroupWarps;
        if (role == 0) {
            ValueWarp(p, shared).run();
        } else if (role <= (kSlices == 1 ? 2 : slices)) {
            run_gate_warp(p, shared, role - 1);
        } else if (role == kWarpgroupWarps - 1) {
            run_key_warp(p, shared);
            zero_padding(p);
        }
    }
}
