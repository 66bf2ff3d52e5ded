// Programmatic dependent launch (sm_90 on). In a plain launch both calls do nothing.
#pragma once
#include "common/types.cuh"

namespace ptx {

// Waits until the stream's earlier kernels have ended and their writes are visible.
__device__ inline void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the next kernel start, if it asked to, once every block has called this or ended.
__device__ inline void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Stands in for that wait where the writes that matter are known to have been made before this kernel started. A
// barrier passes that on to the block's other threads.
__device__ inline void acquire_finished_writes() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Reads a word of global memory before that wait. It may be out of date, so it is good for hints alone,
// such as `prefetch`, which may come before the wait too.
__device__ inline i32 peek(const i32* source) {
    i32 word;
    asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(word) : "l"(__cvta_generic_to_global(source)));
    return word;
}

// The same address of global memory. The compiler does not put off computing it until its use.
__device__ inline u8* computed_now(u8* address) {
    u64 global = __cvta_generic_to_global(address);
    asm volatile("" : "+l"(global));
    return static_cast<u8*>(__cvta_global_to_generic(global));
}

}  // namespace ptx
