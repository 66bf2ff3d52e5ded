// Sums across the lanes of a warp. The whole warp must call them.
#pragma once
#include "common/types.cuh"
#include "ptx/warp.cuh"

// Sums over groups of lanes that differ in the bits from kFirst up to, but not including, kEnd.
template <int kFirst = 1, int kEnd = kWarpSize>
__device__ inline float sum_lanes(float x) {
#pragma unroll
    for (int step = kFirst; step < kEnd; step *= 2) x += __shfl_xor_sync(kFullWarp, x, step);
    return x;
}

// The largest of the warp's values, none of which is negative. A NaN counts as larger than any number.
__device__ inline float largest_of_lanes(float x) {
    return __uint_as_float(__reduce_max_sync(kFullWarp, __float_as_uint(x)));
}

// Sums each of kCount values over groups of kLanes neighbouring lanes, as a reduce-scatter. Lane l of a group ends with
// the sums of its l-th share of the values, at the front of `values`.
template <int kLanes, int kCount>
__device__ inline void scatter_sums(float (&values)[kCount]) {
#pragma unroll
    for (int step = kLanes / 2; step > 0; step /= 2) {
        const bool keeps_later = threadIdx.x & step;
        const int kept = kCount * step / kLanes;
#pragma unroll
        for (int i = 0; i < kCount / 2; ++i) {
            if (i >= kept) break;
            const float earlier = values[i], later = values[i + kept];
            values[i] =
                (keeps_later ? later : earlier) + __shfl_xor_sync(kFullWarp, keeps_later ? earlier : later, step);
        }
    }
}

// The lane's index, for one pass of a loop. The whole warp calls it. Without the shuffle ptxas would hold all that
// follows from the index in registers across the loop, or read it anew from a special register, which waits behind
// `wgmma`s.
__device__ inline int own_lane() {
    const u32 lane = ptx::opaque(threadIdx.x) % kWarpSize;
    return __shfl_sync(kFullWarp, lane, lane) % kWarpSize;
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

// The exclusive prefix sum over the warp, in two rounds of independent shuffles. That takes twice the instructions of
// `prefix_sum`, but less time where each shuffle waits behind `wgmma`s.
__device__ inline float sum_of_earlier_lanes(float x) {
    constexpr int kRun = 8;
    const int lane = own_lane();
    float in_run = 0.0f, in_earlier_runs = 0.0f;
#pragma unroll
    for (int distance = kRun - 1; distance > 0; --distance) {
        const float earlier = __shfl_up_sync(kFullWarp, x, distance);
        if (lane % kRun >= distance) in_run += earlier;
    }
#pragma unroll
    for (int last = kRun - 1; last < kWarpSize - 1; last += kRun) {
        const float total = __shfl_sync(kFullWarp, in_run + x, last);
        if (lane > last) in_earlier_runs += total;
    }
    return in_earlier_runs + in_run;
}
