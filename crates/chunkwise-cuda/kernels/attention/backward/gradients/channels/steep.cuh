// dq, dk and the steps of the decay's gradient, for a decay of any strength and any beta. A block's two ends are the
// anchors for pairs between blocks. Pairs within a block go by levels, as in `attention/common/levels.cuh`. So no
// factor is above 1.
#pragma once
#include "attention/backward/gradients/channels/warp.cuh"

class SteepChannels : ChannelWarp {
public:
    __device__ explicit SteepChannels(const ChannelWarp& warp) : ChannelWarp(warp) {}

    // `written` gets each token's sum of k beta dw over the warp's channels.
    __device__ void run(KeySums& sums, float (&written)[kChunkLen]) {
        add_state(sums);
#pragma unroll 1
        for (int level = 0; level < 4; ++level) add_within_blocks(level);
        add_between_blocks();
        store_written(written);
    }

private:
    // Which of a lane's four tokens in a block its value `i` belongs to.
    __device__ static constexpr int column(int i) { return i / 4 * 2 + i % 2; }

    __device__ void add_state(KeySums& sums) {
        const TokenMeta& meta = shared.meta;
        const int last_token = inputs - 1 - column_in_block(0);
        ChannelPair whole = passed_state(sums);
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
            const Operand q = load(shared.keys.q, block), k = load(shared.keys.k, block);
            const auto q_norm = meta.q_norm.of_block(block), k_norm = meta.k_norm.of_block(block);
            const auto write = meta.write.of_block(block);
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const float through = decays.through(block, i), decay = ptx::exp2(through);
                const float d_q = sums.queries(block, i) * decay * (params.problem.scale * q_norm(i));
                const float read = sums.reads(block, i) * decay * read_factor(params, k_norm(i));
                const float written = sums.writes(block, i) * ptx::exp2(decays.last(i) - through) * write(i);
                d_q_(block, i) = d_q;
                d_k_(block, i) = read + written;
                written_[block][column(i)] += k.at(i) * written;
                // The last token's write to the state has no decay, so it adds nothing to the decay's gradient.
                const float carried = kBlock * block + i / 4 * 8 + i % 2 < last_token ? k.at(i) * written : 0.0f;
                whole.at[row_of_value(i)] += carried;
                steps(block, i) = fmaf(q.at(i), d_q, fmaf(k.at(i), read, -carried));
            }
        }
        add_to_all_tokens(whole);
    }

    template <class Log2Decay>
    __device__ Weighted weigh(int block, Log2Decay log2_decay) const {
        return Weighted::of(load(shared.keys.q, block), load(shared.keys.k, block),
                            [&](int i) { return ptx::exp2(log2_decay(i, decays.through(block, i))); });
    }

    // Accumulates `sum`, the gradient of a weighted q, into dq and the decay's gradient.
    __device__ void add_queries(int block, const Weighted& weighted, const BlockSum& sum) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            d_q_(block, i) += sum(i) * weighted.decay.at(i);
            steps(block, i) += sum(i) * weighted.q.at(i);
        }
    }

    // The same for k. `is_earlier(i)` says whether the token is the earlier one of its pairs, whose key writes to the
    // state.
    template <class IsEarlier>
    __device__ void add_keys(int block, const Weighted& weighted, const BlockSum& sum, IsEarlier is_earlier) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            d_k_(block, i) += sum(i) * weighted.decay.at(i);
            if (is_earlier(i)) {
                written_[block][column(i)] += sum(i) * weighted.k.at(i);
                steps(block, i) -= sum(i) * weighted.k.at(i);
            } else {
                steps(block, i) += sum(i) * weighted.k.at(i);
            }
        }
    }

    // Adds the pairs within a block whose level is a run of 2 << level tokens.
    __device__ void add_within_blocks(int level) {
        const int apart = row_in_block(0) ^ column_in_block(0);
        const u32 near = (apart >> level == 1 ? 0xffffu : 0u) | ((apart ^ 1) >> level == 1 ? 0xffff0000u : 0u);
        const u32 far = level == 3 ? ~0u : 0u;
        const auto masked = [&](RightOperand pairs) {
#pragma unroll
            for (int i = 0; i < 4; ++i) pairs.pairs[i] &= i % 3 == 0 ? near : far;
            return pairs;
        };
        const int middle_lane = level == 0 ? quad_lane() : level == 1 ? quad_lane() & 2 : 2 * level - 3;
        KeyTiles& tiles = shared.keys;
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
            if (block == 2 && !has(block)) break;
            float middles[4];
#pragma unroll
            for (int pair = 0; pair < 4; ++pair) {
                const float even = decays.through(block, 2 * pair), odd = decays.through(block, 2 * pair + 1);
                const float first_half = decays.through(block, pair % 2 * 2 + 1);
                middles[pair] = from_quad(level == 0 ? even : level == 3 ? first_half : odd, middle_lane);
            }
            const Weighted weighted =
                weigh(block, [&](int i, float through) { return -fabsf(through - middles[i / 2]); });
            // A token lies in only one half of its run, so one product covers k both as the later and as the earlier
            // token.
            RightOperand kkt = pairs_of<Major::kInner>(tiles.kkt, block, block);
            const RightOperand mirrored = pairs_of<Major::kOuter>(tiles.kkt, block, block);
#pragma unroll
            for (int i = 0; i < 4; ++i) kkt.pairs[i] |= mirrored.pairs[i];
            BlockSum queries, keys;
            queries.add(weighted.k, masked(pairs_of<Major::kInner>(tiles.scores, block, block)));
            keys.add(weighted.q, masked(pairs_of<Major::kOuter>(tiles.scores, block, block)));
            keys.add(weighted.k, masked(kkt));
            add_queries(block, weighted, queries);
            add_keys(block, weighted, keys,
                     [&](int i) { return !((2 * quad_lane() + i % 2 + i / 4 * 8) >> level & 1); });
        }
    }

    // The running sums are multiplied by the decay of each block that lies between a pair.
    __device__ void add_between_blocks() {
        KeyTiles& tiles = shared.keys;
        // Each block's tokens, weighted as the later and as the earlier token of a pair.
        Weighted later[kTileBlocks], earlier[kTileBlocks];
        ChannelPair spans[kTileBlocks], end = {};
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
            const ChannelPair start = end;
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                end.at[row] = through_half(block, 1, row);
                spans[block].at[row] = ptx::exp2(end.at[row] - start.at[row]);
            }
            later[block] = weigh(block, [&](int i, float through) { return through - start(i); });
            earlier[block] = weigh(block, [&](int i, float through) { return end(i) - through; });
            // These branches also keep the compiler from interleaving more work than the registers hold.
            if (block > 0 && has(block)) {
                BlockSum queries, reads;
#pragma unroll
                for (int other = 0; other < block; ++other) {
                    if (other > 0) scale_rows(queries, spans[other]), scale_rows(reads, spans[other]);
                    queries.add(earlier[other].k, pairs_of<Major::kInner>(tiles.scores, block, other));
                    reads.add(earlier[other].k, pairs_of<Major::kInner>(tiles.kkt, block, other));
                }
                add_queries(block, later[block], queries);
                add_keys(block, later[block], reads, [](int) { return false; });
            }
            round_block(gradients.q.blocks[block], [&](int i) { return d_q_(block, i); });
        }
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
            if (block + 1 < kTileBlocks && has(block + 1)) {
                BlockSum writes;
#pragma unroll
                for (int other = kTileBlocks - 1; other > block; --other) {
                    if (other + 1 < kTileBlocks) scale_rows(writes, spans[other]);
                    writes.add(later[other].q, pairs_of<Major::kOuter>(tiles.scores, other, block));
                    writes.add(later[other].k, pairs_of<Major::kOuter>(tiles.kkt, other, block));
                }
                add_keys(block, earlier[block], writes, [](int) { return true; });
            }
            round_block(gradients.k.blocks[block], [&](int i) { return d_k_(block, i); });
        }
    }

    // A reduce-scatter over the rows: each shuffle step halves the tokens that a lane keeps, until it has two.
    __device__ void store_written(float (&written)[kChunkLen]) const {
        float sums[4 * kTileBlocks];
#pragma unroll
        for (int i = 0; i < 4 * kTileBlocks; ++i) sums[i] = written_[i / 4][i % 4];
#pragma unroll
        for (int kept = 8; kept >= 2; kept /= 2) {
            const bool keeps_later = thread_index() & 2 * kept;
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                if (i >= kept) break;
                const float earlier = sums[i], later = sums[i + kept];
                sums[i] = (keeps_later ? later : earlier) +
                          __shfl_xor_sync(kFullWarp, keeps_later ? earlier : later, 2 * kept);
            }
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) written[2 * lane_index() + i] = sums[i];
    }

    TileSums d_q_, d_k_;
    float written_[kTileBlocks][4] = {};  // k beta dw, summed over this lane's two channels
};
