// A thread's asynchronous copies from global to shared memory (sm_80 on).
#pragma once
#include "ptx/shared.cuh"

namespace ptx {

// Copies `source_bytes` past L1, and fills the rest of 16 bytes with zeros. Both addresses are multiples of 16.
__device__ inline void cp_async(void* target, const void* source, u32 source_bytes = 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
                 "l"(__cvta_generic_to_global(source)), "r"(source_bytes)
                 : "memory");
}

// Closes a group of this thread's copies.
__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but this thread's newest kPending groups are done. Other threads see them after a barrier.
template <int kPending>
__device__ inline void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace ptx
