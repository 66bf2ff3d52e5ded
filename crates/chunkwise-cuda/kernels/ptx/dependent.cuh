// Programmatic dependent launch (sm_90 on). In a plain launch both calls do nothing.
#pragma once

namespace ptx {

// Waits until the stream's earlier kernels have ended and their writes are visible.
__device__ inline void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the next kernel start, if it asked to, once every block has called this or ended.
__device__ inline void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

}  // namespace ptx
