// Linear attention in chunks of 16 tokens on `mma.sync`, for any GPU from Ampere on. Nothing but the
// inputs and the results touches global memory.
//
// For a chunk that starts from state S, with D(j, i) the decay of the tokens after j through i:
//
//     A[i][j] =  q[i].(D(j, i) k[j]) beta[j]   for j <= i
//     N[i][j] = -k[i].(D(j, i) k[j]) beta[j]   for j < i,     T = (I - N)^-1
//     R = v - (D(start, i) k) S                               without the delta rule, R = v, T = I and beta = 1
//     o = (D(start, i) q) S + (A T) R
//     S <- D(start, last) S + (D(j, last) k)^T (beta T) R
//
// `mma.sync` is as efficient on 16 tokens as on 64, and so short a chunk needs the fewest products. One warp can
// prepare it alone, with T in f32. A T and beta T go to the tensor cores as a high and a low bf16 part each. A repeated
// key with beta near 2 needs that precision.
//
// Grid: persistent, at most one block per SM. `attention/common/schedule.cuh` assigns the chunks to blocks.
//
// The kernel is warp-specialised. The first kStateWarps warps are the consumers (`state_warps.cuh`): they keep
// kSliceColumns value columns of the state in registers. The other kPrepareWarps are the producers
// (`prepare_warps.cuh`): they run ahead and take the chunks round-robin. Each owns kDepth pipeline stages in shared
// memory, which it loads itself. `layout.cuh` says who signals each barrier.
//
// Options: Input (bf16 or f16), Key (the type of q and k: Input or f32), kDeltaRule, kPerChannel with the type Decay of
// such a `log_decay`, kKeyDim, to which K is padded with zeros, kUpdates for each token, and kMamba. With that, dt has
// limits and takes beta's place, and the skip is added.
#include "attention/sm80/prepare_warps.cuh"
#include "attention/sm80/state_warps.cuh"

constexpr int kThreads = (kStateWarps + kPrepareWarps) * kWarpSize;

extern "C" __global__ void __launch_bounds__(kThreads, 1) attention_general(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    if (threadIdx.x < kPrepareWarps) ptx::mbarrier_init(shared.meta[threadIdx.x].released, kStateWarps * kWarpSize);
    if (threadIdx.x == kWarpSize) shared.scheduler.init();
    __syncthreads();
    follow_earlier_kernels();
    const int warp = warp_index();
    if (warp < kStateWarps) {
        // The state warps check the call's indices here, since they are idle until the first chunk is prepared. The
        // last blocks do it, which are the likeliest to have no ticket.
        params.problem.check.run((gridDim.x - 1 - blockIdx.x) * kStateWarps + warp, gridDim.x * kStateWarps);
        StateWarp(params, warp).run(shared);
    } else {
        PrepareWarp(params, shared, warp - kStateWarps).run();
    }
}
