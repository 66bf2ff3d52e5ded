// The projection of a few tokens in plain f32 arithmetic, for any types and any layout.
//
// Grid: warps loop over pairs of a column and a group of tokens. Lanes share the summed axis.
#include "projection/operands.cuh"

using Params = Operands;
static_assert(sizeof(Params) == kParamBytes);

constexpr int kThreads = 256;
constexpr int kGroupTokens = 4;
constexpr int kDepth = 8;  // loads that a lane has in flight

// A lane's elements of a row for one step, with zeros past the row's end.
template <int kRank>
__device__ void load(float (&values)[kDepth], const Tensor<kRank>& tensor, i64 row, i64 first, i64 inner) {
    load_all(tensor, values,
             [&](int i) { return row + smaller(first + i * kWarpSize, inner - 1) * tensor.stride[kRank - 1]; });
#pragma unroll
    for (int i = 0; i < kDepth; ++i) values[i] = first + i * kWarpSize < inner ? values[i] : 0.0f;
}

extern "C" __global__ void __launch_bounds__(kThreads) projection_scalar_stream(const __grid_constant__ Params params) {
    constexpr int kWarps = kThreads / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    const i64 groups = ceil_div<i64>(params.tokens, kGroupTokens);
    for (i64 task = i64(blockIdx.x) * kWarps + threadIdx.x / kWarpSize; task < groups * params.columns;
         task += i64(gridDim.x) * kWarps) {
        const i64 column = task / groups, token = task % groups * kGroupTokens;
        const i64 weight_row = params.weight_offset(column);
        i64 x_rows[kGroupTokens];
#pragma unroll
        for (int m = 0; m < kGroupTokens; ++m) x_rows[m] = params.x_offset(token + m);

        float sums[kGroupTokens] = {};
        for (i64 first = lane; first < params.inner; first += kDepth * kWarpSize) {
            float weights[kDepth], inputs[kDepth];
            load(weights, params.weight, weight_row, first, params.inner);
#pragma unroll
            for (int m = 0; m < kGroupTokens; ++m) {
                if (token + m >= params.tokens) break;
                load(inputs, params.x.last, x_rows[m], first, params.inner);
#pragma unroll
                for (int i = 0; i < kDepth; ++i) sums[m] += inputs[i] * weights[i];
            }
        }
        float own = 0.0f;
#pragma unroll
        for (int m = 0; m < kGroupTokens; ++m) {
#pragma unroll
            for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
                sums[m] += __shfl_xor_sync(kFullWarp, sums[m], distance);
            if (lane == m) own = sums[m];
        }
        if (lane < kGroupTokens) params.finish(token + lane, column, own);
    }
}
