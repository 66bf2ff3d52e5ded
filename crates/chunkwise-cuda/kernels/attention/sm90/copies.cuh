// The kernel's TMA copies. One elected thread issues each.
#pragma once
#include "attention/sm90/layout.cuh"

struct Copies {
    const Params& params;

    __device__ void prefetch_maps() const {
        ptx::prefetch_map(params.k_map), ptx::prefetch_map(params.v_map);
        if constexpr (kOutputs) ptx::prefetch_map(params.q_map), ptx::prefetch_map(params.out_map);
    }

    __device__ void load_keys(Stage stage) const { load<1>(stage, stage.k(), params.k_map, stage.shared.keys_loaded); }

    __device__ void load_queries(Stage stage) const {
        load<kUpdates>(stage, stage.q(), params.q_map, stage.shared.queries_loaded);
    }

    // It waits until this thread's store has read the tile.
    __device__ void load_values(Stage stage) const {
        const Chunk chunk = stage.chunk();
        const int at[] = {chunk.column, chunk.token, chunk.head, chunk.row};
        ptx::Mbarrier& barrier = stage.in(stage.shared.values_loaded);
        const int subtiles = chunk.extent.is_half ? 1 : 2;
        ptx::mbarrier_arrive_expecting(barrier, subtiles * ValueTile::kSubtileBytes);
        if constexpr (kOutputs) ptx::tma_store_wait<0>();
        load_tile(stage.values(), params.v_map, at, barrier, subtiles);
    }

    // The stages of q and v come free too late to hide the latency of memory, so L2 is asked for them earlier.
    __device__ void prefetch(Stage stage) const {
        const Chunk chunk = stage.chunk();
        if (!chunk.extent.exists) return;
#pragma unroll
        for (int column = 0; column < kKeyDim; column += kSubtileColumns) {
            if (kOutputs)
                ptx::tma_prefetch(params.q_map, {column, int(u32(chunk.token) / kUpdates), chunk.key_head, chunk.row});
            if (column == 0 || !chunk.extent.is_half)
                ptx::tma_prefetch(params.v_map, {chunk.column + column, chunk.token, chunk.head, chunk.row});
        }
    }

    // Stores the chunk's output, if the state warps put that in shared memory.
    __device__ void store_output(Stage stage) const {
        const Chunk chunk = stage.chunk();
        if (params.stores_in_bulk(chunk.extent))
            store_tile(stage.values(), params.out_map, {chunk.column, chunk.token, chunk.head, chunk.row},
                       chunk.extent.is_half ? 1 : 2);
    }

private:
    // The tensor has one row for kUpdatesEach updates.
    template <u32 kUpdatesEach, int kStages>
    __device__ static void load(Stage stage, KeyTile& tile, const ptx::TensorMap& map, ptx::Mbarrier (&ring)[kStages]) {
        const Chunk chunk = stage.chunk();
        if (!chunk.extent.exists) return;
        const int at[] = {0, int(chunk.token / kUpdatesEach), chunk.key_head, chunk.row};
        ptx::mbarrier_arrive_expecting(stage.in(ring), sizeof(KeyTile));
        load_tile(tile, map, at, stage.in(ring));
    }
};
