// Programmatic dependent launch (sm_90 on). In a plain launch both calls do nothing.
#pragma once
#include "common/types.cuh"

namespace ptx {

// Waits until the stream's earlier kernels have ended and their writes are visible.
__device__ inline void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the next kernel start, if it asked to, once every block has called this or ended.
__device__ inline void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Reads a word of global memory before that wait. It may be out of date, so it is good for hints alone.
__device__ inline i32 peek(const i32* source) {
    i32 word;
    asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(word) : "l"(__cvta_generic_to_global(source)));
    return word;
}

// Asks L2 for global memory. L2 is coherent, so this too may come before the wait.
__device__ inline void prefetch(const void* source) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(source)));
}

}  // namespace ptx
