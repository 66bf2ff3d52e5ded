// The query warpgroup's work where a token has several updates. Row t of q then belongs to the t-th token that ends in
// the chunk, and its columns of A reach up to that token's last update.
#pragma once
#include "attention/sm90/prepare.cuh"
#include "ptx/global.cuh"

// Stores a warp's rows of A, and their factors. `norms` include the scale.
__device__ inline void store_token_scores(Stage stage, const ChunkSums& sums, RowPair norms, int warp, int lane) {
    if (warp >= kQueryBlocks) return;
    ChunkGates& gates = stage.gates();
    const int first = kUpdates - 1 - u32(stage.chunk().token) % kUpdates;
    int updates[2];
    RowPair through;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        updates[half] = smaller(first + kUpdates * (kBlock * warp + row_in_block(2 * half, lane)), kChunkLen - 1);
        through.at[half] = gates.log2_decay[updates[half]];
        if (lane % 4 == 0)
            stage.factors().q_read.of_row(warp, half, lane) = norms.at[half] * ptx::exp2(through.at[half]);
    }
    const RowOfBlocks scores(stage.a(), warp, lane);
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
        const auto from = gates.log2_decay.of_block(block, lane), write = stage.keys().write.of_block(block, lane);
        scores.store(block, Operand::of<Input>([&](int i) {
                         const float score = sums(block, i) * norms(i) * write(i) * ptx::exp2(through(i) - from(i));
                         return chosen(kBlock * block + column_in_block(i, lane) <= updates[i / 2 % 2], score, 0.0f);
                     }));
    }
}

// One warp stores a chunk's output from shared memory. TMA cannot, because the number of rows varies.
__device__ inline void store_token_outputs(const Problem& problem, Stage stage, int lane) {
    const Chunk chunk = stage.chunk();
    const Tensor<4>& out = problem.out;
    const int tokens = tokens_in(chunk, chunk.extent.outputs), top = lane / 8;
    const int end = smaller(problem.value_dim - chunk.column, kSliceColumns >> chunk.extent.is_half);
    Input* first = out.at<Input>(out.offset(chunk.row, u32(chunk.token) / kUpdates + top, chunk.head) + chunk.column);
#pragma unroll 1
    for (int column = lane % 8 * 8; column < end; column += kSubtileColumns) {
        constexpr int kPasses = ceil_div(ceil_div(kChunkLen, kUpdates), 4);
        Vec128 rows[kPasses];
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass)
            rows[pass] = *reinterpret_cast<Vec128*>(stage.values().at(top + 4 * pass, column));
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass)
            ptx::store_global(first + 4 * pass * out.stride[1] + column, rows[pass].at, top + 4 * pass < tokens);
    }
    ptx::async_proxy_fence();
    __syncwarp();
}
