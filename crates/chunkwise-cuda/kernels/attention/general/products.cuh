// A helper's pass over the channels of q and k, which finds the sums for each pair of tokens and
// leaves the tiles as the chain wants them.
#pragma once
#include "attention/general/layout.cuh"

// With a decay per head, which is applied to the sums later.
__device__ inline PairProducts plain_products(Stage& stage) {
    PairProducts sums;
#pragma unroll
    for (int block = 0; block < kKeyBlocks; ++block) {
        const Operand q = as_bf16<Input>(stage.q.block(block).load());
        const Operand k = as_bf16<Input>(stage.k.block(block).load());
        sums.add(q, k);
        if constexpr (!kSame<Input, bf16>) {
            __syncwarp();
            stage.q.block(block).store(q);
            stage.k.block(block).store(k);
        }
    }
    return sums;
}

struct BlockDecays {
    float values[8];
};

template <class T, class Gate>
__device__ inline BlockDecays decays_of(PaddedTile<T, kKeyDim>& tile, Notes& notes, const Gate& gate, int block) {
    BlockDecays decays;
    if constexpr (kSame<T, float>) {
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
            const auto pair = *reinterpret_cast<const Vector<float, 2>*>(tile.block(block).own(i));
            decays.values[i] = pair.at[0];
            decays.values[i + 1] = pair.at[1];
        }
    } else {
        const Operand raw = tile.block(block).load();
#pragma unroll
        for (int i = 0; i < 8; ++i) decays.values[i] = raw.at<T>(i);
    }
    const auto bias = notes.bias.of_block(block);
#pragma unroll
    for (int i = 0; i < 8; ++i) decays.values[i] = gate(i, decays.values[i], bias(i));
    return decays;
}

template <GateKind kKind, class AnyStage>
__device__ inline PairProducts decayed_products(AnyStage& stage, Notes& notes, const Gates& gates) {
    const ChannelGate<kKind> gate(gates, stage.chunk.gate.rate, stage.chunk.extent.inputs);
    Levels<kDeltaRule> levels;
    BlockDecays decays = decays_of(stage.gate, notes, gate, 0);
#pragma unroll 1
    for (int block = 0; block < kKeyBlocks; ++block) {
        const Operand q = stage.q.block(block).load(), k = stage.k.block(block).load();
        // One block ahead, so that the special-function unit works beside the levels.
        const BlockDecays next = decays_of(stage.gate, notes, gate, smaller(block + 1, kKeyBlocks - 1));
        const DecayedBlock decayed = levels.template add<Input>(q, k, decays.values);
        decays = next;
        __syncwarp();
        stage.q.block(block).store(decayed.q);
        if constexpr (kDeltaRule) stage.k.block(block).store(decayed.k);
        stage.gate.template block<bf16>(block).store(decayed.carried);
        if (lane_index() < 4) stage.total.groups[block][lane_index()].four = decayed.total;
    }
    return levels.sums();
}

template <class AnyStage>
__device__ inline PairProducts find_products(AnyStage& stage, Notes& notes, const Gates& gates) {
    if constexpr (kPerChannel) {
        if (!gates.a_log.present()) return decayed_products<GateKind::kNone>(stage, notes, gates);
        if (gates.bounded) return decayed_products<GateKind::kBounded>(stage, notes, gates);
        return decayed_products<GateKind::kSoftplus>(stage, notes, gates);
    } else {
        return plain_products(stage);
    }
}
