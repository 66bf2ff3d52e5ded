// What the key, query and spare warpgroups share. They do all of a chunk's work that does not depend on the state.
//
// The products use q and k as loaded. Their norms, beta and the decay are applied afterwards, as factors on the rows
// and columns of the 64 x 64 results. Warp w holds the w-th row of 16 x 16 blocks of a result.
//
// While `wgmma`s run, a shared-memory load, a shuffle or a test of a barrier takes 100 cycles or more. So loads are
// issued together and early, and few of them depend on each other.
#pragma once
#include "attention/sm90/copies.cuh"

// One number for each of a lane's two rows.
struct RowPair {
    float at[2];

    __device__ static RowPair of(TokenFactors& factors, int warp, int lane) {
        return {{factors.of_row(warp, 0, lane), factors.of_row(warp, 1, lane)}};
    }

    __device__ RowPair negated() const { return {{-at[0], -at[1]}}; }

    // That of value `i` of the lane's eight.
    __device__ float operator()(int i) const { return at[i / 2 % 2]; }
};

// The factors on the products of a warp's rows with k: the column's beta and norm, and the decay from column to row.
// Left of the diagonal, that decay is cut at the end of the column's block, into one factor of the column and one of
// the row. Neither is above 1.
class PairWeights {
public:
    __device__ PairWeights(ChunkGates& gates, int warp, int lane)
        : gates_(gates), warp_(warp), lane_(lane), through_(RowPair::of(gates.log2_decay, warp, lane)) {}

    // The base-2 log-decay from the chunk's start through this lane's rows.
    __device__ RowPair through() const { return through_; }

    // The weighted block on the diagonal. Its values above the diagonal are garbage.
    __device__ BlockSum on_diagonal(const BlockSum& sums, RowPair rows, const KeyResults& keys) const {
        const auto from = gates_.log2_decay.of_block(warp_, lane_), write = keys.write.of_block(warp_, lane_);
        BlockSum block;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            if (i / 2 != 2) block.values[i] = sums(i) * rows(i) * write(i) * ptx::exp2(through_(i) - from(i));
        }
        return block;
    }

    // A weighted block, which is garbage unless it is left of the diagonal.
    __device__ BlockSum off_diagonal(const ChunkSums& sums, int column, RowPair rows, const KeyResults& keys) const {
        const auto write = keys.decayed_write.of_block(column, lane_);
#pragma unroll
        for (int half = 0; half < 2; ++half)
            rows.at[half] *= ptx::exp2(through_.at[half] - gates_.block_ends.at[column]);
        BlockSum block;
#pragma unroll
        for (int i = 0; i < 8; ++i) block.values[i] = sums(column, i) * write(i) * rows(i);
        return block;
    }

    // Calls `store(column, round(block))` for the blocks left of the diagonal. A warp that has any computes all, so
    // that no branch separates their loads.
    template <class Round, class Store>
    __device__ void store_left(const ChunkSums& sums, RowPair rows, const KeyResults& keys, Round round,
                               Store store) const {
        if (warp_ == 0) return;
        Operand blocks[kChunkBlocks - 1];
#pragma unroll
        for (int column = 0; column < kChunkBlocks - 1; ++column) {
            blocks[column] = round(off_diagonal(sums, column, rows, keys));
            ptx::pin(blocks[column].pairs);
        }
#pragma unroll
        for (int column = 0; column < kChunkBlocks - 1; ++column) {
            if (column < warp_) store(column, blocks[column]);
        }
    }

private:
    ChunkGates& gates_;
    int warp_, lane_;
    RowPair through_;
};

struct PrepareWarpgroup {
    const Params& params;
    Stage stage = Stage::first();
    int warp;  // within the warpgroup

    __device__ PrepareWarpgroup(const Params& params, int warp) : params(params), warp(warp) {}

    // Called once a chunk, it keeps ptxas from holding all that follows from `warp` in registers across the loop.
    __device__ void renew_index() { warp = u32(warp_index()) % kWarpgroupWarps; }

    // Runs `task` in one thread of this warp. The same thread is elected every time.
    template <class Task>
    __device__ static void run_elected(Task task) {
        if (ptx::elect_one()) task();
        __syncwarp();
    }

    // Calls `prepare(inputs)` for each chunk, which returns the next one's `inputs`, and then `look_ahead(true)`.
    // Before a chunk that is not whole it calls `clean(inputs)`. That is outside the inner loop, where a jump over it
    // would miss the instruction cache. The `lead` chunks before the first get only `look_ahead(false)`, whose code
    // exists once.
    template <class Clean, class Prepare, class LookAhead>
    __device__ void for_each_chunk(int lead, Clean clean, Prepare prepare, LookAhead look_ahead) {
        stage.number = -lead;
#pragma unroll 1
        for (;;) {
            const bool is_real = ptx::opaque(stage.number) < u32(-lead);
            int inputs = 0;
            if (is_real) {
                stage.wait_for_start(kScheduleLead - 1);
                if (!stage.chunk().extent.exists) return;
                inputs = stage.chunk().extent.inputs;
                if (inputs < kChunkLen) clean(inputs);
            }
            do {
                if (is_real) inputs = prepare(inputs);
                look_ahead(is_real);
                ++stage.number;
            } while (inputs == kChunkLen);
        }
    }

    // Zeroes the rows that TMA read past the sequence's end, since 0 x NaN is NaN. A barrier of the warpgroup must
    // follow.
    __device__ void clear_rows(KeyTile& tile, int inputs) const {
        constexpr int kVecsPerRow = kSubtileColumns / 8;
        auto* vecs = reinterpret_cast<Vec128*>(&tile);
#pragma unroll 4
        for (u32 i = kWarpSize * warp + lane_index(); i < sizeof(KeyTile) / 16; i += kWarpgroupSize) {
            if (int(i / kVecsPerRow % kChunkLen) >= inputs) vecs[i] = {};
        }
        ptx::async_proxy_fence();
    }

    // The query warpgroup corrects the rows from a long key on. A summary has no warps for that. If the optimiser
    // sees the flag, it puts the rare form's instructions in the middle of the usual ones.
    __device__ bool inverts_quickly(bool beta_above_one) const {
        return !kScaled && (kOutputs || kNormalize) && ptx::opaque(u32(!beta_above_one)) != 0;
    }

    // Stores this warp's blocks of N left of the diagonal, and the inverse of the one on it, in two parts each. `sums`
    // is K K^T, and `own` its block on the diagonal.
    __device__ void store_split_system(const ChunkSums& sums, const BlockSum& own, int lane) const {
        KeyResults& keys = stage.keys();
        const PairWeights weights(stage.gates(), warp, lane);
        const RowPair rows = RowPair::of(keys.k_norm, warp, lane).negated();
        keys.diagonal[warp].set(weights.on_diagonal(own, rows, keys));
#pragma unroll
        for (int column = 0; column < kChunkBlocks - 1; ++column) {
            if (column < warp)
                keys.below.at(warp, column)
                    .store(SplitOperand::of(weights.off_diagonal(sums, column, rows, keys)), false, lane);
        }
        keys.diagonal[warp].invert();
    }

    // The norms of this lane's rows, or 0 past the chunk's end.
    __device__ RowPair norms_of(RowPair squares, int inputs, int lane) const {
        RowPair norms;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float norm = ptx::reciprocal_sqrt(squares.at[half] + params.problem.norm_eps);
            const bool exists = row_in_block(0, lane) < inputs - kBlock * warp - 8 * half;
            norms.at[half] = chosen(exists, kNormalize ? norm : 1.0f, 0.0f);
        }
        return norms;
    }

    // The sums of squares of this lane's rows. Runs of four bf16 are summed in bf16, whose errors average out well
    // below the output's own rounding. This uses no tensor cores, where it would queue behind the other products.
    __device__ RowPair squares_of(KeyTile& tile, u32 lane) const {
        if (!kNormalize) return {};
        // Each of a row's four lanes takes two neighbouring vectors of a subtile, which avoids bank conflicts.
        const u32 first =
            ptx::shared_address(tile.subtile[0][kBlock * warp]) + lane / 4 * 128 + (lane % 4 * 2 ^ lane / 4) * 16;
        float sums[2][2] = {};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const u32 address = (first ^ i / 2 % 2 * 16) + i / 4 * KeyTile::kSubtileBytes + i % 2 * 8 * 128;
            const auto vec = ptx::at_shared_address<Vec128>(address);
            auto& [left, right] = sums[i % 2];
            u32 run = 0;
#pragma unroll
            for (u32 pair : vec.at) {
                if constexpr (kScaled) {
                    left = fmaf(ptx::first_of<f16>(pair), ptx::first_of<f16>(pair), left);
                    right = fmaf(ptx::second_of<f16>(pair), ptx::second_of<f16>(pair), right);
                } else {
                    run = ptx::fma_pairs<bf16>(pair, pair, run);
                }
            }
            if constexpr (!kScaled) left += ptx::first_of<bf16>(run), right += ptx::second_of<bf16>(run);
        }
        // No shuffle waits for another.
        RowPair squares;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float own = sums[half][0] + sums[half][1];
            const auto other = [&](int distance) { return __shfl_xor_sync(kFullWarp, own, distance); };
            squares.at[half] = (own + other(1)) + (other(2) + other(3));
        }
        return squares;
    }

    // Stores the sums of squares of a chunk's queries, in place of the query warpgroup.
    __device__ void sum_squares(Stage of) const {
        const int lane = lane_index();
        of.wait(of.shared.queries_loaded);
        const RowPair squares = squares_of(of.q(), lane);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if (lane % 4 == 0) of.in(of.shared.q_squares).of_row(warp, half, lane) = squares.at[half];
        }
    }

    // Zeroes a row of blocks of T and A right of the diagonal, in one stage. Nothing writes there later.
    __device__ static void clear_above_diagonal(Stage of, int row) {
#pragma unroll 1
        for (int column = row + 1; column < kChunkBlocks; ++column) {
            RowOfBlocks(of.t_high(), row).store(column, {});
            RowOfBlocks(of.t_low(), row).store(column, {});
            if constexpr (kOutputs && kUpdates == 1) RowOfBlocks(of.a(), row).store(column, {});
        }
    }

    __device__ void store_row_of_t(int row, bool beta_above_one, int lane) const {
        KeyResults& keys = stage.keys();
        const RowOfBlocks high(stage.t_high(), row, lane);
        if (__builtin_expect(inverts_quickly(beta_above_one), true)) {
            return invert_row_quickly(row, keys.diagonal, keys.below, lane,
                                      [&](int column, const Operand& block) { high.store(column, block); });
        }
        invert_row(row, keys.diagonal, keys.below, lane, [&](int column, SplitOperand block) {
            if constexpr (kScaled) {
                const auto value = [parts = block](int i) { return parts.high.at(i) + parts.low.at(i); };
                block.high = Operand::of<f16>(value);
                block.low = Operand::of<f16>([&](int i) { return value(i) - block.high.at<f16>(i); });
            }
            high.store(column, block.high);
            if (beta_above_one) RowOfBlocks(stage.t_low(), row, lane).store(column, block.low);
        });
    }

    __device__ void publish() const {
        ptx::async_proxy_fence();
        ptx::mbarrier_arrive(stage.in(stage.shared.prepared));
    }
};
