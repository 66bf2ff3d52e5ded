// Q K^T and K K^T of 16 tokens under a decay per channel of any strength, computed by one warp.
// With a = exp(log-decay):
//
//     scores[i][j] = sum over c of q[i][c] k[j][c] a[j+1][c] .. a[i][c]      for j <= i
//     kkt[i][j]    = the same with k[i] in place of q[i]
//
// The "level" of a pair (i, j) is the smallest aligned run of 2, 4, 8 or 16 tokens that holds both. The decay from j to
// that run's middle multiplies k[j], and the decay from there through i multiplies q[i]. So each level is one matrix
// product whose decay factors are at most 1, nothing is divided, and no sum depends on a later token. A level's factors
// are those of the level below, times the decay of the run's other half.
//
// Rows are in paired order, which puts the two tokens of a pair in one lane.
#pragma once
#include "attention/common/problem.cuh"
#include "tile/block.cuh"

// Paired order: the even tokens of 16, and then the odd ones.
__device__ constexpr int token_at(int row) { return row % 8 * 2 + row / 8; }
__device__ constexpr int row_of(int token) { return token / 2 + token % 2 * 8; }

// Products of q and k with no decay. Their diagonals hold the sums of squares.
struct PairProducts {
    BlockSum scores, kkt, queries;

    template <class T = bf16>
    __device__ void add(const Operand& q, const Operand& k) {
        scores.add<T>(q, RightOperand::of(k));
        kkt.add<T>(k, RightOperand::of(k));
        queries.add<T>(q, RightOperand::of(q));
    }
};

// Rounds a block of T to bf16, since both operands of a product have one type and a state can exceed the range of f16.
template <class T>
__device__ inline Operand as_bf16(const Operand& block) {
    if constexpr (kSame<T, bf16>) {
        return block;
    } else {
        return Operand::of([&](int i) { return block.at<T>(i); });
    }
}

// A block of channels, weighted for the products with the state.
struct DecayedBlock {
    Operand q, k;            // times the decay from the first token through their own
    Operand carried;         // k times the decay after its own token
    Vector<float, 4> total;  // the decay of all 16 tokens, for this lane's channels
};

// Without kKkt, only the diagonal of K K^T is computed.
template <bool kKkt>
class Levels {
public:
    // Adds 16 channels. `q` and `k` hold values of T.
    template <class T>
    __device__ DecayedBlock add(const Operand& q, const Operand& k, const float (&decay)[8]) {
        Weighted weighted;
#pragma unroll
        for (int channel = 0; channel < 4; ++channel) {
            const int even = even_value(channel), odd = even + 2;
            const float both = weighted.total[channel] = decay[even] * decay[odd];
            weighted.q[even] = q.at<T>(even) * decay[even];
            weighted.k[even] = k.at<T>(even) * decay[even];
            weighted.q[odd] = q.at<T>(odd) * both;
            weighted.k[odd] = k.at<T>(odd) * both;
            weighted.carried[even] = k.at<T>(even) * decay[odd];
            weighted.carried[odd] = k.at<T>(odd);
        }
        const Operand plain_q = as_bf16<T>(q), plain_k = as_bf16<T>(k);
        own_.add(plain_q, plain_k);
#pragma unroll
        for (int level = 0; level < kLevels; ++level) {
            const DecayedBlock block = weighted.rounded();
            const RightOperand earlier = RightOperand::of(block.carried);
            if (level == 0) {
                add_narrow_product<bf16>(pair_scores_, plain_q.pairs, earlier.pairs[0], earlier.pairs[1]);
                if constexpr (kKkt)
                    add_narrow_product<bf16>(pair_kkt_, plain_k.pairs, earlier.pairs[0], earlier.pairs[1]);
            }
            scores_[level].add(block.q, earlier);
            if constexpr (kKkt) kkt_[level].add(block.k, earlier);
            weighted.widen(level);
        }
        return weighted.rounded();
    }

    // The sums with their decays. Where the column's token is later than the row's, they are garbage.
    __device__ PairProducts sums() const {
        PairProducts sums = own_;
        choose(sums.scores, pair_scores_, scores_);
        if constexpr (kKkt) choose(sums.kkt, pair_kkt_, kkt_);
        return sums;
    }

private:
    // The levels above that of the pairs: runs of 4, 8 and 16 tokens.
    static constexpr int kLevels = 3;

    // The index, among a lane's eight values, of its even token in one of its four channels.
    __device__ static constexpr int even_value(int channel) { return channel % 2 + channel / 2 * 4; }

    // A `DecayedBlock` before rounding, whose decays count only within each run of the current level.
    struct Weighted {
        float q[8], k[8], carried[8], total[4];

        // Joins neighbouring runs of 2^level pairs.
        __device__ void widen(int level) {
            const int partner = 4 << level;
            const bool is_later = lane_index() & partner;
#pragma unroll
            for (int channel = 0; channel < 4; ++channel) {
                const float other = __shfl_xor_sync(kFullWarp, total[channel], partner);
                const float before = is_later ? other : 1.0f, after = is_later ? 1.0f : other;
                total[channel] *= other;
#pragma unroll
                for (int i = even_value(channel); i < even_value(channel) + 4; i += 2) {
                    q[i] *= before;
                    k[i] *= before;
                    carried[i] *= after;
                }
            }
        }

        __device__ DecayedBlock rounded() const {
            return {Operand::of([&](int i) { return q[i]; }),
                    Operand::of([&](int i) { return k[i]; }),
                    Operand::of([&](int i) { return carried[i]; }),
                    {{total[0], total[1], total[2], total[3]}}};
        }
    };

    // Picks each off-diagonal element from the product of its level.
    __device__ static void choose(BlockSum& sum, const float (&pairs)[4], const BlockSum (&levels)[kLevels]) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int apart = row_in_block(0) ^ column_in_block(i % 2);
            float value = i / 2 == 1 ? pairs[i % 4] : sum(i);
#pragma unroll
            for (int level = 0; level < kLevels; ++level) value = apart >= 1 << level ? levels[level](i) : value;
            sum.values[i] = value;
        }
    }

    PairProducts own_;
    float pair_scores_[4] = {}, pair_kkt_[4] = {};  // against the even tokens
    BlockSum scores_[kLevels], kkt_[kLevels];
};
