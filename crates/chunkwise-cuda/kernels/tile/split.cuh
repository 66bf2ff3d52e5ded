// Blocks that are split into a high and a low bf16 part, which keeps 16 bits and all of f32's range. Their "quick"
// form is a single f16 part, for values that are known to be of moderate size.
#pragma once
#include "tile/block.cuh"

// A block as the sum of two bf16 blocks. In the quick form, `low` is the whole block in f16 instead.
struct SplitOperand {
    Operand high, low;

    template <class Value>
    __device__ static SplitOperand of(Value value) {
        const Operand high = Operand::of(value);
        return {high, Operand::of([&](int i) { return value(i) - high.at(i); })};
    }
};

// A split block in shared memory, in the order in which lanes address it.
struct StoredBlock {
    Vec128 high[kWarpSize], low[kWarpSize];

    // The quick form has no use for the high part.
    __device__ void store(const SplitOperand& block, bool quick = false, int lane = lane_index()) {
        if (!quick) store_quarters<ptx::Orientation::kAsStored>(&high[lane], block.high.pairs);
        store_quarters<ptx::Orientation::kAsStored>(&low[lane], block.low.pairs);
    }

    // kAsStored gives a left operand, and kTransposed a right one.
    template <ptx::Orientation kOrientation>
    __device__ SplitOperand load(bool quick = false, int lane = lane_index()) const {
        SplitOperand block = {};
        if (!quick) ptx::load_matrices<kOrientation>(block.high.pairs, &high[lane]);
        ptx::load_matrices<kOrientation>(block.low.pairs, &low[lane]);
        return block;
    }
};

// A lane's part of an operand, from the vector in which it was stored.
__device__ inline Operand operand_of(Vec128 words) { return {{words.at[0], words.at[1], words.at[2], words.at[3]}}; }

// A split block in which each lane has its part of a right operand that is summed down the block's rows.
struct RightBlock {
    Vec128 high[kWarpSize], low[kWarpSize];

    __device__ void store(const SplitOperand& block, bool with_low_part) {
        const int lane = lane_index();
        high[lane] = transposed(block.high);
        if (with_low_part) low[lane] = transposed(block.low);
    }

private:
    __device__ static Vec128 transposed(const Operand& block) {
        Vec128 quarters;
#pragma unroll
        for (int i = 0; i < 4; ++i) quarters.at[i] = ptx::transpose_matrix(block.pairs[i]);
        return quarters;
    }
};

// Adds `left right` to a block of sums.
__device__ inline void add_split_product(BlockSum& sum, const SplitOperand& left, const SplitOperand& right) {
    sum.add(left.high, right.high);
    sum.add(left.high, right.low);
    sum.add(left.low, right.high);
}
