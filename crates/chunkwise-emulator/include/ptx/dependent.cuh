#pragma once
#include "emulator/threads.h"

CW_HOOK(wait_for_earlier_kernels, void())

namespace ptx {

CW_INLINE void wait_for_earlier_kernels() { hook_wait_for_earlier_kernels(); }

CW_INLINE void acquire_finished_writes() { hook_wait_for_earlier_kernels(); }

inline void allow_next_kernel() {}

CW_UNCHECKED __attribute__((noinline)) inline i32 peek(const i32* source) { return *source; }

inline u8* computed_now(u8* address) { return address; }

}  // namespace ptx
