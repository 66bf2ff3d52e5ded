// Q K^T and K K^T of 16 tokens under a mild decay per channel, computed by one warp. With E[i] the decay from the first
// token, the anchor, through token i:
//
//     scores[i][j] = (q[i] E[i]) . (k[j] / E[j]),     kkt the same with k[i] in place of q[i]
//
// That takes a quarter of the work of `levels.cuh`, but is valid only for rows whose E is at least 2^kMinAnchoredLog2
// in every channel. Neither a row's result nor that condition depends on a later token. The prefix sums of the
// log-decay are computed on the tensor cores, and rows are in the paired order of `levels.cuh`.
#pragma once
#include "attention/common/levels.cuh"

// 16 tokens that each decay by e^-5, the usual declared bound, stay above this.
constexpr float kMinAnchoredLog2 = -120.0f;

// Every E is multiplied ("lifted") by this factor, which leaves q and k a range of 2^46 either way.
constexpr float kLog2Lift = 40.0f;
constexpr float kLift = 0x1p40f;

// A block of log-decays to base 2, as a right operand that is summed over its tokens.
struct LogDecays {
    // Values are f16 in this unit. So they range from 2^-22, below which a decay does not need all 11 bits, to 2^8,
    // above which a decay is 0 in f32.
    static constexpr float kUnit = 0x1p-8f;

    Vec128 pairs;

    // Takes `value(0)` to `value(7)` in units. The first four have one channel, and the others one that is 8 higher.
    template <class Value>
    __device__ static LogDecays of(Value value) {
        LogDecays block;
#pragma unroll
        for (int i = 0; i < 4; ++i) block.pairs.at[i] = ptx::pack_finite_f16(value(2 * i), value(2 * i + 1));
        return block;
    }

    // The matrix that sums, for each row's token i, the tokens j below `tokens` for which `takes(i, j)`.
    template <class Takes>
    __device__ static Operand selection(int tokens, Takes takes) {
        return Operand::of<f16>([&](int i) {
            const int j = token_at(column_in_block(i));
            return j < tokens && takes(token_at(row_in_block(i)), j) ? kUnit : 0.0f;
        });
    }

    __device__ BlockSum sums(const Operand& selection, float start) const {
        BlockSum sum = {{start, start, start, start, start, start, start, start}};
        add_product<f16>(sum.values, selection, pairs.at);
        return sum;
    }

    // The sum over the selected tokens, for a selection whose rows are all equal. Even lanes get that of channel `lane
    // / 4`, and odd lanes that of the channel 8 higher.
    __device__ float total(const Operand& selection) const {
        float four[4] = {};
        const u32 transposed[] = {pairs.at[0], pairs.at[2], pairs.at[1], pairs.at[3]};
        add_narrow_product<f16>(four, transposed, selection.pairs[0], selection.pairs[2]);
        return lane_index() % 2 ? four[2] : four[0];
    }
};

template <bool kKkt>
struct Anchored {
    BlockSum scores, kkt;           // garbage where the column's token is later than the row's
    BlockSum q_squares, k_squares;  // on the diagonal

    // Adds 16 channels. `q` and `k` hold values of T, `through` is the logarithm of the lifted E, and
    // `total` the decay of all 16 tokens. The q and k returned are lifted, and right in every row.
    template <class T, class Total>
    __device__ DecayedBlock add(const Operand& q, const Operand& k, const BlockSum& through, Total total) {
        float decay[8], earlier[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            decay[i] = ptx::exp2(through(i));
            earlier[i] = k.at<T>(i) * ptx::exp2(-through(i));
        }
        const DecayedBlock block = {Operand::of([&](int i) { return q.at<T>(i) * decay[i]; }),
                                    Operand::of([&](int i) { return k.at<T>(i) * decay[i]; }),
                                    Operand::of([&](int i) { return earlier[i] * (kLift * total(i)); }), total.four};
        const RightOperand right = RightOperand::of(Operand::of([&](int i) { return earlier[i]; }));
        scores.add(block.q, right);
        if constexpr (kKkt) kkt.add(block.k, right);
        add_product<T>(q_squares.values, q, RightOperand::of(q).pairs);
        add_product<T>(k_squares.values, k, RightOperand::of(k).pairs);
        return block;
    }
};
