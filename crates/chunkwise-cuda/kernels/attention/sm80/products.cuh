// A prepare warp's pass over the channels of q and k. It computes Q K^T and K K^T, and leaves the tiles in the form
// that the state warps read.
#pragma once
#include "attention/sm80/decays.cuh"

using ChunkSums = Anchored<kDeltaRule>;

// Rounds a tile of f32 to Input. Each block overwrites values that have already been read.
template <class Tile>
__device__ inline void round_keys(Tile& tile) {
#pragma unroll
    for (int first = 0; first < kKeyBlocks; first += 2) {
        Operand rounded[2];
#pragma unroll
        for (int n = 0; n < 8; ++n) {
            const auto pair = *reinterpret_cast<Vector<float, 2>*>(tile.block(first + n / 4).own(n % 4 * 2));
            rounded[n / 4].pairs[n % 4] = ptx::pack<Input>(pair.at[0], pair.at[1]);
        }
        __syncwarp();
#pragma unroll
        for (int n = 0; n < 2; ++n) key_block(tile, first + n).store(rounded[n]);
    }
    __syncwarp();
}

// With a decay per head, which is applied to the sums later.
__device__ inline ChunkSums plain_products(Stage& stage) {
    PairProducts sums;
#pragma unroll
    for (int block = 0; block < kKeyBlocks; ++block) {
        sums.add<Input>(key_block(stage.q, block).load(), key_block(stage.k, block).load());
    }
    return {sums.scores, sums.kkt, sums.queries, sums.kkt};
}

// One block of channels, as the products take it.
struct ChannelBlock {
    Operand q, k;
    LogDecays logs;
    BlockSum through;
    ColumnFactors<kKeyDim>::OfBlock total;

    template <class AnyStage>
    __device__ ChannelBlock(AnyStage& stage, int block, const Operand& prefixes)
        : q(key_block(stage.q, block).load()),
          k(key_block(stage.k, block).load()),
          logs(log_decays_at(stage.gate, block)),
          through(logs.sums(prefixes, kLog2Lift)),
          total(stage.total.of_block(block)) {}
};

template <class AnyStage>
__device__ inline void store_block(AnyStage& stage, int block, const DecayedBlock& decayed) {
    key_block(stage.q, block).store(decayed.q);
    if constexpr (kDeltaRule) key_block(stage.k, block).store(decayed.k);
    stage.gate.template block<bf16>(block).store(decayed.carried);
}

// For a decay per channel that stays within the range of `Anchored`.
template <class AnyStage>
__device__ inline ChunkSums mild_decay_products(AnyStage& stage, const Operand& prefixes) {
    ChunkSums sums;
#pragma unroll 1
    for (int first = 0; first < kKeyBlocks; first += 2) {
        const ChannelBlock blocks[] = {{stage, first, prefixes}, {stage, first + 1, prefixes}};
        __syncwarp();
#pragma unroll
        for (int n = 0; n < 2; ++n) {
            const auto& [q, k, logs, through, total] = blocks[n];
            store_block(stage, first + n, sums.add<Input>(q, k, through, total));
        }
    }
    return sums;
}

// For a decay per channel of any strength. Rows that are within the range of `Anchored` get the same bits as in
// `mild_decay_products`, so that a later token's strong decay changes no earlier output.
template <class AnyStage>
__device__ inline ChunkSums strong_decay_products(AnyStage& stage, const Operand& prefixes) {
    const Operand own = LogDecays::selection(stage.chunk.extent.inputs, [](int i, int j) { return j == i; });
    ChunkSums sums;
    Levels<kDeltaRule> levels;
    float least[2] = {kLog2Lift, kLog2Lift};
#pragma unroll 1
    for (int block = 0; block < kKeyBlocks; ++block) {
        const auto [q, k, logs, through, total] = ChannelBlock(stage, block, prefixes);
        __syncwarp();
        const BlockSum single = logs.sums(own, 0.0f);
        float decays[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            decays[i] = ptx::exp2(single(i));
            least[i / 2 % 2] = fminf(least[i / 2 % 2], through(i));
        }
        DecayedBlock decayed = sums.add<Input>(q, k, through, total);
        decayed.carried = levels.template add<Input>(q, k, decays).carried;
        store_block(stage, block, decayed);
    }
    const PairProducts exact = levels.sums();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const u32 beyond = __ballot_sync(kFullWarp, least[half] < kMinAnchoredLog2 + kLog2Lift);
        if ((beyond >> lane_index() / 4 * 4) % 16 == 0) continue;
#pragma unroll
        for (int column = 0; column < 4; ++column) {
            const int i = 2 * half + column % 2 + column / 2 * 4;
            sums.scores.values[i] = exact.scores(i);
            sums.kkt.values[i] = exact.kkt(i);
        }
    }
    return sums;
}

template <class AnyStage>
__device__ inline ChunkSums find_products(AnyStage& stage, WarpMeta& meta, const Gates& gates) {
    if constexpr (kSame<Key, f32>) round_keys(stage.q), round_keys(stage.k);
    if constexpr (kPerChannel) {
        const bool mild = find_decays(stage, meta, gates);
        const Operand prefixes = LogDecays::selection(stage.chunk.extent.inputs, [](int i, int j) { return j <= i; });
        return mild ? mild_decay_products(stage, prefixes) : strong_decay_products(stage, prefixes);
    } else {
        return plain_products(stage);
    }
}
