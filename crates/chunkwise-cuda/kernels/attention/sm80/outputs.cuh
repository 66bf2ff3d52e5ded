// A state warp's outputs where a token has several updates. At most 8 of a chunk's 16 then have a query, so these are
// gathered as they are loaded, and take half the products.
#pragma once
#include "attention/sm80/layout.cuh"

class GatheredOutputs {
public:
    __device__ explicit GatheredOutputs(Stage& stage)
        : stage_(stage), first_(kUpdates - 1 - u32(stage.chunk.token) % kUpdates) {}

    // Adds the product of the queries with a block of the state. The blocks must come in order.
    __device__ void read(int part, int block, const Operand& state) {
        if (part == 0 && block % 2 == 0) {
            const auto* row = key_block(stage_.q, block).at(row_of(update(lane_index() % 8)), lane_index() / 8 * 8);
            ptx::load_matrices<ptx::Orientation::kAsStored>(queries_, row);
        }
        add_narrow_product<Input>(sums_[part], state.pairs, queries_[block % 2 * 2], queries_[block % 2 * 2 + 1]);
    }

    // Weights that product, and adds the chunk's own updates.
    __device__ void add(int part, const Operand& residual) {
        const int lane = lane_index(), own = update(lane % 8);
        const StoredBlock& scores = stage_.scores.inverse;
        u32 pairs[4];
        ptx::load_matrices<ptx::Orientation::kAsStored>(
            pairs, (lane < 16 ? scores.high : scores.low) + (own / 2 + own % 2 * kBlock + lane / 8 % 2 * 8));
#pragma unroll
        for (int i = 0; i < 4; ++i) sums_[part][i] *= stage_.q_read[row_of(update(column_in_block(i % 2)))];
        add_narrow_product<Input>(sums_[part], residual.pairs, pairs[0], pairs[1]);
        add_narrow_product<Input>(sums_[part], residual.pairs, pairs[2], pairs[3]);
    }

    // `column` is the warp's first within the slice.
    __device__ void store(const Problem& problem, int column, int outputs) const {
        const Tensor<4>& out = problem.out;
        const int token = column_in_block(0), top = column + row_in_block(0);
        const int columns = problem.value_dim - stage_.chunk.column;
        if (outputs == 0) return;
        const Chunk& chunk = stage_.chunk;
        const i64 start = out.offset(chunk.row, u32(chunk.token) / kUpdates + token, chunk.head, chunk.column + top);
        out.visit(start, [&](auto* first) {
#pragma unroll
            for (int i = 0; i < 4 * kParts; ++i) {
                if (first_ + kUpdates * (token + i % 2) < outputs && top + i / 2 * 8 < columns)
                    store_rounded(first + out.offset(0, i % 2, 0, i / 2 * 8), sums_[i / 4][i % 4]);
            }
        });
    }

private:
    // The place in the chunk of that token's last update. Any other stands in for one past the chunk's end.
    __device__ int update(int token) const { return smaller(first_ + kUpdates * token, kChunkLen - 1); }

    Stage& stage_;
    int first_;
    u32 queries_[4];
    float sums_[kParts][4] = {};
};
