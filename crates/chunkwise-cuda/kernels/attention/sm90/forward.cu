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
// The kernel is warp-specialised, and each chunk passes through three groups of warps in turn:
//
//   1. The key warpgroup (`key_warps.cuh`) runs the scheduler, reads the gates, computes N, and inverts its diagonal
//      blocks.
//   2. The query warpgroup (`query_warps.cuh`) computes A and the rest of T, the factors of the WY representation. It
//      also issues the TMA copies (`copies.cuh`).
//   3. The two state warpgroups (`state_warps.cuh`) are the consumers. Each keeps 64 value columns of the state in
//      registers.
//
// The first two are bound by latency, and they set the pace. Where a warpgroup is free, it takes over some of their
// work
// (`support_warps.cuh`). That is the query warpgroup in a summary, and the second state warpgroup where a block has
// only half of a slice's columns. `layout.cuh` says who signals each barrier.
//
// Options: Input (bf16 or f16), kDeltaRule, kOutputs (off for the summaries of a split call, which need no q).
#include "attention/sm90/key_warps.cuh"
#include "attention/sm90/query_warps.cuh"
#include "attention/sm90/state_warps.cuh"
#include "attention/sm90/support_warps.cuh"
#include "ptx/warp.cuh"

constexpr int kStateRegisters = kOutputs ? 192 : 168;
constexpr int kPrepareRegisters = 256 - kStateRegisters;
constexpr int kSupportedRegisters = kOutputs ? 104 : kPrepareRegisters;
static_assert(kThreads == kStateWarps * kWarpSize + 2 * kWarpgroupSize);

// The state warps zero the padding and check the call's indices while the first chunk is prepared. The last blocks do
// the check, since they are the likeliest to have no ticket. Every block does kStateWarps shares of both.
__device__ inline void use_idle_time(const Problem& problem, int warp, int state_warps) {
#pragma unroll 1
    for (int share = warp; share < kStateWarps; share += state_warps) {
        problem.zero_padding(blockIdx.x * kStateWarps + share, gridDim.x * kStateWarps);
        problem.check.run((gridDim.x - 1 - blockIdx.x) * kStateWarps + share, gridDim.x * kStateWarps);
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) attention_hopper(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    const int warp = warp_index();
    if (ptx::elect_one()) shared.init_barriers(warp);
    if (warp == kThreads / kWarpSize - 1 && ptx::elect_one()) Copies{params}.prefetch_maps();
    // The first chunk is found before the roles part, so that all of them can start on it at once.
    if (warp == kFirstKeyWarp + kSchedulingWarp) {
        if (ptx::elect_one()) shared.scheduler.init();
        __syncwarp();
    }
    follow_earlier_kernels();
    const auto is_half = [] { return kOutputs && Stage::of(0).chunk().extent.is_half; };
    if (warp == kFirstKeyWarp + kSchedulingWarp) {
        Stage::of(0).schedule(params);
        shared.init_barriers_of_roles(is_half());
    }
    __syncthreads();
    const int state_warps = kStateWarps >> is_half(), own = warp % kWarpgroupWarps;
    if (warp < state_warps) {
        ptx::grow_registers<kStateRegisters>();
        if constexpr (kOutputs) use_idle_time(params.problem, warp, state_warps);
        StateWarpgroup{params, warp_index(), {}}.run();
    } else if (!kOutputs || is_half()) {
        ptx::shrink_registers<kSupportedRegisters>();
        if (warp - own == kFirstKeyWarp) {
            KeyWarpgroup<true>(params, own).run();
        } else if (kOutputs && warp >= kFirstQueryWarp) {
            QueryWarpgroup<true>(params, own).run();
        } else {
            SupportWarpgroup(params, own).run();
        }
    } else {
        ptx::shrink_registers<kPrepareRegisters>();
        if (warp < kFirstQueryWarp) {
            KeyWarpgroup<false>(params, own).run();
        } else {
            QueryWarpgroup<false>(params, own).run();
        }
    }
}
