// The start of a kernel that may be launched before the stream's previous one has ended.
#pragma once
#include "config.cuh"
#include "ptx/dependent.cuh"

// Waits for the stream's earlier kernels, and lets the next one start. No access to global memory may come before it.
__device__ inline void follow_earlier_kernels() {
    if constexpr (kArch >= 90) ptx::wait_for_earlier_kernels(), ptx::allow_next_kernel();
}
