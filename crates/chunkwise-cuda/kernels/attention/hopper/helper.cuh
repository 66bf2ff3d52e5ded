// A helper warpgroup: all of a chunk's work that does not depend on the state.
//
// Products take the raw q and k. Their norms, beta and the decay are factors on the rows and columns
// of the 64 x 64 results, of which warp w holds the w-th row of blocks.
#pragma once
#include "attention/hopper/control.cuh"

using PairSums = float[8 * kChunkBlocks];

struct Helper {
    const Params& params;
    Station station;
    int index;  // of the station
    int warp;   // within the warpgroup

    // Works out which helper this thread is. Doing so afresh spares the registers that addresses would wait in.
    __device__ static Helper at(const Params& params, u32 turn) {
        Shared& shared = ptx::shared_memory<Shared>();
        const u32 number = warp_index() - kStateWarps;
        const int index = number / kChunkBlocks % kStations;
        return {params, {shared.tiles[index], shared.notes[index], turn}, index, int(number % kChunkBlocks)};
    }

    __device__ void sync() const { ptx::named_barrier_sync(1 + index, kWarpgroupSize); }

    __device__ void wait_for_release() const {
        if (station.turn > 0) ptx::mbarrier_wait(station.notes.released, (station.turn - 1) % 2);
    }

    // Zeroes the rows that TMA read past the sequence's end, since 0 x NaN is NaN. Turns f16 into
    // bf16, because both operands of a product have one type and the state can outgrow f16.
    __device__ void clean(KeyTile& tile, int inputs) const {
        constexpr int kPiecesPerRow = kPanelColumns / 8;
        auto* pieces = reinterpret_cast<Vector<u32, 4>*>(&tile);
#pragma unroll 4
        for (u32 i = kWarpSize * warp + lane_index(); i < sizeof(KeyTile) / 16; i += kWarpgroupSize) {
            if (int(i / kPiecesPerRow % kChunkLen) >= inputs) {
                pieces[i] = {};
            } else if constexpr (kSame<Input, f16>) {
                Vector<u32, 4> piece = pieces[i];
#pragma unroll
                for (u32& pair : piece.at) pair = ptx::pack<bf16>(ptx::first_of<f16>(pair), ptx::second_of<f16>(pair));
                pieces[i] = piece;
            }
        }
    }

    // Starts `sums = left k^T`.
    __device__ void start_product(PairSums& sums, const KeyTile& left) const {
        using ptx::Major;
        ptx::wgmma_fence();
#pragma unroll
        for (int block = 0; block < kKeyBlocks; ++block) {
            ptx::wgmma<bf16, Major::kInner, Major::kInner>(sums, left.descriptor<Major::kInner>(0, kBlock * block),
                                                           station.k().descriptor<Major::kInner>(0, kBlock * block),
                                                           block > 0);
        }
        ptx::wgmma_commit();
    }

    __device__ static void finish_product(PairSums& sums) {
        ptx::wgmma_wait<0>();
        ptx::pin(sums);
    }

    // Half of the lanes look after one token of the warp's 16 each: the two lanes that share a quarter's
    // diagonal element with that token's row. The others hold nothing of use.
    __device__ static bool has_token() { return lane_index() % 2 == lane_index() / 8 % 2; }
    __device__ static bool token_is_low() { return lane_index() % 4 != lane_index() / 8; }
    __device__ int token() const { return kBlock * warp + lane_index() / 4 + (token_is_low() ? 8 : 0); }

    // This lane's token's element of the diagonal of a block, of which it holds `value(0)` to `value(7)`.
    template <class Value>
    __device__ static float diagonal_of(Value value) {
        const bool odd = lane_index() / 4 % 2;
        const float top = odd ? value(1) : value(0), bottom = odd ? value(7) : value(6);
        const float moved = __shfl_xor_sync(kFullWarp, bottom, 2);
        return token_is_low() ? moved : top;
    }

    // The sum of squares of this lane's token's row.
    __device__ float squares(KeyTile& tile) const {
        if (!params.problem.normalize) return 0.0f;
        float halves[2][4] = {};
#pragma unroll
        for (int block = 0; block < kKeyBlocks; ++block) {
            const Operand rows = Operand::load(tile, kBlock * warp, kBlock * block);
            ptx::mma<bf16>(halves[0], rows.pairs, rows.pairs[0], rows.pairs[2]);
            ptx::mma<bf16>(halves[1], rows.pairs, rows.pairs[1], rows.pairs[3]);
        }
        return diagonal_of([&](int i) { return halves[i / 4][i % 4]; });
    }

    __device__ void find_factors(float q_squares, float k_squares) const {
        if (!has_token()) return;
        const Problem& problem = params.problem;
        Factors& factors = station.factors();
        const int i = token();
        const bool counts = i < station.chunk().inputs;
        const float q_norm = counts ? problem.scale * problem.norm_factor(q_squares) : 0.0f;
        const float k_norm = counts ? problem.norm_factor(k_squares) : 0.0f;
        const float log2_decay = factors.log2_decay[i], decay = ptx::exp2(log2_decay);
        const float write = factors.write[i] * k_norm;
        factors.carry[i] = write * ptx::exp2(factors.log2_decay[kChunkLen - 1] - log2_decay);
        factors.write[i] = write;
        factors.q_norm[i] = q_norm;
        factors.k_norm[i] = -k_norm;
        factors.q_read[i] = q_norm * decay;
        factors.k_read[i] = -k_norm * decay;
    }

    // Calls `use(block, value)` for the blocks up to the diagonal, with each sum multiplied by its row's norm, its
    // column's `write`, and the decay from column to row. What lies above the diagonal is garbage.
    template <class Use>
    __device__ void weigh(const PairSums& sums, TokenFactors& norms, Use use) const {
        Factors& factors = station.factors();
        const int top = kBlock * warp + row_in_block(0);
        const float norm[] = {norms[top], norms[top + 8]};
        const float to[] = {factors.log2_decay[top], factors.log2_decay[top + 8]};
#pragma unroll
        for (int block = 0; block < kChunkBlocks; ++block) {
            if (block > warp) break;
            const auto from = factors.log2_decay.of_block(block), write = factors.write.of_block(block);
            float values[8];
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                values[i] = sums[8 * block + i] * norm[i / 2 % 2] * write(i) * ptx::exp2(to[i / 2 % 2] - from(i));
            }
            use(block, [&](int i) { return values[i]; });
        }
    }

    template <int kRow>
    __device__ void store_inverse_row() const {
        const bool overshoots = station.factors().overshoots;
        invert_row<kRow>(station.notes.diagonal, station.below(), [&](int column, const SplitOperand& block) {
            block.high.store(station.tiles.t_high, kBlock * kRow, kBlock * column);
            if (overshoots) block.low.store(station.tiles.t_low, kBlock * kRow, kBlock * column);
        });
    }

    // Finds the factors and T, and takes the station over on the way.
    __device__ void prepare_delta_rule(Control& control) const {
        PairSums sums;
        start_product(sums, station.k());
        const float q_squares = squares(station.q());
        finish_product(sums);
        float k_squares = 0.0f;
#pragma unroll
        for (int block = 0; block < kChunkBlocks; ++block) {
            if (block == warp) k_squares = diagonal_of([&](int i) { return sums[8 * block + i]; });
        }
        find_factors(q_squares, k_squares);
        sync();

        InverseScratch::Diagonal& diagonal = station.notes.diagonal[warp];
        InverseScratch::Below& below = station.below();
        if (station.factors().near_overshoot) wait_for_release();
        weigh(sums, station.factors().k_norm, [&](int block, auto value) {
            if (block == warp) {
                diagonal.set(value);
            } else if (block < kChunkBlocks - 1) {
                below.at(warp, block).store(SplitOperand::of(value));
            }
        });
        diagonal.invert();

        wait_for_release();
        if (station.factors().overshoots) clear_above_diagonal(station.tiles.t_low);
        if (warp == 0) {
            ptx::named_barrier_arrive(1 + kStations + index, kWarpgroupSize);
            control.advance(params, station);
            store_inverse_row<0>();
            control.look_ahead(params, station);
            return;
        }
        ptx::named_barrier_sync(1 + kStations + index, kWarpgroupSize);
        // The two helpers give the longest row to different warps, and so to different tensor cores.
        const int row = index == 0 ? warp : kChunkBlocks - warp;
        if (row == 1) {
            store_inverse_row<1>();
        } else if (row == 2) {
            store_inverse_row<2>();
        } else {
            store_inverse_row<3>();
        }
    }

    // Finds the factors, and takes the station over.
    __device__ void prepare_plain(Control& control) const {
        const float q_squares = squares(station.q());
        find_factors(q_squares, squares(station.k()));
        wait_for_release();
        if (warp == 0) {
            control.advance(params, station);
            control.look_ahead(params, station);
        }
    }

    __device__ void store_scores() const {
        PairSums sums;
        start_product(sums, station.q());
        finish_product(sums);
        const int lean = column_in_block(0) - row_in_block(0);
        weigh(sums, station.factors().q_norm, [&](int block, auto value) {
            const int reach = kBlock * (warp - block) - lean;
            const auto masked = [&](int i) { return i % 2 + 8 * (i / 4) - 8 * (i / 2 % 2) <= reach ? value(i) : 0.0f; };
            Operand::of(masked).store(station.tiles.a, kBlock * warp, kBlock * block);
        });
        clear_above_diagonal(station.tiles.a);
    }

    __device__ void clear_above_diagonal(PairTile& tile) const {
#pragma unroll
        for (int block = 1; block < kChunkBlocks; ++block) {
            if (block > warp) Operand{}.store(tile, kBlock * warp, kBlock * block);
        }
    }

    __device__ void start(Control& control) const {
        if (warp == 0) control.start(params, station, index);
        if constexpr (kDeltaRule) clear_above_diagonal(station.tiles.t_high);
        sync();
    }

    // Returns whether there was a chunk to prepare.
    __device__ bool take_turn(Control& control) const {
        if (!station.chunk().exists) {
            wait_for_release();
            if (warp == 0) control.stop(params, station);
            warp_arrive(station.notes.prepared);
            return false;
        }
        ptx::mbarrier_wait(station.keys_loaded(), station.turn / 2 % 2);
        if (const int inputs = station.chunk().inputs; inputs < kChunkLen || kSame<Input, f16>) {
            clean(station.q(), inputs);
            clean(station.k(), inputs);
            ptx::async_proxy_fence();
            sync();
        }
        if constexpr (kDeltaRule) {
            prepare_delta_rule(control);
        } else {
            prepare_plain(control);
        }
        sync();
        at(params, station.turn).store_scores();
        ptx::async_proxy_fence();
        warp_arrive(station.notes.prepared);
        if (warp == 0) control.prefetch(params, station);
        return true;
    }

    __device__ static void run(const Params& params) {
        Control control;
        at(params, 0).start(control);
        for (u32 turn = 0; at(params, turn).take_turn(control);) ++turn;
    }
};
