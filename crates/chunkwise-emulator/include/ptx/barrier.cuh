#pragma once
#include "ptx/shared.cuh"

CW_HOOK(named_barrier, void(u32 id, u32 threads, bool wait))
CW_HOOK(mbarrier_init, void(void* barrier, u32 arrivals))
CW_HOOK(mbarrier_arrive, void(void* barrier, u32 expected_bytes))
CW_HOOK(mbarrier_try_wait, bool(void* barrier, u32 parity))
CW_HOOK(mbarrier_parity, u32(void* barrier))
CW_HOOK(async_proxy_fence, void())

namespace ptx {

CW_INLINE void named_barrier_sync(int id, int threads) { hook_named_barrier(id, threads, true); }

CW_INLINE void named_barrier_arrive(int id, int threads) { hook_named_barrier(id, threads, false); }

struct Mbarrier {
    u64 opaque;
};

CW_INLINE void mbarrier_init(Mbarrier& barrier, u32 arrivals) { hook_mbarrier_init(&barrier, arrivals); }

inline void mbarrier_init_fence() {}

CW_INLINE void mbarrier_arrive(Mbarrier& barrier) { hook_mbarrier_arrive(&barrier, 0); }

CW_INLINE void mbarrier_arrive_expecting(Mbarrier& barrier, u32 bytes) { hook_mbarrier_arrive(&barrier, bytes); }

// A thread that is woken looks again, so it misses a phase if two have ended by then.
CW_INLINE void mbarrier_wait(Mbarrier& barrier, u32 parity) {
    while (!hook_mbarrier_try_wait(&barrier, parity)) {
    }
}

CW_INLINE void mbarrier_wait(Mbarrier& first, u32 first_parity, Mbarrier& second, u32 second_parity, Mbarrier& third,
                             u32 third_parity) {
    mbarrier_wait(first, first_parity), mbarrier_wait(second, second_parity), mbarrier_wait(third, third_parity);
}

CW_INLINE void mbarrier_sync(Mbarrier& barrier) {
    const u32 parity = hook_mbarrier_parity(&barrier);
    mbarrier_arrive(barrier), mbarrier_wait(barrier, parity);
}

CW_INLINE void async_proxy_fence() { hook_async_proxy_fence(); }

}  // namespace ptx
