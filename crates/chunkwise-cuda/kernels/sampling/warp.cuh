// Reductions and a search across the lanes of a warp.
#pragma once
#include "tile/lanes.cuh"

__device__ inline u32 lane_index() { return threadIdx.x % kWarpSize; }

// Exact, because no part of 22 bits can overflow.
__device__ inline u64 warp_sum(u64 value) {
    constexpr u32 kMask = (1u << 22) - 1;
    const u64 low = __reduce_add_sync(kFullWarp, u32(value) & kMask);
    const u64 middle = __reduce_add_sync(kFullWarp, u32(value >> 22) & kMask);
    const u64 high = __reduce_add_sync(kFullWarp, u32(value >> 44));
    return low + (middle << 22) + (high << 44);
}

__device__ inline u32 warp_max(u32 value) { return __reduce_max_sync(kFullWarp, value); }

__device__ inline u64 pair_of(u32 high, u32 low) { return u64(high) << 32 | low; }

// The maximum of each half of a pair.
__device__ inline u64 warp_maxima(u64 pair) { return pair_of(warp_max(pair >> 32), warp_max(u32(pair))); }

// Unsigned keys are in the order of their values, with -0 just below 0.
__device__ inline u32 key_of(float value) {
    const u32 bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ inline float value_of(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

// Returns the first lane at which the prefix sum of `weight` exceeds `target`, and subtracts the earlier lanes' weights
// from `target`.
__device__ inline u32 locate(u64 weight, u64& target) {
    const u32 candidates = __ballot_sync(kFullWarp, weight != 0);
    if ((candidates & (candidates - 1)) == 0) return __ffs(candidates) - 1;
    const u64 running = prefix_sum(weight);
    const u32 found = __ffs(__ballot_sync(kFullWarp, running > target)) - 1;
    target -= __shfl_sync(kFullWarp, running - weight, found);
    return found;
}
