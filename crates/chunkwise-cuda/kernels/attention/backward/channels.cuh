// A head's gradients under a decay per channel, exact for any gate. A warp has 16 channels down its rows, and all
// of the chunk's tokens along its columns.
//
// As in `attention/levels.cuh`, a pair's level is the smallest aligned run of tokens that holds both. At each level,
// q and k are weighted by the decay between their token and the middle of its run, which is at most 1. The decay's
// gradient uses those same rounded values, so a pair's two terms in it cancel as exactly as f32 can.
#pragma once
#include "attention/backward/gate.cuh"
#include "attention/backward/layout.cuh"

// The gate's constants for a lane's two channels.
struct ChannelConstants {
    GateConstants of_row[2];

    __device__ static int first_channel(const Task& task) {
        return kPanelColumns * task.own_panel() + kBlock * warp_in_group() + row_in_block(0);
    }

    __device__ ChannelConstants(const Params& params, const Task& task) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int channel = smaller(first_channel(task) + 8 * half, params.problem.key_dim - 1);
            of_row[half] = kPerChannel ? params.problem.gates.constants(task.first_head, channel) : GateConstants{};
        }
    }
};

class Channels {
public:
    __device__ Channels(const Params& params, Shared& shared, const Task& task, GatePanel& gate,
                        const ChannelConstants& constants, KeyGradients& gradients)
        : params_(params), shared_(shared), task_(task), gate_(gate), constants_(constants), gradients_(gradients) {}

    // The scores and overlaps are stored, but not yet published.
    __device__ void run(KeySums& sums) {
        sum_decays();
        __syncthreads();
        add_state(sums);
#pragma unroll 1
        for (int level = 0; level < 4; ++level) add_within_blocks(level);
        // These branches also keep the compiler from interleaving more work than the registers hold.
        if (task_.chunk.inputs > kBlock) add_between_blocks<1>(0);
        if (task_.chunk.inputs > 3 * kBlock) add_between_blocks<1>(2);
        if (task_.chunk.inputs > 2 * kBlock) add_between_blocks<2>(0);
        store_beta();
        store_decay();
    }

private:
    // A lane's eight values of a block are in this of its two rows, and for this of its four tokens.
    __device__ static constexpr int row(int i) { return i / 2 % 2; }
    __device__ static constexpr int column(int i) { return i / 4 * 2 + i % 2; }

    __device__ static int quad_lane() { return thread_index() % 4; }
    __device__ static float from_quad(float value, int lane) { return __shfl_sync(kFullWarp, value, lane, 4); }

    // Zeroes the values of the tokens from `end` on.
    __device__ static void clear_from(PanelSums& sums, int end) {
        if (end == kChunkLen) return;
        const int own_end = end - column_in_block(0);
        sums.for_each([&](float& value, int block, int i) {
            value = kBlock * block + i / 4 * 8 + i % 2 < own_end ? value : 0.0f;
        });
    }

    __device__ Operand load(Panel* panels, int block) const {
        return PanelOperand::load_block<Major::kOuter>(panels[group_index()], block);
    }

    __device__ float* wide_gate(int block, int i) const {
        return gate_.wide_at(kBlock * block + column_in_block(i), kBlock * warp_in_group() + row_in_block(i));
    }

    __device__ PanelSums read_gate() const {
        PanelSums raw;
        if (GatePanel::is_wide(params_)) {
            raw.for_each([&](float& value, int block, int i) { value = *wide_gate(block, i); });
        } else {
            const PanelOperand narrow = PanelOperand::load<Major::kOuter>(gate_.halves[0]);
            raw.for_each([&](float& value, int block, int i) { value = narrow.blocks[block].at(i); });
        }
        return raw;
    }

    // Replaces each value of a row by the sum of the values up to it, or with kFromEnd, from it on. Returns the total.
    template <bool kFromEnd>
    __device__ static float accumulate(PanelSums& sums, int half) {
        float sum = 0.0f;
#pragma unroll
        for (int step = 0; step < 2 * kPanelBlocks; ++step) {
            float* pair = sums.values + 4 * (kFromEnd ? 2 * kPanelBlocks - 1 - step : step) + 2 * half;
            const float own = pair[0] + pair[1];
            const float neighbour = __shfl_xor_sync(kFullWarp, own, 1),
                        others = __shfl_xor_sync(kFullWarp, own + neighbour, 2);
            const int place = kFromEnd ? 3 - quad_lane() : quad_lane();
            pair[kFromEnd] += sum + ((place & 1 ? neighbour : 0.0f) + (place & 2 ? others : 0.0f));
            pair[!kFromEnd] += pair[kFromEnd];
            sum += own + neighbour + others;
        }
        return sum;
    }

    __device__ void sum_decays() {
        through_ = read_gate();
        with_gating(params_.problem.gates, [&](auto gating) {
            through_.for_each(
                [&](float& value, int, int i) { value = gating.log2_decay(value, constants_.of_row[row(i)]); });
        });
        clear_from(through_, task_.chunk.inputs);
#pragma unroll
        for (int half = 0; half < 2; ++half) last_[half] = accumulate<false>(through_, half);
    }

    __device__ void add_state(KeySums& sums) {
        const TokenNotes& notes = shared_.notes;
        const int last_token = task_.chunk.inputs - 1 - column_in_block(0);
        float carried_sum[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            carried_sum[half] = on_diagonal() ? ptx::exp2(last_[half]) * diagonal_of(sums.states, half) : 0.0f;
        }
#pragma unroll
        for (int block = 0; block < kPanelBlocks; ++block) {
            const Operand q = load(shared_.keys.q, block), k = load(shared_.keys.k, block);
            const auto q_norm = notes.q_norm.of_block(block), k_norm = notes.k_norm.of_block(block);
            const auto write = notes.write.of_block(block);
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const float decay = ptx::exp2(through_(block, i));
                const float d_q = sums.queries(block, i) * decay * (params_.problem.scale * q_norm(i));
                const float read = sums.reads(block, i) * decay * read_factor(params_, k_norm(i));
                const float written = sums.writes(block, i) * ptx::exp2(last_[row(i)] - through_(block, i)) * write(i);
                gradients_.q(block, i) = d_q;
                gradients_.k(block, i) = read + written;
                written_[block][column(i)] += k.at(i) * written;
                // What the last token carries into the state meets no decay.
                const float carried = kBlock * block + i / 4 * 8 + i % 2 < last_token ? k.at(i) * written : 0.0f;
                carried_sum[row(i)] += carried;
                steps_(block, i) = fmaf(q.at(i), d_q, fmaf(k.at(i), read, -carried));
            }
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            // It counts for every token, so it joins the last step.
            const float whole = sum_lanes<1, 4>(carried_sum[half]);
            if (quad_lane() == 3) steps_(kPanelBlocks - 1, 5 + 2 * half) += whole;
        }
    }

    // A block at one level.
    struct Weighted {
        Operand decay, q, k;
    };

    // `middle(i)` is the running sum at the end of the first half of value i's run.
    template <class Middle>
    __device__ Weighted weigh(int block, Middle middle) {
        Weighted weighted = {Operand::of([&](int i) { return ptx::exp2(-fabsf(through_(block, i) - middle(i))); }),
                             load(shared_.keys.q, block), load(shared_.keys.k, block)};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            weighted.q.pairs[i] = ptx::fma_pairs<bf16>(weighted.q.pairs[i], weighted.decay.pairs[i], 0);
            weighted.k.pairs[i] = ptx::fma_pairs<bf16>(weighted.k.pairs[i], weighted.decay.pairs[i], 0);
        }
        return weighted;
    }

    // Takes the gradient of a weighted q, which is 0 in the first half of a run.
    __device__ void add_queries(int block, const Weighted& weighted, const BlockSum& sum) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            gradients_.q(block, i) += sum(i) * weighted.decay.at(i);
            steps_(block, i) += sum(i) * weighted.q.at(i);
        }
    }

    // The same for k. `is_earlier(i)` says whether it is in the first half, where it writes.
    template <class IsEarlier>
    __device__ void add_keys(int block, const Weighted& weighted, const BlockSum& sum, IsEarlier is_earlier) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            gradients_.k(block, i) += sum(i) * weighted.decay.at(i);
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
    __device__ static RightOperand pairs_of(Panel& matrix, int later, int earlier) {
        return load_right<kMajor>(matrix, kBlock * (kMajor == Major::kInner ? earlier : later),
                                  kBlock * (kMajor == Major::kInner ? later : earlier));
    }

    // For runs of 2 << level tokens.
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
        for (int block = 0; block < kPanelBlocks; ++block) {
            float middles[4];
#pragma unroll
            for (int pair = 0; pair < 4; ++pair) {
                const float even = through_(block, 2 * pair), odd = through_(block, 2 * pair + 1);
                const float first_half = through_(block, pair % 2 * 2 + 1);
                middles[pair] = from_quad(level == 0 ? even : level == 3 ? first_half : odd, middle_lane);
            }
            const Weighted weighted = weigh(block, [&](int i) { return middles[i / 2]; });
            // Each token is in one half, so one product serves k as it reads and as it writes.
            RightOperand overlaps = pairs_of<Major::kInner>(tiles.overlaps, block, block);
            const RightOperand mirrored = pairs_of<Major::kOuter>(tiles.overlaps, block, block);
#pragma unroll
            for (int i = 0; i < 4; ++i) overlaps.pairs[i] |= mirrored.pairs[i];
            BlockSum queries, keys;
            queries.add(weighted.k, masked(pairs_of<Major::kInner>(tiles.scores, block, block)));
            keys.add(weighted.q, masked(pairs_of<Major::kOuter>(tiles.scores, block, block)));
            keys.add(weighted.k, masked(overlaps));
            add_queries(block, weighted, queries);
            add_keys(block, weighted, keys,
                     [&](int i) { return !((2 * quad_lane() + i % 2 + i / 4 * 8) >> level & 1); });
        }
    }

    // For the run that starts at block `first` and has kHalf blocks in each half.
    template <int kHalf>
    __device__ void add_between_blocks(int first) {
        const int second = first + kHalf;
        const float middles[] = {from_quad(through_(second - 1, 5), 3), from_quad(through_(second - 1, 7), 3)};
        Weighted weighted[2 * kHalf];
#pragma unroll
        for (int n = 0; n < 2 * kHalf; ++n) weighted[n] = weigh(first + n, [&](int i) { return middles[row(i)]; });
        KeyTiles& tiles = shared_.keys;
#pragma unroll
        for (int own = 0; own < kHalf; ++own) {
            BlockSum queries, reads, writes;
#pragma unroll
            for (int other = 0; other < kHalf; ++other) {
                const Weighted &earlier = weighted[other], &later = weighted[kHalf + other];
                queries.add(earlier.k, pairs_of<Major::kInner>(tiles.scores, second + own, first + other));
                reads.add(earlier.k, pairs_of<Major::kInner>(tiles.overlaps, second + own, first + other));
                writes.add(later.q, pairs_of<Major::kOuter>(tiles.scores, second + other, first + own));
                writes.add(later.k, pairs_of<Major::kOuter>(tiles.overlaps, second + other, first + own));
            }
            add_queries(second + own, weighted[kHalf + own], queries);
            add_keys(second + own, weighted[kHalf + own], reads, [](int) { return false; });
            add_keys(first + own, weighted[own], writes, [](int) { return true; });
        }
    }

    __device__ int share_index() const { return kPanelBlocks * task_.own_panel() + warp_in_group(); }

    __device__ Share& share() const {
        return params_.shares[params_.place_of(task_.slot, task_.first_head) * params_.shares_per_head + share_index()];
    }

    // Sums over the rows, halving at each step the tokens that a lane keeps, until it has one pair.
    __device__ void store_beta() {
        float sums[4 * kPanelBlocks];
#pragma unroll
        for (int i = 0; i < 4 * kPanelBlocks; ++i) sums[i] = written_[i / 4][i % 4];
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
            share().beta[token] = beta_share(shared_.notes, shared_.own, token, sums[i], share_index() == 0);
        }
    }

    // Takes the decay's gradient through the gate, and leaves it in the gate's place.
    __device__ void store_decay() {
#pragma unroll
        for (int half = 0; half < 2; ++half) accumulate<true>(steps_, half);
        clear_from(steps_, task_.chunk.inputs);
        PanelSums raw = read_gate();
        float d_a_log = 0.0f, d_bias[2] = {};
        with_gating(params_.problem.gates, [&](auto gating) {
            steps_.for_each([&](float& value, int block, int i) {
                const GateSlopes slopes = gating.slopes(raw(block, i), constants_.of_row[row(i)]);
                d_a_log += value * slopes.a_log;
                value *= slopes.raw;
                d_bias[row(i)] += value;
            });
        });
        if (GatePanel::is_wide(params_)) {
            steps_.for_each([&](float value, int block, int i) { *wide_gate(block, i) = value; });
        } else {
            steps_.rounded().store<Major::kOuter>(gate_.halves[0]);
        }
        const float totals[] = {sum_lanes(d_a_log), sum_lanes(d_bias[0] + d_bias[1])};
        if (lane_index() < 2) share().whole[lane_index()] = lane_index() == 0 ? totals[0] : totals[1];
        if (params_.bias_sums == nullptr) return;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int channel = ChannelConstants::first_channel(task_) + 8 * half;
            const float sum = sum_lanes<1, 4>(d_bias[half]);
            if (quad_lane() == 0 && channel < params_.problem.key_dim)
                params_.bias_sums_of(task_.slot, task_.first_head)[channel] = sum;
        }
    }

    const Params& params_;
    Shared& shared_;
    const Task& task_;
    GatePanel& gate_;
    const ChannelConstants& constants_;
    KeyGradients& gradients_;
    PanelSums through_;                    // the base-2 log-decay from the chunk's start through each token
    float last_[2];                        // the same for the whole chunk
    PanelSums steps_;                      // the log-decay's gradient is their sum from its token on
    float written_[kPanelBlocks][4] = {};  // k beta dw, summed over this lane's two channels
};
