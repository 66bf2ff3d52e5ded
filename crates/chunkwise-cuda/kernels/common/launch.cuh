// The start of a kernel that may be launched before the stream's previous one has ended.
#pragma once
#include "config.cuh"
#include "ptx/dependent.cuh"

// Waits for the stream's earlier kernels, and lets the next one start. No access to global memory may come before it.
__device__ inline void follow_earlier_kernels() {
    if constexpr (kArch >= 90) ptx::wait_for_earlier_kernels(), ptx::allow_next_kernel();
}

// Brings a kernel's parameters into the constant cache. Otherwise its first steps would miss on them one line after
// another. Each of `warps` warps reads its share, and writes a word of `sink`, which keeps the reads from being
// dropped.
template <class Params>
__device__ inline void touch_parameters(const Params& params, u32 warp, u32 warps, u32* sink) {
    constexpr u32 kLineWords = 16, kLines = ceil_div<u32>(sizeof(Params), 4 * kLineWords);
    u32 bits = 0;
#pragma unroll
    for (u32 first = 0; first < kLines; first += warps)
        bits ^= reinterpret_cast<const u32*>(&params)[smaller(first + warp, kLines - 1) * kLineWords];
    if (threadIdx.x % kWarpSize == 0) sink[warp] = bits;
}
