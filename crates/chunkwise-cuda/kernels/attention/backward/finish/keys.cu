// Finishes dq and dk where no one block saw all of a key head: sums them over its value heads, and takes them through
// the norms.
//
// Grid: one block per (slot, key head, q or k). 16 lanes share a token, and each has four of every 64 channels.
//
// Options: kKeyDim, to which K is padded; Share, the type of the value heads' shares; kAligned, as for `Quad`.
#include "attention/backward/problem.cuh"
#include "common/launch.cuh"
#include "common/quad.cuh"

struct KeysParams {
    Params backward;
    Tensor<4> inputs[2];   // q and k, as the caller gave them
    Tensor<4> results[2];  // dq and dk; either may be absent
};
static_assert(sizeof(KeysParams) == kParamBytes);

constexpr int kQuads = kKeyDim / 64;

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_backward_keys(const __grid_constant__ KeysParams params) {
    follow_earlier_kernels();
    const Problem& problem = params.backward.problem;
    const u32 key_heads = problem.value_heads / problem.group, is_k = blockIdx.x % 2, head = blockIdx.x / 2 % key_heads;
    const Tensor<4>&input = params.inputs[is_k], &shares = params.backward.d_keys[is_k], &result = params.results[is_k];
    const Chunk chunk = params.backward.chunk_in(blockIdx.x / 2 / key_heads);
    if (chunk.inputs == 0 || !result.present()) return;
    const auto column = [](int quad) { return int(64 * quad + threadIdx.x % 16 * 4); };
#pragma unroll 1
    for (int token = threadIdx.x / 16; token < kChunkLen; token += kThreads / 16) {
        const int len = token < chunk.inputs ? problem.key_dim : 0;
        Quad own[kQuads], sums[kQuads] = {};
#pragma unroll
        for (int n = 0; n < kQuads; ++n) {
            own[n] = Quad::fetch(input, input.offset(chunk.row, chunk.token + token, head), column(n),
                                 problem.normalize ? len : 0);
        }
        const Share* share = shares.at<Share>(shares.offset(chunk.slot, token, head * problem.group));
#pragma unroll 2
        for (int other = 0; other < problem.group; ++other, share += shares.stride[2]) {
#pragma unroll
            for (int n = 0; n < kQuads; ++n) {
                const auto four = column(n) < len ? Packed<Share, 4>::load(share + column(n)) : Packed<Share, 4>{};
#pragma unroll
                for (int i = 0; i < 4; ++i) sums[n].at[i] += column(n) + i < len ? four[i] : 0.0f;
            }
        }
        float squares = 0.0f, along = 0.0f;
#pragma unroll
        for (int n = 0; n < kQuads; ++n) {
            own[n].widen(input);
            squares = own[n].dot(own[n], squares);
            along = own[n].dot(sums[n], along);
        }
        const float norm = problem.norm_factor(sum_lanes<1, 16>(squares));
        along = sum_lanes<1, 16>(along) * norm * norm;
#pragma unroll
        for (int n = 0; n < kQuads; ++n) {
#pragma unroll
            for (int i = 0; i < 4; ++i) sums[n].at[i] -= problem.normalize ? along * own[n].at[i] : 0.0f;
            sums[n].store(result, result.offset(chunk.row, chunk.token + token, head), column(n), len);
        }
    }
}
