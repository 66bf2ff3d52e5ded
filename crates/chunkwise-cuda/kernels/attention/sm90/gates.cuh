// Reads the gates of the block's chunks into shared memory. A whole warp calls each function.
#pragma once
#include "attention/sm90/layout.cuh"

using Reader = GateReader<kChunkLen, kUpdates>;

__device__ inline Reader fetch_gate(const Tensor<4>& gate, Stage stage) {
    const Chunk& chunk = stage.chunk();
    Reader reader;
    reader.fetch(gate, chunk.row, chunk.token, chunk.head, chunk.extent.inputs);
    return reader;
}

__device__ inline void store_pair(TokenFactors& target, Reader::Values values) {
    const u32 lane = lane_index();
    reinterpret_cast<Reader::Values*>(&target)[lane & 24 | lane % 4 * 2 | lane / 4 % 2] = values;
}

__device__ inline void store_decays(const Gates& gates, Stage stage, const Reader& reader) {
    const Chunk& chunk = stage.chunk();
    const Reader::Values through = reader.log2_decays(gates, chunk.gate, chunk.extent.inputs);
    store_pair(stage.gates().log2_decay, through);
    if (lane_index() % 8 == 7) stage.gates().block_ends.at[lane_index() / 8] = through.at[1];
}

__device__ inline void store_betas(const Gates& gates, Stage stage, const Reader& reader) {
    const Reader::Values betas = reader.betas(gates, stage.chunk().extent.inputs, kDeltaRule);
    store_pair(stage.gates().beta, betas);
    const bool above_one = __any_sync(kFullWarp, betas.at[0] > 1.0f || betas.at[1] > 1.0f);
    if (lane_index() == 0) stage.gates().beta_above_one = above_one;
}
