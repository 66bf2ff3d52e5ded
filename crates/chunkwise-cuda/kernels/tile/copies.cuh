// TMA copies of swizzled tiles, and the rings of pipeline stages that hold them (sm_90 on).
#pragma once
#include "ptx/tma.cuh"
#include "tile/swizzled.cuh"

// One thread starts loading a tile, or its first `subtiles`. `at` names its first element, and the map's boxes are
// subtiles.
template <class Tile>
__device__ inline void load_tile(Tile& tile, const ptx::TensorMap& map, const int (&at)[4], ptx::Mbarrier& barrier,
                                 int subtiles = Tile::kSubtiles) {
#pragma unroll
    for (int i = 0; i < Tile::kSubtiles && i < subtiles; ++i)
        ptx::tma_load(tile.subtile[i], map, {at[0] + i * kSubtileColumns, at[1], at[2], at[3]}, barrier);
}

// The reverse, as a group of its own.
template <class Tile>
__device__ inline void store_tile(Tile& tile, const ptx::TensorMap& map, const int (&at)[4],
                                  int subtiles = Tile::kSubtiles) {
#pragma unroll
    for (int i = 0; i < Tile::kSubtiles && i < subtiles; ++i)
        ptx::tma_store(map, {at[0] + i * kSubtileColumns, at[1], at[2], at[3]}, tile.subtile[i]);
    ptx::tma_store_commit();
}

// Has one lane call `store()` to start bulk stores of what its warp has written to shared memory.
template <class Store>
__device__ inline void start_stores(Store store) {
    ptx::async_proxy_fence();
    __syncwarp();
    if (ptx::elect_one()) {
        store();
        ptx::tma_store_commit();
    }
}

// Waits until the warp's bulk stores have read their shared memory.
__device__ inline void finish_stores() {
    if (ptx::elect_one()) ptx::tma_store_wait<0>();
    __syncwarp();
}

// A position in a ring of stages, with the parity of the barriers' phase in which that stage is used.
template <int kStages>
struct RingPosition {
    u32 stage = 0, parity = 0;

    __device__ void advance() {
        if (++stage == kStages) stage = 0, parity ^= 1;
    }
};
