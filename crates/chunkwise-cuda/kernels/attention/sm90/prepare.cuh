// What the key, query and support warpgroups share. They do all of a chunk's work that does not depend on the state.
//
// The products use q and k as loaded. Their norms, beta and the decay are applied afterwards, as factors on the rows
// and columns of the 64 x 64 results. Warp w holds the w-th row of 16 x 16 blocks of a result.
#pragma once
#include "attention/sm90/copies.cuh"

// In a summary, the support warpgroup inverts N's diagonal blocks from this one on. Their key warps finish last.
constexpr int kFirstLateBlock = 2;

struct PrepareWarpgroup {
    const Params& params;
    Stage stage;
    int warp;  // within the warpgroup

    __device__ PrepareWarpgroup(const Params& params, int warp) : params(params), stage(Stage::of(0)), warp(warp) {}

    // Runs `task` in one elected thread of warp `task_warp`. The same thread is elected every time.
    template <class Task>
    __device__ void run_elected(int task_warp, Task task) const {
        if (warp != task_warp) return;
        if (ptx::elect_one()) task(Copies{params});
        __syncwarp();
    }

    __device__ bool needs_cleaning() const { return stage.chunk().extent.inputs < kChunkLen; }

    // Zeroes the rows that TMA read past the sequence's end, since 0 x NaN is NaN.
    __device__ void clean(KeyTile& tile, int barrier) const {
        const int inputs = stage.chunk().extent.inputs;
        constexpr int kVecsPerRow = kSubtileColumns / 8;
        auto* vecs = reinterpret_cast<Vector<u32, 4>*>(&tile);
#pragma unroll 4
        for (u32 i = kWarpSize * warp + lane_index(); i < sizeof(KeyTile) / 16; i += kWarpgroupSize) {
            if (int(i / kVecsPerRow % kChunkLen) >= inputs) vecs[i] = {};
        }
        ptx::async_proxy_fence();
        ptx::named_barrier_sync(barrier, kWarpgroupSize);
    }

    __device__ bool inverts_quickly() const {
        return !kScaled & params.problem.normalize & !stage.keys().beta_above_one;
    }

    // The sums of squares of this lane's two rows.
    struct Squares {
        float rows[2];
    };

    // The norm of this lane's top (0) or bottom (1) row, or 0 past the chunk's end.
    __device__ float norm_of(const Squares& squares, int half) const {
        const int left = stage.chunk().extent.inputs - kBlock * warp - 8 * half;
        const float norm = ptx::reciprocal_sqrt(squares.rows[half] + params.problem.norm_eps);
        return chosen(row_in_block(0) < left, chosen(params.problem.normalize, norm, 1.0f), 0.0f);
    }

    // This uses no tensor cores, where it would queue behind the other
    // products. Runs of four bf16 are summed in bf16, whose errors average out well below the output's own rounding.
    __device__ Squares squares_of(KeyTile& tile) const {
        if (!params.problem.normalize) return {};
        // Each of a row's four lanes takes two neighbouring vectors of a subtile, which avoids bank conflicts.
        const u32 first = u32(tile.at(kBlock * warp + row_in_block(0), lane_index() % 4 * 16) - tile.at(0, 0));
        Squares squares = {};
#pragma unroll 2
        for (u32 part = 0; part < 4; ++part) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const auto vec =
                    *reinterpret_cast<const Vector<u32, 4>*>(tile.subtile[part / 2][8 * half] + (first ^ part % 2 * 8));
                if constexpr (kScaled) {
#pragma unroll
                    for (u32 pair : vec.at) {
                        const float first = ptx::first_of<f16>(pair), second = ptx::second_of<f16>(pair);
                        squares.rows[half] = fmaf(first, first, fmaf(second, second, squares.rows[half]));
                    }
                } else {
                    u32 pair = 0;
#pragma unroll
                    for (int i = 0; i < 4; ++i) pair = ptx::fma_pairs<bf16>(vec.at[i], vec.at[i], pair);
                    squares.rows[half] += ptx::first_of<bf16>(pair) + ptx::second_of<bf16>(pair);
                }
            }
        }
        return {{sum_lanes<1, 4>(squares.rows[0]), sum_lanes<1, 4>(squares.rows[1])}};
    }

    // Multiplies each sum by its row's factor, its column's beta and norm, and the decay from column to row. It calls
    // `use(block, values)` for the blocks left of the diagonal, and returns the diagonal one, whose values above the
    // diagonal are garbage.
    template <class Use>
    __device__ BlockSum weigh(const ChunkSums& sums, const float (&row_factors)[2], Use use) const {
        BlockSum values;
        KeyResults& keys = stage.keys();
        const float to[] = {keys.log2_decay.of_row(warp, 0), keys.log2_decay.of_row(warp, 1)};
#pragma unroll
        for (int block = 0; block < kChunkBlocks; ++block) {
            const auto from = keys.log2_decay.of_block(block), beta = keys.beta.of_block(block);
            const auto norm = keys.k_norm.of_block(block);
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const float factored = sums(block, i) * row_factors[i / 2 % 2] * (beta(i) * norm(i));
                values.values[i] = factored * ptx::exp2(to[i / 2 % 2] - from(i));
            }
            if (block == warp || block == kChunkBlocks - 1) break;
            use(block, values);
        }
        return values;
    }

    using Reader = GateReader<kChunkLen>;

    __device__ static Reader fetch_gate(const Tensor<4>& gate, Stage of) {
        const Chunk& chunk = of.chunk();
        Reader reader;
        reader.fetch(gate, chunk.row, chunk.token, chunk.head, chunk.extent.inputs);
        return reader;
    }

    __device__ void store_decays(const Reader& reader) const {
        const Chunk& chunk = stage.chunk();
        store_pair(stage.keys().log2_decay, reader.log2_decays(params.problem.gates, chunk.gate, chunk.extent.inputs));
    }

    __device__ static void store_pair(TokenFactors& target, Reader::Values values) {
        const u32 lane = lane_index();
        reinterpret_cast<Reader::Values*>(&target)[lane & 24 | lane % 4 * 2 | lane / 4 % 2] = values;
    }

    // Zeroes a row of blocks of T and A right of the diagonal, in each stage. Nothing writes there later.
    __device__ static void clear_above_diagonals(int row) {
#pragma unroll 1
        for (int i = 2 * (row + 1); i < 2 * kChunkBlocks; ++i) {
            const Stage own = Stage::of(i % 2);
            RowOfBlocks(own.t_high(), row).store(i / 2, {});
            RowOfBlocks(own.t_low(), row).store(i / 2, {});
            if constexpr (kOutputs) RowOfBlocks(own.a(), row).store(i / 2, {});
        }
    }

    __device__ void store_row_of_t(int row) const {
        KeyResults& keys = stage.keys();
        const RowOfBlocks high(stage.t_high(), row);
        const auto store_high = [&](int column, const SplitOperand& block) { high.store(column, block.high); };
        if (__builtin_expect(inverts_quickly(), true))
            return invert_row<true>(row, keys.diagonal, keys.below, store_high);
        const bool beta_above_one = stage.keys().beta_above_one;
        invert_row(row, keys.diagonal, keys.below, [&](int column, SplitOperand block) {
            if constexpr (kScaled) {
                const auto value = [parts = block](int i) { return parts.high.at(i) + parts.low.at(i); };
                block.high = Operand::of<f16>(value);
                block.low = Operand::of<f16>([&](int i) { return value(i) - block.high.at<f16>(i); });
            }
            store_high(column, block);
            if (beta_above_one) block.low.store(stage.t_low(), kBlock * row, kBlock * column);
        });
    }

    // Waits until the state warps release the chunk before the last, whose stages this chunk and later ones take.
    __device__ void wait_for_stages() const {
        if (stage.number >= 2) stage.shifted(-2).wait(stage.shared.released);
    }

    __device__ void publish() const {
        ptx::async_proxy_fence();
        ptx::mbarrier_arrive(stage.in(stage.shared.prepared));
    }
};
