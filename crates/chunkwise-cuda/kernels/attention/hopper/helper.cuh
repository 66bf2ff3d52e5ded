// A helper warpgroup: all of a chunk's work that does not depend on the state.
//
// Products take the raw q and k. Their norms, beta and the decay are factors on the rows and columns
// of the 64 x 64 results, of which warp w holds the w-th row of blocks.
//
// All that the block's warps run in a turn must fit the H100's instruction cache, about 2000 instructions.
// That is why loops stay rolled here, and why N and A go through the same code.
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

    __device__ bool inverts_quickly() const { return params.problem.normalize && !station.weights().overshoots; }

    // Lanes l and l + 16 look after the warp's l-th token.
    __device__ int token() const { return kBlock * warp + lane_index() % kBlock; }

    __device__ float norm_of(float squares) const {
        return token() < station.chunk().extent.inputs ? params.problem.norm_factor(squares) : 0.0f;
    }

    // The sum of squares of this lane's token's row. The tensor cores would make it wait behind the products.
    // Sums of four are in bf16, whose errors average out well below the output's own rounding.
    __device__ float squares(KeyTile& tile) const {
        if (!params.problem.normalize) return 0.0f;
        const int row = token(), first = lane_index() / kBlock * kPanelColumns;
        float sums[2] = {};
#pragma unroll 4
        for (int column = 0; column < kPanelColumns; column += 8) {
            const auto piece = *reinterpret_cast<const Vector<u32, 4>*>(tile.at(row, first + column));
            u32 pair = 0;
#pragma unroll
            for (int i = 0; i < 4; ++i) pair = ptx::fma_pairs<bf16>(piece.at[i], piece.at[i], pair);
            sums[0] += ptx::first_of<bf16>(pair);
            sums[1] += ptx::second_of<bf16>(pair);
        }
        const float half = sums[0] + sums[1];
        return half + __shfl_xor_sync(kFullWarp, half, kBlock);
    }

    // This lane's token's element of the diagonal.
    __device__ float diagonal_of(const PairSums& sums) const {
        const int row = lane_index() % kBlock;
        float element = 0.0f;
#pragma unroll
        for (int i = 0; i < 8; i += i == 1 ? 5 : 1) {  // the values in the two diagonal quarters
            float held = sums[i];
#pragma unroll
            for (int block = 1; block < kChunkBlocks; ++block) held = chosen(block == warp, sums[8 * block + i], held);
            held = __shfl_sync(kFullWarp, held, row % 8 * 4 + row % 8 / 2);
            if (row / 8 * 6 + row % 2 == i) element = held;
        }
        return element;
    }

    // Fills in the weights and the factors from this lane's token's sums of squares.
    __device__ void find_factors(float q_squares, float k_squares) const {
        Weights& weights = station.weights();
        Factors& factors = station.factors();
        const int i = token();
        const float q_norm = params.problem.scale * norm_of(q_squares), k_norm = norm_of(k_squares);
        const float own = weights.log2_decay[i], last = weights.log2_decay[kChunkLen - 1];
        const float from_start = ptx::exp2(own), to_end = ptx::exp2(last - own);
        const float to_block_end = ptx::exp2(weights.log2_decay[kBlock * warp + kBlock - 1] - own);
        if (warp == 0 && lane_index() == 0) {
            factors.chunk_decay = ptx::exp2(last);
            factors.overshoots = weights.overshoots;
        }
        if (lane_index() < kBlock) {
            const float write = weights.write[i] * k_norm;
            weights.write[i] = write;
            weights.block_carry[i] = write * to_block_end;
            station.notes.row_norms[kOverlaps][i] = -k_norm;
            factors.k_read[i] = -k_norm * from_start;
            factors.carry[i] = write * to_end;
            if constexpr (kOutputs) {
                station.notes.row_norms[kScores][i] = q_norm;
                factors.q_read[i] = q_norm * from_start;
            }
        }
    }

    // Multiplies each sum by its row's norm, its column's `write`, and the decay from column to row. Stores the
    // blocks left of the diagonal, and returns the diagonal one, whose values above the diagonal are garbage.
    __device__ BlockSum weigh(const PairSums& sums, Matrix matrix) const {
        Weights& weights = station.weights();
        const RowOfBlocks scores(station.a(), warp);
        StoredBlock* overlaps = &station.below().at(warp, 0);
        const int top = kBlock * warp + row_in_block(0);
        const float norm[] = {station.notes.row_norms[matrix][top], station.notes.row_norms[matrix][top + 8]};
        const float to[] = {weights.log2_decay[top], weights.log2_decay[top + 8]};
        const bool quick = inverts_quickly();
        BlockSum diagonal;
#pragma unroll
        for (int i = 0; i < 8; ++i) diagonal.values[i] = sums[i];
#pragma unroll
        for (int block = 0; block < kChunkBlocks - 1; ++block) {
            if (block >= warp) break;
            // The decay factors at the block's end, into two parts that are 1 or less.
            const float end = weights.log2_decay[kBlock * block + kBlock - 1];
            const float row[] = {norm[0] * ptx::exp2(to[0] - end), norm[1] * ptx::exp2(to[1] - end)};
            const auto column = weights.block_carry.of_block(block);
            const auto value = [&](int i) { return sums[8 * block + i] * column(i) * row[i / 2 % 2]; };
            if (matrix == kScores) {
                scores.store(block, Operand::of(value));
            } else if (quick) {
                overlaps[block].store(SplitOperand::of(value, true), true);
            } else {
                overlaps[block].store(SplitOperand::of(value));
            }
#pragma unroll
            for (int i = 0; i < 8; ++i) diagonal.values[i] = sums[8 * block + 8 + i];
        }
        const auto from = weights.log2_decay.of_block(warp), write = weights.write.of_block(warp);
#pragma unroll
        for (int i = 0; i < 8; ++i)
            diagonal.values[i] *= write(i) * norm[i / 2 % 2] * ptx::exp2(to[i / 2 % 2] - from(i));
        return diagonal;
    }

    __device__ void clear_above_diagonal(PairTile& tile) const {
#pragma unroll 1
        for (int block = warp + 1; block < kChunkBlocks; ++block) Operand{}.store(tile, kBlock * warp, kBlock * block);
    }

    // Warp 0 fetches the decay of a chunk, and warp 1 its beta.
    __device__ GateReader fetch_gates(Station of) const {
        const Problem& problem = params.problem;
        GateReader reader;
        if (warp < 2)
            reader.fetch(warp == 0 ? problem.gates.log_decay : problem.gates.beta, of.chunk(), problem.sequences);
        return reader;
    }

    __device__ void finish_gates(const GateReader& reader, Station of) const {
        if (warp == 0) reader.finish_decay(params.problem.gates, of);
        if (warp == 1) reader.finish_beta(params.problem.gates, of);
    }

    // One thread of a warp, always the same, runs an errand.
    template <class Errand>
    __device__ void run_errand(int errand_warp, Errand errand) const {
        if (warp != errand_warp) return;
        if (ptx::elect_one()) errand(Errands{params});
        __syncwarp();
    }

    // Waits for the station, calls `work`, and readies the next turn. The errands go to the warps with the shortest
    // rows, and the wait for the last output to leave comes last.
    template <class Work>
    __device__ void take_over(Work work) const {
        const GateReader reader = fetch_gates(station.shifted(1));
        wait_for_release();
        run_errand(0, [&](Errands errands) { errands.store_last_output(station); });
        const auto load_keys = [&](Errands errands) { errands.load_keys(station.shifted(1)); };
        // With no A to make, only the work here can hide the wait for the next keys.
        if constexpr (!kOutputs) run_errand(1, load_keys);
        work();
        if constexpr (kOutputs) run_errand(1, load_keys);
        finish_gates(reader, station.shifted(1));
        run_errand(2, [&](Errands errands) { errands.schedule(station.shifted(2), kStations); });
        run_errand(0, [&](Errands errands) { errands.load_values(station); });
    }

    // Stores this warp's row of T.
    __device__ void invert(const BlockSum& diagonal) const {
        station.notes.diagonal[warp].set(diagonal);
        station.notes.diagonal[warp].invert(inverts_quickly());
        // The first row needs no other warp's part of N.
        if (warp == 0) ptx::named_barrier_arrive(1 + kStations + index, kWarpgroupSize);
        take_over([&] {
            if (warp > 0) ptx::named_barrier_sync(1 + kStations + index, kWarpgroupSize);
            const RowOfBlocks high(station.t_high(), warp);
            const auto store_high = [&](int column, const SplitOperand& block) { high.store(column, block.high); };
            if (inverts_quickly()) return invert_row<true>(warp, station.notes.diagonal, station.below(), store_high);
            const bool overshoots = station.weights().overshoots;
            if (overshoots) clear_above_diagonal(station.t_low());
            invert_row(warp, station.notes.diagonal, station.below(), [&](int column, const SplitOperand& block) {
                store_high(column, block);
                if (overshoots) block.low.store(station.t_low(), kBlock * warp, kBlock * column);
            });
            if (!kOutputs && overshoots) {
                // v is about to be loaded into the borrowed tile.
                ptx::async_proxy_fence();
                sync();
            }
        });
    }

    __device__ void store_scores(const BlockSum& diagonal) const {
        const auto masked = [&](int i) { return column_in_block(i) <= row_in_block(i) ? diagonal(i) : 0.0f; };
        Operand::of(masked).store(station.a(), kBlock * warp, kBlock * warp);
        if (station.weights().overshoots) clear_above_diagonal(station.a());
    }

    // Finds the factors and takes the station over, where there is no T to make.
    __device__ void prepare_plain() const {
        find_factors(kOutputs ? squares(station.q()) : 0.0f, squares(station.k()));
        sync();
        take_over([] {});
    }

    // Makes N, and from it T, or else A. N comes first, and the factors are found on its way.
    __device__ void make(Matrix matrix) const {
        PairSums sums;
        start_product(sums, matrix == kScores ? station.q() : station.k());
        const float q_squares = matrix == kOverlaps && kOutputs ? squares(station.q()) : 0.0f;
        finish_product(sums);
        if (matrix == kOverlaps) {
            find_factors(q_squares, diagonal_of(sums));
            const bool borrowed = station.turn > 0 && station.shifted(-1).factors().overshoots;
            if (station.weights().overshoots || borrowed) wait_for_release();
        }
        sync();
        const BlockSum diagonal = weigh(sums, matrix);
        if (matrix == kOverlaps) {
            invert(diagonal);
        } else {
            store_scores(diagonal);
        }
    }

    // This station takes every kStations-th chunk, from the `index`-th.
    __device__ void start() const {
        if (warp == 0) {
            const bool acts = ptx::elect_one();
            station.notes.cursor.start(params.problem, params.division, acts);
            if (acts) {
                const Errands errands = {params};
#pragma unroll 1
                for (int turn = 0; turn < 2; ++turn)
                    errands.schedule(station.shifted(turn), turn == 0 ? index : kStations);
                errands.load_keys(station);
            }
        }
        clear_above_diagonal(station.t_high());
        if constexpr (kOutputs) clear_above_diagonal(station.a());
        sync();
        finish_gates(fetch_gates(station), station);
        sync();
    }

    __device__ void stop() const {
        wait_for_release();
        if (warp == 0 && ptx::elect_one()) {
            Errands{params}.store_last_output(station);
            ptx::tma_store_wait<0>();
        }
    }

    // Returns whether there was a chunk to prepare.
    __device__ bool take_turn() const {
        const Extent extent = station.chunk().extent;
        if (extent.exists) {
            ptx::mbarrier_wait(station.keys_loaded(), station.turn / 2 % 2);
            if (extent.inputs < kChunkLen || kSame<Input, f16>) {
                if constexpr (kOutputs) clean(station.q(), extent.inputs);
                clean(station.k(), extent.inputs);
                ptx::async_proxy_fence();
                sync();
            }
            if constexpr (!kDeltaRule) prepare_plain();
#pragma unroll 1
            for (int matrix = kDeltaRule ? kOverlaps : kScores; matrix <= (kOutputs ? kScores : kOverlaps); ++matrix) {
                at(params, station.turn).make(Matrix(matrix));
            }
            if constexpr (!kOutputs) sync();
            ptx::async_proxy_fence();
        } else {
            stop();
        }
        __syncwarp();  // the next turn overwrites row norms that other lanes have read
        ptx::mbarrier_arrive(station.notes.prepared);
        return extent.exists;
    }

    __device__ static void run(const Params& params) {
        at(params, 0).start();
        for (u32 turn = 0; at(params, turn).take_turn();) ++turn;
    }
};
