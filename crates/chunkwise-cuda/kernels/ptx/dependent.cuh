// Programmatic dependent launch (sm_90 on). In a plain launch both calls do nothing.
#pragma once
#include "common/types.cuh"

namespace ptx {

// Waits until the stream's earlier kernels have ended and their writes are visible.
__device__ inline void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the next kernel start, if it asked to, once every block has called this or ended.
__device__ inline void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Reads a word of global memory before that wait. It may be out of date, so it is good for hints alone,
// such as `prefetch`, which may come before the wait too.
__device__ inline i32 peek(const i32* source) {
    i32 word;
    asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(word) : "l"(__cvta_generic_to_global(source)));
    return word;
}

}  // namespace ptx
