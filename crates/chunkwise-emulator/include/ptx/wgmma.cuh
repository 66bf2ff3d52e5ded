#pragma once
#include "emulator/threads.h"

namespace emulator {

// One lane's operands. Its host mirror is in `src/machine/wgmma.rs`.
struct Wgmma {
    float* d;
    const u32* a_registers;  // or null, for a descriptor
    u64 a;
    u64 b;
    u32 count;
    bool is_bf16;
    bool a_outer;
    bool b_outer;
    bool accumulate;
};

}  // namespace emulator

CW_HOOK(wgmma, void(emulator::Wgmma*))
CW_HOOK(wgmma_commit, void())
CW_HOOK(wgmma_wait, void(u32 pending))

namespace ptx {

enum class Major { kInner, kOuter };

inline void wgmma_fence() {}

CW_INLINE void wgmma_commit() { hook_wgmma_commit(); }

template <int kPending>
CW_INLINE void wgmma_wait() {
    hook_wgmma_wait(kPending);
}

template <class T, int N>
inline void pin(T (&)[N]) {}

template <class T, Major kMajorA, Major kMajorB, int kCount>
CW_INLINE void wgmma(float (&d)[kCount], u64 a, u64 b, bool accumulate) {
    emulator::Wgmma lane{d, nullptr, a, b, kCount, kSame<T, bf16>, bool(kMajorA), bool(kMajorB), accumulate};
    hook_wgmma(&lane);
}

template <class T, Major kMajorB, int kCount>
CW_INLINE void wgmma(float (&d)[kCount], const u32 (&a)[4], u64 b, bool accumulate) {
    emulator::Wgmma lane{d, a, 0, b, kCount, kSame<T, bf16>, false, bool(kMajorB), accumulate};
    hook_wgmma(&lane);
}

}  // namespace ptx
