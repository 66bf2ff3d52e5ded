// The projection of a few tokens in plain f32 arithmetic, for any types and any layout.
//
// Grid: warps loop over groups of 4 tokens and 4 columns. Lanes share the summed axis.
#include "projection/operands.cuh"

using Params = Operands;
static_assert(sizeof(Params) == kParamBytes);

constexpr int kThreads = 128;
constexpr int kGroupLen = 4;
constexpr int kDepth = 8;  // a lane's elements of each row in one step

// Loads one step of a group's rows, of which `count` are wanted. Past the rows' end it gives zeros.
template <int kRank>
__device__ void load(float (&values)[kGroupLen][kDepth], const Tensor<kRank>& tensor, const i64 (&rows)[kGroupLen],
                     i64 count, i64 first, i64 inner) {
    const i64 stride = tensor.stride[kRank - 1];
    const int left = smaller<i64>(inner - first, kDepth * kWarpSize);
    tensor.visit(0, [&](const auto* data) {
#pragma unroll
        for (int row = 0; row < kGroupLen; ++row) {
            const auto* source = data + rows[row] + first * stride;
#pragma unroll
            for (int i = 0; i < kDepth; ++i, source += kWarpSize * stride) {
                values[row][i] = row < count && i * kWarpSize < left ? ptx::to_float(*source) : 0.0f;
            }
        }
    });
}

extern "C" __global__ void __launch_bounds__(kThreads) projection_scalar_stream(const __grid_constant__ Params params) {
    constexpr int kWarps = kThreads / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    const i64 down = ceil_div<i64>(params.tokens, kGroupLen), groups = down * ceil_div<i64>(params.columns, kGroupLen);
    for (i64 group = i64(blockIdx.x) * kWarps + threadIdx.x / kWarpSize; group < groups;
         group += i64(gridDim.x) * kWarps) {
        const i64 token = group % down * kGroupLen, column = group / down * kGroupLen;
        i64 x_rows[kGroupLen], weight_rows[kGroupLen];
#pragma unroll
        for (int i = 0; i < kGroupLen; ++i) x_rows[i] = params.x_offset(token + i);
        params.weight_offsets(weight_rows, column, 1);

        float sums[kGroupLen * kGroupLen] = {};
        for (i64 first = lane; first < params.inner; first += kDepth * kWarpSize) {
            float weights[kGroupLen][kDepth], inputs[kGroupLen][kDepth];
            load(weights, params.weight, weight_rows, kGroupLen, first, params.inner);
            load(inputs, params.x.last, x_rows, params.tokens - token, first, params.inner);
#pragma unroll
            for (int i = 0; i < kDepth; ++i) {
#pragma unroll
                for (int n = 0; n < kGroupLen * kGroupLen; ++n)
                    sums[n] += inputs[n / kGroupLen][i] * weights[n % kGroupLen][i];
            }
        }
        float own = 0.0f;
#pragma unroll
        for (int n = 0; n < kGroupLen * kGroupLen; ++n) {
#pragma unroll
            for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
                sums[n] += __shfl_xor_sync(kFullWarp, sums[n], distance);
            if (lane == n) own = sums[n];
        }
        if (lane < kGroupLen * kGroupLen) params.finish(token + lane / kGroupLen, column + lane % kGroupLen, own);
    }
}
