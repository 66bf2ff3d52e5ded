// Synchronisation inside a block. The two fences, and expecting bytes, need sm_90.
#pragma once
#include "ptx/shared.cuh"

namespace ptx {

// Waits until `threads` threads, whole warps, have reached barrier `id` (1 to 15).
__device__ inline void named_barrier_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts this warp in, without waiting.
__device__ inline void named_barrier_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A phase of an mbarrier ends when all its arrivals and all its expected bytes have come.
struct Mbarrier {
    u64 opaque;
};

__device__ inline void mbarrier_init(Mbarrier& barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

// Makes initialised mbarriers visible to the copy engine and to the cluster.
__device__ inline void mbarrier_init_fence() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

__device__ inline void mbarrier_arrive(Mbarrier& barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Arrives, and makes the phase wait for `bytes` more from bulk copies.
__device__ inline void mbarrier_arrive_expecting(Mbarrier& barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
                 : "memory");
}

// Waits until the current phase's parity is not `parity`. The first phase has parity 0.
__device__ inline void mbarrier_wait(Mbarrier& barrier, u32 parity) {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "again:\n"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
#else
        // This one returns at once, so a waiting warp sleeps to leave the others their turns.
        "mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done nanosleep.u32 32;\n"
#endif
        "@!done bra again;\n"
        "}" ::"r"(shared_address(&barrier)),
        "r"(parity)
        : "memory");
}

// The same for three barriers (sm_90 on). All three are first tested together, without blocking: a warp with several
// `try_wait`s in flight sleeps for hundreds of cycles after their phases have ended.
__device__ inline void mbarrier_wait(Mbarrier& first, u32 first_parity, Mbarrier& second, u32 second_parity,
                                     Mbarrier& third, u32 third_parity) {
    asm volatile(
        "{\n"
        ".reg .pred first, second, third;\n"
        "mbarrier.test_wait.parity.shared::cta.b64 first, [%0], %1;\n"
        "mbarrier.test_wait.parity.shared::cta.b64 second, [%2], %3;\n"
        "mbarrier.test_wait.parity.shared::cta.b64 third, [%4], %5;\n"
        "@first bra after_first;\n"
        "first_again:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 first, [%0], %1;\n"
        "@!first bra first_again;\n"
        "after_first:\n"
        "@second bra after_second;\n"
        "second_again:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 second, [%2], %3;\n"
        "@!second bra second_again;\n"
        "after_second:\n"
        "@third bra after_third;\n"
        "third_again:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 third, [%4], %5;\n"
        "@!third bra third_again;\n"
        "after_third:\n"
        "}" ::"r"(shared_address(&first)),
        "r"(first_parity), "r"(shared_address(&second)), "r"(second_parity), "r"(shared_address(&third)),
        "r"(third_parity)
        : "memory");
}

// Arrives, and waits for the end of that phase (sm_90 on).
__device__ inline void mbarrier_sync(Mbarrier& barrier) {
    asm volatile(
        "{\n"
        ".reg .b64 phase;\n"
        ".reg .pred done;\n"
        "mbarrier.arrive.shared::cta.b64 phase, [%0];\n"
        "again:\n"
        "mbarrier.try_wait.shared::cta.b64 done, [%0], phase;\n"
        "@!done bra again;\n"
        "}" ::"r"(shared_address(&barrier))
        : "memory");
}

// Orders this thread's ordinary accesses to shared memory before later ones by TMA and wgmma.
__device__ inline void async_proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace ptx
