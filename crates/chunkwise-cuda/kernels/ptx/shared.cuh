// A block's shared memory. All of it is dynamic: a kernel lays it out as one struct.
#pragma once
#include "common/types.cuh"

namespace ptx {

// Aligned to 1024 bytes, as swizzled tiles need.
template <class Layout>
__device__ inline Layout& shared_memory() {
    extern __shared__ __align__(1024) u8 shared_bytes[];
    return *reinterpret_cast<Layout*>(shared_bytes);
}

// The 32-bit address by which instructions name a place in shared memory.
__device__ inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// The reverse.
template <class T>
__device__ inline T& at_shared_address(u32 address) {
    return *static_cast<T*>(__cvta_shared_to_generic(address));
}

}  // namespace ptx
