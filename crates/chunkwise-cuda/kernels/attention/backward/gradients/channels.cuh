// A head's gradients under a decay per channel, exact for any gate. A warp has 16 channels down its rows, and all
// of the chunk's tokens along its columns.
//
// The decay between a pair of tokens is factored at reference tokens, the "anchors": q and k are each multiplied by the
// decay between their own token and an anchor. Where the decay is mild, each block of 16 tokens has one anchor in its
// middle, which serves all pairs. Otherwise the block's two ends are the anchors for pairs between blocks, and pairs
// within a block go by levels as in `attention/common/levels.cuh`, so that no factor is above 1. The decay's gradient
// uses the same rounded values, so a pair's two terms in it cancel as exactly as f32 allows.
#pragma once
#include "attention/backward/gradients/layout.cuh"
#include "attention/common/gate.cuh"

// The lowest base-2 log-decay of 8 tokens that counts as mild. They stay above it if each token's decay is above e^-5,
// the usual declared bound.
constexpr float kMinMildLog2 = -60.0f;

class Channels {
public:
    __device__ Channels(const Params& params, Shared& shared, const Task& task, GateTile& gate, KeyGradients& gradients)
        : params_(params), shared_(shared), task_(task), gate_(gate), gradients_(gradients) {}

    // The gradients of Q K^T and K K^T have been written to shared memory, but no barrier has followed yet.
    __device__ void run(KeySums& sums) {
        sum_decays();
        __syncthreads();
        add_state(sums);
        const bool mild = is_mild();
#pragma unroll 1
        for (int level = mild ? 4 : 0; level < 4; ++level) add_within_blocks(level);
        add_blocks(mild);
        store_beta();
        store_decay();
    }

private:
    // For value `i` of a lane's eight in a block: which of the lane's two rows, and which of its four tokens, it
    // belongs to.
    __device__ static constexpr int row(int i) { return i / 2 % 2; }
    __device__ static constexpr int column(int i) { return i / 4 * 2 + i % 2; }

    // Which of the task's channels that row is.
    __device__ static int channel(int row) { return thread_index() / kWarpSize * kBlock + row_in_block(2 * row); }

    __device__ static int quad_lane() { return thread_index() % 4; }
    __device__ static float from_quad(float value, int lane) { return __shfl_sync(kFullWarp, value, lane, 4); }

    __device__ bool has(int block) const { return kBlock * block < task_.chunk.inputs; }

    __device__ Operand load(Tile* tiles, int block) const {
        return TileOperand::load_block<Major::kOuter>(tiles[group_index()], block);
    }

    // Where value `i` of a block lies in a gate of f32.
    __device__ float& wide_gate(int block, int i) const {
        const u32 down = kBlock * block + i / 4 * 8;
        return gate_.wide_at(column_in_block(i % 2), channel(row(i)) % kTileColumns)[down * kTileColumns / 2];
    }

    __device__ BlockSum read_gate(int block) const {
        BlockSum raw;
        if (GateTile::is_wide(params_)) {
#pragma unroll
            for (int i = 0; i < 8; ++i) raw.values[i] = wide_gate(block, i);
        } else {
            const Operand narrow = TileOperand::load_block<Major::kOuter>(gate_.halves[0], block);
#pragma unroll
            for (int i = 0; i < 8; ++i) raw.values[i] = narrow.at(i);
        }
        return raw;
    }

    __device__ void write_gate(int block, const BlockSum& values) const {
        if (GateTile::is_wide(params_)) {
#pragma unroll
            for (int i = 0; i < 8; ++i) wide_gate(block, i) = values(i);
        } else {
            Operand::of(values).store_transposed(gate_.halves[0], kBlock * block, kBlock * warp_in_group());
        }
    }

    // Zeroes the values past the chunk's end.
    __device__ void clear_padding(BlockSum& values, int block) const {
        if (task_.chunk.inputs == kChunkLen) return;
        const int end = task_.chunk.inputs - kBlock * block - column_in_block(0);
#pragma unroll
        for (int i = 0; i < 8; ++i) values.values[i] = i / 4 * 8 + i % 2 < end ? values(i) : 0.0f;
    }

    // An inclusive prefix sum along each row, or with kFromEnd a suffix sum. `sums` carries the total from block to
    // block.
    template <bool kFromEnd>
    __device__ static void accumulate(BlockSum& values, float (&sums)[2]) {
        const int place = kFromEnd ? 3 - quad_lane() : quad_lane();
#pragma unroll
        for (int step = 0; step < 4; ++step) {
            float *pair = values.values + 2 * (kFromEnd ? 3 - step : step), &sum = sums[(step + kFromEnd) % 2];
            const float own = pair[0] + pair[1], neighbour = __shfl_xor_sync(kFullWarp, own, 1);
            const float others = __shfl_xor_sync(kFullWarp, own + neighbour, 2);
            pair[kFromEnd] += sum + ((place & 1 ? neighbour : 0.0f) + (place & 2 ? others : 0.0f));
            pair[!kFromEnd] += pair[kFromEnd];
            sum += own + neighbour + others;
        }
    }

    // This loop and that of `store_decay` stay rolled, or the kernel would outgrow the instruction cache. Registers
    // cannot be indexed at run time, so each iteration shifts the array by one block.
    __device__ void sum_decays() {
        const GateConstants constants[] = {shared_.constants[channel(0)], shared_.constants[channel(1)]};
#pragma unroll 1
        for (int block = 0; block < kTileBlocks; ++block) {
            BlockSum decays = read_gate(block);
            with_gating(params_.problem.gates, [&](auto gating) {
#pragma unroll
                for (int i = 0; i < 8; ++i) decays.values[i] = gating.log2_decay(decays(i), constants[row(i)]);
            });
            clear_padding(decays, block);
            accumulate<false>(decays, last_);
#pragma unroll
            for (int i = 0; i < 8 * (kTileBlocks - 1); ++i) through_.values[i] = through_.values[i + 8];
#pragma unroll
            for (int i = 0; i < 8; ++i) through_(kTileBlocks - 1, i) = decays(i);
        }
    }

    __device__ void add_state(KeySums& sums) {
        const TokenMeta& meta = shared_.meta;
        const int last_token = task_.chunk.inputs - 1 - column_in_block(0);
        float carried_sum[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            carried_sum[half] = on_diagonal() ? ptx::exp2(last_[half]) * diagonal_of(sums.states, half) : 0.0f;
        }
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
            const Operand q = load(shared_.keys.q, block), k = load(shared_.keys.k, block);
            const auto q_norm = meta.q_norm.of_block(block), k_norm = meta.k_norm.of_block(block);
            const auto write = meta.write.of_block(block);
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const float decay = ptx::exp2(through_(block, i));
                const float d_q = sums.queries(block, i) * decay * (params_.problem.scale * q_norm(i));
                const float read = sums.reads(block, i) * decay * read_factor(params_, k_norm(i));
                const float written = sums.writes(block, i) * ptx::exp2(last_[row(i)] - through_(block, i)) * write(i);
                d_q_(block, i) = d_q;
                d_k_(block, i) = read + written;
                written_[block][column(i)] += k.at(i) * written;
                // The last token's write to the state has no decay, so it adds nothing to the decay's gradient.
                const float carried = kBlock * block + i / 4 * 8 + i % 2 < last_token ? k.at(i) * written : 0.0f;
                carried_sum[row(i)] += carried;
                steps_(block, i) = fmaf(q.at(i), d_q, fmaf(k.at(i), read, -carried));
            }
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            // This term belongs to every token's gradient, so it is added to the last element of the suffix sum.
            const float whole = sum_lanes<1, 4>(carried_sum[half]);
            if (quad_lane() == 3) steps_(kTileBlocks - 1, 5 + 2 * half) += whole;
        }
    }

    // A block, times the decay between each token and its anchor.
    struct Weighted {
        Operand decay, q, k;
    };

    template <class Log2Decay>
    __device__ static Weighted weigh(const Operand& q, const Operand& k, Log2Decay log2_decay) {
        Weighted weighted = {Operand::of([&](int i) { return ptx::exp2(log2_decay(i)); }), q, k};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            weighted.q.pairs[i] = ptx::fma_pairs<bf16>(weighted.q.pairs[i], weighted.decay.pairs[i], 0);
            weighted.k.pairs[i] = ptx::fma_pairs<bf16>(weighted.k.pairs[i], weighted.decay.pairs[i], 0);
        }
        return weighted;
    }

    // Accumulates `sum`, the gradient of a weighted q, into dq and the decay's gradient.
    __device__ void add_queries(int block, const Weighted& weighted, const BlockSum& sum) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            d_q_(block, i) += sum(i) * weighted.decay.at(i);
            steps_(block, i) += sum(i) * weighted.q.at(i);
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
                steps_(block, i) -= sum(i) * weighted.k.at(i);
            } else {
                steps_(block, i) += sum(i) * weighted.k.at(i);
            }
        }
    }

    // A block of pairs, to be summed over its earlier tokens with kInner, and over its later ones with kOuter.
    template <Major kMajor>
    __device__ static RightOperand pairs_of(Tile& matrix, int later, int earlier) {
        return RightOperand::of(along<kMajor>(matrix, kBlock * (kMajor == Major::kInner ? earlier : later),
                                              kBlock * (kMajor == Major::kInner ? later : earlier))
                                    .load(0, 0));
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
        KeyTiles& tiles = shared_.keys;
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
            if (block == 2 && !has(block)) break;
            float middles[4];
#pragma unroll
            for (int pair = 0; pair < 4; ++pair) {
                const float even = through_(block, 2 * pair), odd = through_(block, 2 * pair + 1);
                const float first_half = through_(block, pair % 2 * 2 + 1);
                middles[pair] = from_quad(level == 0 ? even : level == 3 ? first_half : odd, middle_lane);
            }
            const Weighted weighted = weigh(load(tiles.q, block), load(tiles.k, block),
                                            [&](int i) { return -fabsf(through_(block, i) - middles[i / 2]); });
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

    // The last lane of each quad holds the prefix sums at the middles and the ends of the blocks.
    __device__ bool is_mild() {
        float widest = 0.0f;
#pragma unroll
        for (int i = 0; i < 8 * kTileBlocks; i += 2) {
            widest = larger(widest, fabsf(through_.values[i + 1] - (i < 4 ? 0.0f : through_.values[i - 3])));
        }
        return __all_sync(kFullWarp, quad_lane() != 3 || widest < -kMinMildLog2);
    }

    // Rounds a finished block at once, which frees registers.
    __device__ static void round_block(Operand& target, TileSums& sums, int block) {
        target = Operand::of([&](int i) { return sums(block, i); });
        ptx::pin(target.pairs);
    }

    // Adds the pairs between blocks, and under a mild decay also those within them. The running sum is multiplied by
    // the decay from one anchor to the next.
    __device__ void add_blocks(bool mild) {
        KeyTiles& tiles = shared_.keys;
        // Each block's tokens, weighted as the later and as the earlier token of a pair. `spans` is the decay between
        // the anchors of `earlier` in consecutive blocks.
        Weighted later[kTileBlocks], earlier[kTileBlocks];
        float spans[kTileBlocks][2], end[2] = {};
        const auto decay = [&](BlockSum& sum, auto factor) {
#pragma unroll
            for (int i = 0; i < 8; ++i) sum.values[i] *= factor(row(i));
        };
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
            float start[2];
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const float before = end[half];
                end[half] = from_quad(chosen(mild, through_(block, 1 + 2 * half), through_(block, 5 + 2 * half)), 3);
                start[half] = mild ? end[half] : before;
                spans[block][half] = ptx::exp2(end[half] - before);
            }
            const Operand q = load(tiles.q, block), k = load(tiles.k, block);
            later[block] = weigh(q, k, [&](int i) { return through_(block, i) - start[row(i)]; });
            earlier[block] = weigh(q, k, [&](int i) { return end[row(i)] - through_(block, i); });
            // These branches also keep the compiler from interleaving more work than the registers hold.
            if (has(block)) {
                BlockSum queries, reads;
#pragma unroll
                for (int other = 0; other <= block; ++other) {
                    if (other == block && !mild) break;
                    if (other > 0) {
                        decay(queries, [&](int half) { return spans[other][half]; });
                        decay(reads, [&](int half) { return spans[other][half]; });
                    }
                    queries.add(earlier[other].k, pairs_of<Major::kInner>(tiles.scores, block, other));
                    reads.add(earlier[other].k, pairs_of<Major::kInner>(tiles.kkt, block, other));
                }
                add_queries(block, later[block], queries);
                add_keys(block, later[block], reads, [](int) { return false; });
            }
            round_block(gradients_.q.blocks[block], d_q_, block);
        }
#pragma unroll
        for (int block = 0; block < kTileBlocks; ++block) {
            if (has(block)) {
                BlockSum writes;
#pragma unroll
                for (int other = kTileBlocks - 1; other >= block; --other) {
                    if (other == block && !mild) break;
                    if (other + 1 < kTileBlocks) {
                        decay(writes,
                              [&](int half) { return chosen(mild, spans[other + 1][half], spans[other][half]); });
                    }
                    writes.add(later[other].q, pairs_of<Major::kOuter>(tiles.scores, other, block));
                    writes.add(later[other].k, pairs_of<Major::kOuter>(tiles.kkt, other, block));
                }
                add_keys(block, earlier[block], writes, [](int) { return true; });
            }
            round_block(gradients_.k.blocks[block], d_k_, block);
        }
    }

    __device__ int partial_index() const { return kTileBlocks * task_.own_tile() + warp_in_group(); }

    __device__ PartialSums& partial() const {
        return params_.partials[params_.place_of(task_.chunk.slot, task_.first_head) * params_.partials_per_head +
                                partial_index()];
    }

    // A reduce-scatter over the rows: each shuffle step halves the tokens that a lane keeps, until it has two.
    __device__ void store_beta() {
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
        for (int i = 0; i < 2; ++i) {
            const int token = 2 * lane_index() + i;
            partial().beta[token] = beta_partial(shared_.meta, shared_.own, token, sums[i], partial_index() == 0);
        }
    }

    // Takes the decay's gradient through the gate, and leaves it in the gate's place.
    __device__ void store_decay() {
        const GateConstants constants[] = {shared_.constants[channel(0)], shared_.constants[channel(1)]};
        float onwards[2] = {}, d_a_log = 0.0f, d_bias[2] = {};
#pragma unroll 1
        for (int block = kTileBlocks - 1; block >= 0; --block) {
            const BlockSum raw = read_gate(block);
            BlockSum gradient;
#pragma unroll
            for (int i = 0; i < 8; ++i) gradient.values[i] = steps_(kTileBlocks - 1, i);
#pragma unroll
            for (int i = 8 * kTileBlocks - 1; i >= 8; --i) steps_.values[i] = steps_.values[i - 8];
            accumulate<true>(gradient, onwards);
            clear_padding(gradient, block);
            with_gating(params_.problem.gates, [&](auto gating) {
#pragma unroll
                for (int i = 0; i < 8; ++i) {
                    const GateSlopes slopes = gating.slopes(raw(i), constants[row(i)]);
                    d_a_log += gradient(i) * slopes.a_log;
                    gradient.values[i] *= slopes.raw;
                    d_bias[row(i)] += gradient(i);
                }
            });
            write_gate(block, gradient);
        }
        const float totals[] = {sum_lanes(d_a_log), sum_lanes(d_bias[0] + d_bias[1])};
        if (lane_index() < 2) partial().whole[lane_index()] = lane_index() == 0 ? totals[0] : totals[1];
        if (params_.bias_sums == nullptr) return;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int in_head = kTileColumns * task_.first_tile + channel(half);
            const float sum = sum_lanes<1, 4>(d_bias[half]);
            if (quad_lane() == 0 && in_head < params_.problem.key_dim)
                params_.bias_sums_of(task_.chunk.slot, task_.first_head)[in_head] = sum;
        }
    }

    const Params& params_;
    Shared& shared_;
    const Task& task_;
    GateTile& gate_;
    KeyGradients& gradients_;
    TileSums d_q_, d_k_;
    TileSums through_;                    // the base-2 log-decay from the chunk's start through each token
    float last_[2] = {};                  // the same for the whole chunk
    TileSums steps_;                      // the log-decay's gradient is their sum from its token on
    float written_[kTileBlocks][4] = {};  // k beta dw, summed over this lane's two channels
};
