#pragma once
#include "ptx/tma.cuh"

CW_HOOK(cluster_arrive, void())
CW_HOOK(cluster_wait, void())
CW_HOOK(cluster_send, void(void* place, const void* value, u32 bytes, void* barrier, u32 rank))
CW_HOOK(cluster_mbarrier_arrive, void(void* barrier, u32 expected_bytes, u32 rank))
CW_HOOK(cluster_copy, void(void* target, const void* source, u32 bytes, void* barrier, u32 rank))

namespace ptx {

inline u32 cluster_rank() { return emulator::coordinate(emulator::Coordinate::kRank); }

CW_INLINE void cluster_arrive() { hook_cluster_arrive(); }

CW_INLINE void cluster_wait() { hook_cluster_wait(); }

CW_INLINE void cluster_send(u64& place, u64 value, Mbarrier& barrier, u32 rank) {
    hook_cluster_send(&place, &value, sizeof(value), &barrier, rank);
}

CW_INLINE void cluster_send(Vector<u32, 4>& place, Vector<u32, 4> value, Mbarrier& barrier, u32 rank) {
    hook_cluster_send(&place, &value, sizeof(value), &barrier, rank);
}

CW_INLINE void cluster_mbarrier_arrive(Mbarrier& barrier, u32 rank) { hook_cluster_mbarrier_arrive(&barrier, 0, rank); }

CW_INLINE void cluster_mbarrier_arrive_expecting(Mbarrier& barrier, u32 bytes, u32 rank) {
    hook_cluster_mbarrier_arrive(&barrier, bytes, rank);
}

CW_INLINE void cluster_copy(void* target, const void* source, u32 bytes, Mbarrier& barrier, u32 rank) {
    hook_cluster_copy(target, source, bytes, &barrier, rank);
}

CW_INLINE void tma_multicast(void* target, const TensorMap& map, const int (&at)[3], Mbarrier& barrier, u16 ranks) {
    hook_tma_load(target, &map, at, 3, &barrier, ranks);
}

}  // namespace ptx
