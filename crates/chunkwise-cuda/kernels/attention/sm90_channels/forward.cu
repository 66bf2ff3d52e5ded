// Linear attention with a decay per channel (KDA, GLA), in chunks of 16 tokens, on Hopper. Nothing but the inputs and
// the results touches global memory.
//
// For a chunk that starts from state S, with D(j, i) the decay of the tokens after j through i:
//
//     A[i][j] =  q[i].(D(j, i) k[j])           for j <= i
//     N[i][j] = -k[i].(D(j, i) k[j]) beta[j]   for j < i,     T = diag(beta) (I - N)^-1
//     U = T (v - (D(start, i) k) S)                           without the delta rule, U = v
//     o = (D(start, i) q) S + A U
//     S <- D(start, last) S + (D(j, last) k)^T U
//
// Most of the work is the gate and the decay factors of each element of q and k. One warp can prepare so short a chunk
// alone, so eight warps do that work at once with no barrier between them.
//
// Grid: persistent, at most one block per SM. `attention/common/schedule.cuh` assigns the chunks to blocks.
//
// The kernel is warp-specialised. The first two warpgroups are the consumers (`state_warps.cuh`): each keeps 64 value
// columns of the state in `wgmma` accumulators. The other eight warps are the producers (`prepare_warps.cuh`): they run
// ahead, take the chunks round-robin, and issue the TMA loads (`copies.cuh`). The chunks pass through pipeline stages
// in shared memory. `layout.cuh` says who signals each barrier.
//
// A call with few heads gives each a "pair", a cluster of two blocks. Each block then has one of the state warpgroups.
// It prepares every other chunk, and copies that to the other block through distributed shared memory. So no work is
// done twice, and the results have the same bits as a lone block's. With fewer heads still, two pairs run each as a
// relay, which `attention/common/tasks.cuh` explains.
//
// Options: kDeltaRule, Decay (the type of `log_decay`), kClusterBlocks (1 or 2), kFirstLegPercent, and kOutputs (off
// for the summaries of a split call, which need no q). q, k and v are bf16.
#include "attention/sm90_channels/prepare_warps.cuh"
#include "attention/sm90_channels/state_warps.cuh"

static_assert(kThreads == (kStateWarps + kPrepareWarps) * kWarpSize);

constexpr int kStateRegisters = kPaired ? 216 : 152;
constexpr int kPrepareRegisters = kPaired ? 144 : 104;

// Neither block of a pair may reach into the other before that has started, or after it has ended.
__device__ inline void meet_other_block() {
    if constexpr (kPaired) ptx::cluster_arrive(), ptx::cluster_wait();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_hopper_channels(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    if (threadIdx.x < kStages) shared.init_barriers(threadIdx.x);
    if (threadIdx.x == kWarpSize) shared.scheduler.init();
    if (threadIdx.x == 2 * kWarpSize) {
        ptx::prefetch_map(params.decay_map), ptx::prefetch_map(params.k_map);
        ptx::prefetch_map(params.q_map), ptx::prefetch_map(params.v_map);
    }
    __syncthreads();
    meet_other_block();
    follow_earlier_kernels();
    if (warp_index() < kStateWarps) {
        ptx::grow_registers<kStateRegisters>();
        StateWarp(params, shared).run();
    } else {
        ptx::shrink_registers<kPrepareRegisters>();
        PrepareWarp(params, shared).run(warp_index() - kStateWarps);
    }
    // The prepare warps end first, and the last blocks may have no ticket at all. This code is last for the reason that
    // `common/code_order.cuh` gives.
    if (const u32 warp = warp_index() - kStateWarps; kOutputs && warp < kPrepareWarps) {
        params.problem.check.run((gridDim.x - 1 - blockIdx.x) * kPrepareWarps + warp, gridDim.x * kPrepareWarps);
        params.problem.zero_padding(blockIdx.x * kPrepareWarps + warp, gridDim.x * kPrepareWarps);
    }
    meet_other_block();
}
