// Adds up partial sums [count, planes, columns] in a fixed order.
//
// Grid: one block per (plane, tile of kWarpSize columns). Warp w takes partials w, w + warps, and so on.
#include "common/launch.cuh"
#include "common/tensor.cuh"
#include "config.cuh"
#include "ptx/shared.cuh"

struct Params {
    const float* partials;
    i64 count;
    i64 planes;
    i64 columns;
    Tensor<2> leading;  // [columns, planes - 1]: takes all planes but the last, if present
    Tensor<1> last;     // [columns]: takes the last plane, if present
};
static_assert(sizeof(Params) == kParamBytes);

struct Shared {
    float sums[kMaxWarps][kWarpSize];
};

extern "C" __global__ void __launch_bounds__(kMaxWarps* kWarpSize) sum_partials(const __grid_constant__ Params params) {
    follow_earlier_kernels();
    Shared& shared = ptx::shared_memory<Shared>();
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
    const u64 tiles = ceil_div(params.columns, i64(kWarpSize));
    for (u64 task = blockIdx.x; task < tiles * params.planes; task += gridDim.x) {
        const i64 plane = task / tiles, column = task % tiles * kWarpSize + lane;
        const i64 count = column < params.columns ? params.count : 0;
        float sum = 0;
#pragma unroll 8
        for (i64 partial = warp; partial < count; partial += warps) {
            sum += params.partials[(partial * params.planes + plane) * params.columns + column];
        }
        shared.sums[warp][lane] = sum;
        __syncthreads();
        if (warp == 0 && column < params.columns) {
            for (int other = 1; other < warps; ++other) sum += shared.sums[other][lane];
            if (plane + 1 < params.planes) {
                if (params.leading.present()) params.leading.store(params.leading.offset(column, plane), sum);
            } else if (params.last.present()) {
                params.last.store(params.last.offset(column), sum);
            }
        }
        __syncthreads();
    }
}
