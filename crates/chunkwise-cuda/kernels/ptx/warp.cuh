// Roles within a block. These need sm_90, and the register limits sm_90a.
#pragma once
#include "common/types.cuh"

namespace ptx {

// The same value, of which the compiler knows nothing. This one needs no particular GPU.
__device__ inline u32 opaque(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
}

// True in one lane of a warp, always the same one. The whole warp must call it.
__device__ inline bool elect_one() {
    u32 elected;
    asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
    return elected;
}

// Gives this warpgroup's registers above kRegisters a thread back to the block.
template <int kRegisters>
__device__ inline void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Waits until this warpgroup can have kRegisters a thread.
template <int kRegisters>
__device__ inline void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace ptx
