// A warpgroup's tile of the value columns of a state, or of its gradient, in registers. All matrices are transposed,
// with value columns down the rows, so each product takes its left operand from the previous one's accumulators.
#pragma once
#include "attention/backward/common/tile.cuh"

struct State {
    TileSums tiles[kKeyTiles];

    __device__ void pin() {
#pragma unroll
        for (TileSums& tile : tiles) tile.pin();
    }

    // Starts adding `left x right`.
    __device__ void add(const TileOperand& left, Tile* right) {
#pragma unroll
        for (int tile = 0; tile < kKeyTiles; ++tile) tiles[tile].add<Major::kOuter>(left, right[tile]);
    }

    // Multiplies by `factor(block of channels, i)`.
    template <class Factor>
    __device__ void decay(Factor factor) {
#pragma unroll
        for (int tile = 0; tile < kKeyTiles; ++tile) {
            tiles[tile].for_each(
                [&](float& value, int block, int i) { value *= factor(kTileBlocks * tile + block, i); });
        }
    }

    // Calls `use(value, element)` for each value that the tensor has.
    template <class Use>
    __device__ void for_each(const Problem& problem, const Tensor<4>& tensor, i64 sequence, int head, int value_tile,
                             Use use) {
        if (!tensor.present()) return;
        const int column = kTileColumns * value_tile + kBlock * warp_in_group();
        // The loop stays rolled to keep the code short. Registers cannot be indexed at run time, so each iteration
        // rotates the array by one tile.
#pragma unroll 1
        for (int first = 0; first < kKeyTiles * kTileColumns; first += kTileColumns) {
            const Window window = {tensor.offset(sequence, head, first, column), tensor.stride[3], tensor.stride[2],
                                   problem.value_dim - column, problem.key_dim - first};
            TileSums tile = tiles[0];
            window.for_each(tensor, tile.values, use);
#pragma unroll
            for (int i = 1; i < kKeyTiles; ++i) tiles[i - 1] = tiles[i];
            tiles[kKeyTiles - 1] = tile;
        }
    }

    __device__ void load(const Problem& problem, const Tensor<4>& tensor, i64 sequence, int head, int value_tile) {
        for_each(problem, tensor, sequence, head, value_tile,
                 [](float& value, auto* element) { value = ptx::to_float(*element); });
    }

    __device__ void store(const Problem& problem, const Tensor<4>& tensor, i64 sequence, int head, int value_tile) {
        for_each(problem, tensor, sequence, head, value_tile,
                 [](float value, auto* element) { store_rounded(element, value); });
    }
};

// Turns the products k S into the residuals v - (D k) S.
__device__ inline void add_values(TileSums& sums, const TileOperand& values, const ScanFactors& factors) {
    sums.for_each([&](float& sum, int block, int i) {
        sum = fmaf(sum, factors.k_read.of_block(block)(i), values.blocks[block].at(i));
    });
}

__device__ inline TileOperand weighted(TileSums& sums, const TokenFactors& weights) {
    return TileOperand::of([&](int block, int i) { return sums(block, i) * weights.of_block(block)(i); });
}

// Multiplies by T, summing along its kMajor axis. T is stored without its unit diagonal: that term is the unrounded
// value that the accumulators already hold.
template <Major kMajor>
__device__ inline void solve(TileSums& sums, Tile& t, Tile& t_low, bool beta_above_one) {
    const TileOperand high = sums.rounded();
    if (beta_above_one) {
        // Where beta is above 1, the recurrence hardly damps rounding errors. So add the cross terms with the low bf16
        // parts of both operands.
        const TileOperand low = sums.low_part(high);
        begin_products(sums);
        sums.add<kMajor>(low, t);
        sums.add<kMajor>(high, t_low);
        commit_products();
        finish_products(sums);
    }
    begin_products(sums);
    sums.add<kMajor>(high, t);
    commit_products();
    finish_products(sums);
}
