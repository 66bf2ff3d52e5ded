// Copies a 4-axis tensor of floats between any two layouts and types.
//
// Grid: any. Each warp takes runs along the last axis in turn.
#include "common/tensor.cuh"
#include "config.cuh"

struct Params {
    Tensor<4> source;
    Tensor<4> target;
    i64 size[4];
};
static_assert(sizeof(Params) == kParamBytes);

extern "C" __global__ void copy_strided(const __grid_constant__ Params params) {
    const i64 runs = params.size[0] * params.size[1] * params.size[2];
    const i64 warps = i64(gridDim.x) * blockDim.x / kWarpSize;
    for (i64 run = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / kWarpSize; run < runs; run += warps) {
        const i64 outer = run / params.size[2];
        const i64 a = outer / params.size[1], b = outer % params.size[1], c = run % params.size[2];
        for (i64 d = threadIdx.x % kWarpSize; d < params.size[3]; d += kWarpSize) {
            const i64 from = params.source.offset(a, b, c, d), to = params.target.offset(a, b, c, d);
            if (params.source.dtype != params.target.dtype) {
                params.target.store(to, params.source.load(from));
            } else if (params.source.dtype == DType::kF32) {
                *params.target.at<u32>(to) = *params.source.at<u32>(from);
            } else {
                *params.target.at<u16>(to) = *params.source.at<u16>(from);
            }
        }
    }
}
