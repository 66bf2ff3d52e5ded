#pragma once
#include "emulator/threads.h"

CW_HOOK(shared_memory, void*())
CW_HOOK(shared_address, u32(const void*))

namespace ptx {

template <class Layout>
CW_INLINE Layout& shared_memory() {
    return *static_cast<Layout*>(hook_shared_memory());
}

CW_INLINE u32 shared_address(const void* pointer) { return hook_shared_address(pointer); }

template <class T>
CW_INLINE T& at_shared_address(u32 address) {
    u8* start = &shared_memory<u8>();
    return *reinterpret_cast<T*>(start + (address - shared_address(start)));
}

}  // namespace ptx
