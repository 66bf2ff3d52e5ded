// The kernel's TMA copies.
#pragma once
#include "attention/sm90/layout.cuh"

__device__ inline void prefetch_maps(const Params& params) {
    ptx::prefetch_map(params.k_map), ptx::prefetch_map(params.v_map);
    if constexpr (kOutputs) ptx::prefetch_map(params.q_map), ptx::prefetch_map(params.out_map);
}

// The copies of one chunk. Constructing it loads the chunk's position. One elected thread issues each copy.
class Copies {
public:
    __device__ Copies(const Params& params, Stage stage) : params_(params), stage_(stage) {
        const auto* vectors = reinterpret_cast<const Vec128*>(&stage.chunk());
        progress_ = vectors[0], place_ = vectors[1];
    }

    __device__ void load_keys() const { load(stage_.k(), params_.k_map, update(), stage_.shared.keys_loaded); }
    __device__ void load_queries() const { load(stage_.q(), params_.q_map, token(), stage_.shared.queries_loaded); }

    // It waits until this thread's store has read the tile.
    __device__ void load_values() const {
        ptx::Mbarrier& barrier = stage_.in(stage_.shared.values_loaded);
        if (kMaps && column() >= params_.problem.value_dim) return ptx::mbarrier_arrive(barrier);
        ptx::mbarrier_arrive_expecting(barrier, subtiles() * ValueTile::kSubtileBytes);
        if constexpr (kOutputs) ptx::tma_store_wait<0>();
        load_tile(stage_.values(), params_.v_map, {column(), update(), head(), row()}, barrier, subtiles());
    }

    // Stores the chunk's output, if the state warps put that in shared memory.
    __device__ void store_output() const {
        if (params_.stores_in_bulk(progress_.at[2] >> 8 & 0xff))
            store_tile(stage_.values(), params_.out_map, {column(), token(), head(), row()}, subtiles());
    }

private:
    // The first 32 bytes of a `Chunk`, which its own fields would load one by one.
    static_assert(sizeof(Progress) == sizeof(Vec128) && sizeof(Extent) == 8);
    __device__ int update() const { return progress_.at[0]; }
    __device__ int token() const { return progress_.at[0] / kUpdates; }
    __device__ bool exists() const { return progress_.at[3] & 0xff; }
    __device__ int subtiles() const { return progress_.at[3] & 0xff00 ? 1 : 2; }
    __device__ int row() const { return place_.at[0]; }
    __device__ int head() const { return place_.at[1]; }
    __device__ int key_head() const { return place_.at[2]; }
    __device__ int column() const { return place_.at[3]; }

    template <int kStages>
    __device__ void load(KeyTile& tile, const ptx::TensorMap& map, int first, ptx::Mbarrier (&ring)[kStages]) const {
        if (!exists()) return;
        ptx::mbarrier_arrive_expecting(stage_.in(ring), sizeof(KeyTile));
        load_tile(tile, map, {0, first, key_head(), row()}, stage_.in(ring));
    }

    const Params& params_;
    Stage stage_;
    Vec128 progress_, place_;
};
