// Flags in global memory, by which one block tells another that data is ready.
#pragma once
#include "common/types.cuh"

namespace ptx {

// Sets a flag after all of the writes that this thread has made or synchronised with.
__device__ inline void flag_release(u32* flag, u32 value) {
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// Waits until a flag is `least` or more, and sees what was written before it was set.
__device__ inline void flag_acquire(const u32* flag, u32 least) {
    u32 value;
    do {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    } while (value < least);
}

}  // namespace ptx
