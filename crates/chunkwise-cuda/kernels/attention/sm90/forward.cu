// Linear attention with a decay per head, in chunks of 64 tokens, on Hopper. Nothing but the inputs
// and the results touches global memory.
//
// For a chunk that starts from state S, with G the running sum of the log-decay:
//
//     A[i][j] =  q[i].k[j] beta[j] exp(G[i] - G[j])   for j <= i
//     N[i][j] = -k[i].k[j] beta[j] exp(G[i] - G[j])   for j < i,      T = (I - N)^-1
//     W = T (v - exp(G) k S)                          without the delta rule, W = v and beta = 1
//     o = exp(G) q S + A W
//     S <- exp(G[last]) S + k^T (beta exp(G[last] - G) W)
//
// Grid: persistent, at most one block per SM. `attention/common/schedule.cuh` assigns the chunks to blocks.
//
// The kernel is warp-specialised. Warpgroups 0 and 1 are the consumers (`state_warps.cuh`): each keeps 64 value columns
// of the state in registers. The other warpgroups are the producers (`prepare_warps.cuh`): they run ahead and compute A
// and T, the factors of the WY representation. They take the chunks round-robin. Each owns one pipeline stage in shared
// memory, and issues that stage's TMA copies (`control.cuh`). `layout.cuh` says who signals each barrier.
//
// Options: Input (bf16 or f16), kDeltaRule, kOutputs (off for the summaries of a split call, which need no q).
#include "attention/sm90/prepare_warps.cuh"
#include "attention/sm90/state_warps.cuh"
#include "ptx/warp.cuh"

constexpr int kStateRegisters = kOutputs ? 192 : 144;
constexpr int kPrepareRegisters = 64;
static_assert(kThreads == kStateWarps * kWarpSize + kStages * kWarpgroupSize);

extern "C" __global__ void __launch_bounds__(kThreads, 1) attention_hopper(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    if (threadIdx.x < kStages) {
        StageMeta& meta = shared.meta[threadIdx.x];
        for (ptx::Mbarrier& barrier : meta.keys_loaded) ptx::mbarrier_init(barrier, 1);
        ptx::mbarrier_init(meta.values_loaded, 1);
        ptx::mbarrier_init(meta.prepared, kWarpgroupSize);
        ptx::mbarrier_init(meta.released, kStateWarps * kWarpSize);
        ptx::mbarrier_init_fence();
    }
    if (threadIdx.x == kWarpSize) shared.scheduler.init();
    __syncthreads();
    follow_earlier_kernels();
    if (warp_index() < kStateWarps) {
        ptx::grow_registers<kStateRegisters>();
        // The state warps check the call's indices here, since they are idle until the first chunk is prepared. The
        // last blocks do it, which are the likeliest to have no ticket.
        if constexpr (kOutputs)
            params.problem.check.run((gridDim.x - 1 - blockIdx.x) * kStateWarps + warp_index(),
                                     gridDim.x * kStateWarps);
        StateWarpgroup{params, warp_index(), {}}.run(shared);
    } else {
        ptx::shrink_registers<kPrepareRegisters>();
        PrepareWarpgroup::run(params);
    }
}
