// Sums across the lanes of a warp. The whole warp must call them.
#pragma once
#include "common/types.cuh"

// Sums over groups of lanes that differ in the bits from kFirst up to, but not including, kEnd.
template <int kFirst = 1, int kEnd = kWarpSize>
__device__ inline float sum_lanes(float x) {
#pragma unroll
    for (int step = kFirst; step < kEnd; step *= 2) x += __shfl_xor_sync(kFullWarp, x, step);
    return x;
}

// The inclusive prefix sum within each group of kLanes neighbouring lanes.
template <int kLanes = kWarpSize, class T>
__device__ inline T prefix_sum(T x) {
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) {
        const T earlier = __shfl_up_sync(kFullWarp, x, step, kLanes);
        if (int(threadIdx.x % kLanes) >= step) x += earlier;
    }
    return x;
}
