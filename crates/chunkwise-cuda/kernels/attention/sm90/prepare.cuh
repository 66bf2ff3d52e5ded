// What the key and the query warpgroup share. They do all of a chunk's work that does not depend on the state.
//
// The products use q and k as loaded. Their norms, beta and the decay are applied afterwards, as factors on the rows
// and columns of the 64 x 64 results. Warp w holds the w-th row of 16 x 16 blocks of a result.
#pragma once
#include "attention/sm90/copies.cuh"

struct PrepareWarpgroup {
    const Params& params;
    Stage stage;
    int warp;  // within the warpgroup

    // The number is hidden from the optimiser, which would otherwise keep every address derived from it in a register.
    __device__ PrepareWarpgroup(const Params& params, u32 number)
        : params(params), stage(Stage::of(ptx::opaque(number))), warp(warp_index() % kWarpgroupWarps) {}

    // Runs `task` in one elected thread of warp `task_warp`. The same thread is elected every time.
    template <class Task>
    __device__ void run_elected(int task_warp, Task task) const {
        if (warp != task_warp) return;
        if (ptx::elect_one()) task(Copies{params});
        __syncwarp();
    }

    __device__ bool needs_cleaning() const { return stage.chunk().extent.inputs < kChunkLen || kSame<Input, f16>; }

    // Zeroes the rows that TMA read past the sequence's end, since 0 x NaN is NaN. It also converts f16 to bf16,
    // because both operands of a `wgmma` have one type and the state can exceed the range of f16.
    __device__ void clean(KeyTile& tile, int barrier) const {
        const int inputs = stage.chunk().extent.inputs;
        constexpr int kVecsPerRow = kSubtileColumns / 8;
        auto* vecs = reinterpret_cast<Vector<u32, 4>*>(&tile);
#pragma unroll 4
        for (u32 i = kWarpSize * warp + lane_index(); i < sizeof(KeyTile) / 16; i += kWarpgroupSize) {
            if (int(i / kVecsPerRow % kChunkLen) >= inputs) {
                vecs[i] = {};
            } else if constexpr (kSame<Input, f16>) {
                Vector<u32, 4> vec = vecs[i];
#pragma unroll
                for (u32& pair : vec.at) pair = ptx::pack<bf16>(ptx::first_of<f16>(pair), ptx::second_of<f16>(pair));
                vecs[i] = vec;
            }
        }
        ptx::async_proxy_fence();
        ptx::named_barrier_sync(barrier, kWarpgroupSize);
    }

    __device__ bool inverts_quickly() const { return params.problem.normalize && !stage.keys().beta_above_one; }

    // Lanes l and l + 16 both handle the warp's l-th token.
    __device__ int token() const { return kBlock * warp + lane_index() % kBlock; }

    __device__ float norm_of(float squares, int token) const {
        return token < stage.chunk().extent.inputs ? params.problem.norm_factor(squares) : 0.0f;
    }

    // The sum of squares of the row of this lane's token. It uses no tensor cores, where it would queue behind the
    // other products. Runs of four are summed in bf16, whose errors average out well below the output's own rounding.
    __device__ float squares(KeyTile& tile) const {
        if (!params.problem.normalize) return 0.0f;
        const int row = token(), first = lane_index() / kBlock * kSubtileColumns;
        float sums[2] = {};
#pragma unroll 4
        for (int column = 0; column < kSubtileColumns; column += 8) {
            const auto vec = *reinterpret_cast<const Vector<u32, 4>*>(tile.at(row, first + column));
            u32 pair = 0;
#pragma unroll
            for (int i = 0; i < 4; ++i) pair = ptx::fma_pairs<bf16>(vec.at[i], vec.at[i], pair);
            sums[0] += ptx::first_of<bf16>(pair);
            sums[1] += ptx::second_of<bf16>(pair);
        }
        const float half = sums[0] + sums[1];
        return half + __shfl_xor_sync(kFullWarp, half, kBlock);
    }

    // Multiplies each sum by its row's factor, its column's beta and norm, and the decay from column to row. It calls
    // `use(block, values)` for the blocks up to the diagonal one, whose values above the diagonal are garbage.
    template <class Use>
    __device__ void weigh(const ChunkSums& sums, const float (&row_factors)[2], Use use) const {
        KeyResults& keys = stage.keys();
        const int top = kBlock * warp + row_in_block(0);
        const float to[] = {keys.log2_decay[top], keys.log2_decay[top + 8]};
#pragma unroll
        for (int block = 0; block < kChunkBlocks; ++block) {
            if (block > warp) break;
            const auto from = keys.log2_decay.of_block(block), beta = keys.beta.of_block(block);
            const auto norm = keys.k_norm.of_block(block);
            BlockSum values;
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const float factored = sums(block, i) * row_factors[i / 2 % 2] * (beta(i) * norm(i));
                values.values[i] = factored * ptx::exp2(to[i / 2 % 2] - from(i));
            }
            use(block, values);
        }
    }
};
