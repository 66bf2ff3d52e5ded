// The TMA copies that a prepare warpgroup issues for its stage.
#pragma once
#include "attention/sm90/layout.cuh"

// Each of these is run by one elected thread.
struct ElectedTasks {
    const Params& params;

    __device__ void load_keys(Stage stage) const {
        const Chunk chunk = stage.chunk();
        if (!chunk.extent.exists) return;
        ptx::mbarrier_arrive_expecting(stage.keys_loaded(), (kOutputs ? 2 : 1) * sizeof(KeyTile));
        const int at[] = {0, chunk.token, chunk.key_head, chunk.row};
        load_tile(stage.k(), params.k_map, at, stage.keys_loaded());
        if constexpr (kOutputs) load_tile(stage.q(), params.q_map, at, stage.keys_loaded());
    }

    __device__ void load_values(Stage stage) const {
        const Chunk chunk = stage.chunk();
        ptx::tma_store_wait<0>();
        ptx::mbarrier_arrive_expecting(stage.meta.values_loaded, sizeof(ValueTile));
        load_tile(stage.tiles.values, params.v_map, {chunk.column, chunk.token, chunk.head, chunk.row},
                  stage.meta.values_loaded);
    }

    __device__ void store_last_output(Stage stage) const {
        if (!kOutputs || stage.turn == 0) return;
        const Chunk chunk = stage.shifted(-1).chunk();
        if (params.stores_in_bulk(chunk.extent))
            store_tile(stage.tiles.values, params.out_map, {chunk.column, chunk.token, chunk.head, chunk.row});
    }
};
