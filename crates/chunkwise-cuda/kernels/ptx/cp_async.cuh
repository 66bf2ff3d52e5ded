// A thread's asynchronous copies from global to shared memory (sm_80 on).
#pragma once
#include "ptx/shared.cuh"

namespace ptx {

// Copies `source_bytes`, and fills the rest of kBytes with zeros. Both addresses are multiples of
// kBytes. Only copies of 16 bytes bypass L1.
template <int kBytes = 16>
__device__ inline void cp_async(void* target, const void* source, u32 source_bytes = kBytes) {
    static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
#define CW_COPY(CACHE)                                                                                 \
    asm volatile("cp.async." CACHE ".shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(target)), \
                 "l"(__cvta_generic_to_global(source)), "n"(kBytes), "r"(source_bytes)                 \
                 : "memory")
    if constexpr (kBytes == 16)
        CW_COPY("cg");
    else
        CW_COPY("ca");
#undef CW_COPY
}

// Closes a group of this thread's copies.
__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but this thread's newest kPending groups are done. Other threads see them after a barrier.
template <int kPending>
__device__ inline void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace ptx
