// A warp's products of 16-bit fragments on `mma.sync`. `ptx/mma.cuh` has the layouts.
#pragma once
#include "ptx/mma.cuh"

// Adds the product of a 16 x 16 and a 16 x 8 fragment to this lane's four sums.
template <class T>
__device__ inline void add_narrow_product(float* sums, const u32 (&left)[4], u32 top, u32 bottom) {
    float four[] = {sums[0], sums[1], sums[2], sums[3]};
    ptx::mma<T>(four, left, top, bottom);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = four[i];
}
