// The bulk copies that a prepare warp issues. A whole warp calls each function.
#pragma once
#include "attention/sm90_channels/layout.cuh"

// The loads of one chunk. Constructing it reads the chunk's position.
struct Copies {
    const Params& params;
    int row, token, head, key_head, column;
    bool exists;

    __device__ Copies(const Params& params, const Chunk& chunk)
        : params(params),
          row(chunk.row),
          token(chunk.token),
          head(chunk.head),
          key_head(chunk.key_head),
          column(chunk.column),
          exists(chunk.extent.exists) {}

    // Starts loading the tiles, and returns whether the chunk exists.
    __device__ bool load(Stage stage) const {
        if (exists && ptx::elect_one()) {
            StageTiles& tiles = stage.tiles;
            ptx::Mbarrier& loaded = stage.meta.loaded;
            ptx::mbarrier_arrive_expecting(loaded, sizeof(GateTile) + sizeof(KeyTile) + sizeof(ValueTile));
#pragma unroll
            for (int i = 0; i < GateTile::kSubtiles; ++i) {
                const int channel = i % 2 * kSubtileColumns + i / 2 * kSubtileColumns / 2;
                ptx::tma_load(tiles.gate.subtile[i], params.decay_map, {channel, token, head, row}, loaded);
            }
#pragma unroll
            for (int i = 0; i < KeyTile::kSubtiles; ++i) {
                const int at[] = {i * kSubtileColumns, token, key_head, row};
                ptx::tma_load(tiles.keys.subtile[i], params.k_map, at, loaded);
                if constexpr (kOutputs) ptx::tma_load(tiles.keys.subtile[i][kQueryRow], params.q_map, at, loaded);
            }
            load_tile(tiles.values, params.v_map, {column, token, head, row}, loaded);
        }
        __syncwarp();
        return exists;
    }
};

// Copies a chunk that this block has prepared to the other block of the cluster, once that has a free stage.
__device__ inline void send_chunk(Shared& shared, u32 number) {
    constexpr u32 kTileBytes = sizeof(KeyTile) + sizeof(MadeTiles), kValueBytes = ValueTile::kSubtileBytes;
    constexpr u32 kDistance = kClusterBlocks * larger(kReceivingStages, 1);
    if (number >= kDistance) {
        const Stage previous = shared.origin_of(number - kDistance);
        previous.wait(previous.meta.released);
    }
    const Stage from = shared.origin_of(number), to = shared.destination_of(number);
    __syncwarp();
    if (ptx::elect_one()) {
        const u32 other = 1 - number % 2;
        ptx::Mbarrier& prepared = to.meta.prepared;
        ptx::cluster_mbarrier_arrive_expecting(prepared, kTileBytes + kValueBytes + sizeof(StageData), other);
        ptx::cluster_copy(&to.tiles.keys, &from.tiles.keys, kTileBytes, prepared, other);
        ptx::cluster_copy(to.tiles.values.subtile[other], from.tiles.values.subtile[other], kValueBytes, prepared,
                          other);
        ptx::cluster_copy(static_cast<StageData*>(&to.meta), static_cast<StageData*>(&from.meta), sizeof(StageData),
                          prepared, other);
    }
    __syncwarp();
}

// Zeroes the rows of q, k and v that TMA read past the chunk's `inputs` tokens, since 0 x NaN is NaN.
__device__ inline void clear_rows(StageTiles& tiles, int inputs) {
    auto* vecs = reinterpret_cast<Vec128*>(&tiles);
#pragma unroll 1
    for (u32 i = lane_index(); i < (sizeof(KeyTile) + sizeof(ValueTile)) / 16; i += kWarpSize) {
        if (int(i / 8 % kChunkLen) >= inputs) vecs[i] = {};
    }
    __syncwarp();
}
