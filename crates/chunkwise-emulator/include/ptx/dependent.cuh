#pragma once
#include "emulator/threads.h"

CW_HOOK(wait_for_earlier_kernels, void())

namespace ptx {

CW_TWIN void wait_for_earlier_kernels() { hook_wait_for_earlier_kernels(); }

inline void allow_next_kernel() {}

}  // namespace ptx
