// The start of a kernel that may be launched before the stream's previous one has ended.
#pragma once
#include "config.cuh"
#include "ptx/dependent.cuh"

// Waits for the stream's earlier kernels, and lets the next one start. No access to global memory may come before it.
__device__ inline void follow_earlier_kernels() {
    if constexpr (kArch >= 90) ptx::wait_for_earlier_kernels(), ptx::allow_next_kernel();
}

// The same for a block that needs nothing from the previous kernel, and so runs beside it. The first warp may access
// global memory after this, and the others after a barrier.
//
// The previous kernel must be one of ours. None lets the next one start before its own wait, so all before it have
// ended. Another block of this grid must call `follow_earlier_kernels`, so that this kernel does not end first.
__device__ inline void join_previous_kernel() {
    if constexpr (kArch >= 90) {
        if (threadIdx.x < kWarpSize) ptx::acquire_finished_writes();
        ptx::allow_next_kernel();
    }
}
