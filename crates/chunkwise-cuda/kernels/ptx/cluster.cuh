// Clusters of blocks (sm_90 on). A place in another block's shared memory is named by the same
// place in this block's and the other's rank. That block must have started, and not have ended.
#pragma once
#include "ptx/tma.cuh"

namespace ptx {

// This block's number within its cluster. A plain launch has clusters of one.
__device__ inline u32 cluster_rank() {
    u32 rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

// Counts this warp in at the cluster's barrier. It orders no memory access, but for mbarriers
// initialised before an `mbarrier_init_fence`.
__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }

// Waits until every thread of the cluster has arrived. Each warp alternates the two calls.
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

__device__ inline u32 cluster_address(const void* place, u32 rank) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(place)), "r"(rank));
    return address;
}

// Stores a value in block `rank`, and counts its 8 bytes on that block's `barrier`.
// It is an illegal instruction in a plain launch.
__device__ inline void cluster_send(u64& place, u64 value, Mbarrier& barrier, u32 rank) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
                     cluster_address(&place, rank)),
                 "l"(value), "r"(cluster_address(&barrier, rank))
                 : "memory");
}

// The same for 16 bytes.
__device__ inline void cluster_send(Vec128& place, Vec128 value, Mbarrier& barrier, u32 rank) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
            cluster_address(&place, rank)),
        "r"(value.at[0]), "r"(value.at[1]), "r"(value.at[2]), "r"(value.at[3]), "r"(cluster_address(&barrier, rank))
        : "memory");
}

// Arrives on block `rank`'s barrier.
__device__ inline void cluster_mbarrier_arrive(Mbarrier& barrier, u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_address(&barrier, rank)) : "memory");
}

// The same, and makes that phase wait for `bytes` more.
__device__ inline void cluster_mbarrier_arrive_expecting(Mbarrier& barrier, u32 bytes, u32 rank) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(cluster_address(&barrier, rank)),
                 "r"(bytes)
                 : "memory");
}

// Copies a run of this block's shared memory to block `rank`, and counts its bytes on that block's `barrier`. Both
// addresses and the length are multiples of 16. The source must stay unchanged until that phase has ended.
__device__ inline void cluster_copy(void* target, const void* source, u32 bytes, Mbarrier& barrier, u32 rank) {
    asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     cluster_address(target, rank)),
                 "r"(shared_address(source)), "r"(bytes), "r"(cluster_address(&barrier, rank))
                 : "memory");
}

// `tma_load` into each block whose bit is set in `ranks`, counted on each one's own `barrier`.
__device__ inline void tma_multicast(void* target, const TensorMap& map, const int (&at)[3], Mbarrier& barrier,
                                     u16 ranks) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(shared_address(target)),
        "l"(&map), "r"(shared_address(&barrier)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "h"(ranks)
        : "memory");
}

}  // namespace ptx
