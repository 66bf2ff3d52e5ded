// dq, dk and the steps of the decay's gradient, where the decay is mild. Each block of 16 tokens then has one anchor,
// in its middle, which serves the pairs within the block, those with other blocks, and the products with the states.
#pragma once
#include "attention/backward/gradients/channels/warp.cuh"

class MildChannels : ChannelWarp {
public:
    __device__ explicit MildChannels(const ChannelWarp& warp) : ChannelWarp(warp) {}

    // Whether the mean log-decay of each 8 tokens counts as mild. The whole warp calls this.
    __device__ bool applies() const {
        // The last lane of each quad holds the prefix sums at the middles and the ends of the blocks.
        const float* through = decays.through.values;
        float widest = 0.0f;
#pragma unroll
        for (int i = 0; i < 8 * kTileBlocks; i += 2)
            widest = ptx::max_or_nan(widest, fabsf(through[i + 1] - (i < 4 ? 0.0f : through[i - 3])));
        return __all_sync(kFullWarp, quad_lane() != 3 || widest < -kMinMeanLog2 * smaller(inputs, 8));
    }

    __device__ void run(KeySums& sums) {
        ChannelPair whole = passed_state(sums);
        steps = {}, gradients = {};
        // The branches also keep the compiler from interleaving more blocks than the registers hold.
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
            if (has(block)) add_reads(sums, block);
        }
#pragma unroll
        for (int block = kTileBlocks - 1; block >= 0; --block) {
            if (has(block)) add_writes(sums, block, whole);
        }
        add_to_all_tokens(whole);
    }

private:
    // A token that decays by e^-5, the usual declared bound, is above this. It keeps every factor within 2^60 of 1. It
    // also keeps the decay's gradient far above the f32 rounding errors of the terms that cancel in it.
    static constexpr float kMinMeanLog2 = -7.5f;

    // Finds dq of a block, and leaves in `sums.reads` what its keys get for reading the state and the earlier tokens.
    __device__ void add_reads(KeySums& sums, int block) {
        KeyTiles& tiles = shared.keys;
        ChannelPair from_start;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            const float anchor = anchors_[block].at[row] = through_half(block, 0, row);
            if (block > 0) spans_[block].at[row] = ptx::exp2(anchor - anchors_[block - 1].at[row]);
            from_start.at[row] = ptx::exp2(anchor);
        }
        const auto past_anchor = [&](int i) { return decays.through(block, i) - anchors_[block](i); };
        const Operand q = load(tiles.q, block), k = load(tiles.k, block);
        BlockSum decay;
#pragma unroll
        for (int i = 0; i < 8; ++i) decay.values[i] = ptx::exp2(past_anchor(i));
        later_[block] = Weighted::of(q, k, decay);
        earlier_[block] = Weighted::of(q, k, [&](int i) { return ptx::exp2(-past_anchor(i)); });
        BlockSum queries, reads;
#pragma unroll
        for (int other = 0; other <= block; ++other) {
            if (other > 0) scale_rows(queries, spans_[other]), scale_rows(reads, spans_[other]);
            queries.add(earlier_[other].k, pairs_of<Major::kInner>(tiles.scores, block, other));
            reads.add(earlier_[other].k, pairs_of<Major::kInner>(tiles.kkt, block, other));
        }
        const auto q_norm = shared.meta.q_norm.of_block(block), k_norm = shared.meta.k_norm.of_block(block);
        const float scale = params.problem.scale, sign = read_factor(params, 1.0f);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            queries.values[i] = fmaf(sums.queries(block, i) * q_norm(i), scale * from_start(i), queries(i));
            reads.values[i] = fmaf(sums.reads(block, i) * k_norm(i), sign * from_start(i), reads(i));
            steps(block, i) = fmaf(queries(i), later_[block].q.at(i), reads(i) * later_[block].k.at(i));
            sums.reads(block, i) = reads(i) * decay(i);
        }
        round_block(gradients.q.blocks[block], [&](int i) { return queries(i) * decay(i); });
    }

    // Finds dk of a block. It adds to `whole` what the block carries into the state.
    __device__ void add_writes(KeySums& sums, int block, ChannelPair& whole) {
        KeyTiles& tiles = shared.keys;
        // These are weighted again, since there are no registers to keep them in.
        Weighted& later = later_[block];
        later.q = times(load(tiles.q, block), later.decay), later.k = times(load(tiles.k, block), later.decay);
        BlockSum writes;
#pragma unroll
        for (int other = kTileBlocks - 1; other >= block; --other) {
            if (other + 1 < kTileBlocks) scale_rows(writes, spans_[other + 1]);
            writes.add(later_[other].q, pairs_of<Major::kOuter>(tiles.scores, other, block));
            writes.add(later_[other].k, pairs_of<Major::kOuter>(tiles.kkt, other, block));
        }
        const auto write = shared.meta.write.of_block(block);
        const Weighted& own = earlier_[block];
        ChannelPair to_end, carried = {};
#pragma unroll
        for (int row = 0; row < 2; ++row) to_end.at[row] = ptx::exp2(decays.last.at[row] - anchors_[block].at[row]);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const float to_state = sums.writes(block, i) * write(i);
            carried.at[row_of_value(i)] += to_state * own.k.at(i);
            writes.values[i] = fmaf(to_state, to_end(i), writes(i));
            steps(block, i) -= writes(i) * own.k.at(i);
        }
#pragma unroll
        for (int row = 0; row < 2; ++row) whole.at[row] += carried.at[row] * to_end.at[row];
        round_block(gradients.k.blocks[block],
                    [&](int i) { return fmaf(writes(i), own.decay.at(i), sums.reads(block, i)); });
    }

    Weighted later_[kTileBlocks] = {},
             earlier_[kTileBlocks] = {};     // each block as the later and as the earlier token of a pair
    ChannelPair anchors_[kTileBlocks] = {};  // the log-decay from the chunk's start
    ChannelPair spans_[kTileBlocks] = {};    // the decay from the previous block's anchor
};
