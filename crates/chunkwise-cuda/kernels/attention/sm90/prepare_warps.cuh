// A prepare warpgroup, the producer: all of a chunk's work that does not depend on the state.
//
// The products use q and k as loaded. Their norms, beta and the decay are applied afterwards, as factors on the rows
// and columns of the 64 x 64 results. Warp w holds the w-th row of 16 x 16 blocks of a result.
//
// The code that the block's warps run for one chunk must fit the H100's instruction cache, about 2000 instructions.
// That is why loops stay rolled here, and why N and A go through the same code.
#pragma once
#include "attention/sm90/control.cuh"
#include "ptx/global.cuh"

struct PrepareWarpgroup {
    const Params& params;
    Stage stage;
    int index;  // of the stage
    int warp;   // within the warpgroup

    // Derives this thread's stage and warp from its index. Recomputing them frees the registers that would hold their
    // addresses.
    __device__ static PrepareWarpgroup at(const Params& params, u32 turn) {
        Shared& shared = ptx::shared_memory<Shared>();
        const u32 number = warp_index() - kStateWarps;
        const int index = number / kChunkBlocks % kStages;
        return {
            params, {shared.tiles[index], shared.meta[index], ptx::opaque(turn)}, index, int(number % kChunkBlocks)};
    }

    __device__ void sync() const { ptx::named_barrier_sync(1 + index, kWarpgroupSize); }

    __device__ void wait_for_release() const {
        if (stage.turn > 0) ptx::mbarrier_wait(stage.meta.released, (stage.turn - 1) % 2);
    }

    // Zeroes the rows that TMA read past the sequence's end, since 0 x NaN is NaN. It also converts f16 to bf16,
    // because both operands of a `wgmma` have one type and the state can exceed the range of f16.
    __device__ void clean(KeyTile& tile, int inputs) const {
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
    }

    __device__ bool inverts_quickly() const { return params.problem.normalize && !stage.weights().beta_above_one; }

    // Lanes l and l + 16 both handle the warp's l-th token.
    __device__ int token() const { return kBlock * warp + lane_index() % kBlock; }

    __device__ float norm_of(float squares) const {
        return token() < stage.chunk().extent.inputs ? params.problem.norm_factor(squares) : 0.0f;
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

    // Returns the diagonal element of `sums` for this lane's token.
    __device__ float diagonal_of(const ChunkSums& sums) const {
        const int row = lane_index() % kBlock;
        float element = 0.0f;
#pragma unroll
        for (int i = 0; i < 8; i += i == 1 ? 5 : 1) {  // the values in the two diagonal quarters
            float held = sums(0, i);
#pragma unroll
            for (int block = 1; block < kChunkBlocks; ++block) held = chosen(block == warp, sums(block, i), held);
            held = __shfl_sync(kFullWarp, held, row % 8 * 4 + row % 8 / 2);
            if (row / 8 * 6 + row % 2 == i) element = held;
        }
        return element;
    }

    // Fills in `Weights` and `Factors` for this lane's token, given the sums of squares of its q and k.
    __device__ void find_factors(float q_squares, float k_squares) const {
        Weights& weights = stage.weights();
        Factors& factors = stage.factors();
        const int i = token();
        const float q_norm = params.problem.scale * norm_of(q_squares), k_norm = norm_of(k_squares);
        const float own = weights.log2_decay[i], last = weights.log2_decay[kChunkLen - 1];
        const float to_block_end = ptx::exp2(weights.log2_decay[kBlock * warp + kBlock - 1] - own);
        if (warp == 0 && lane_index() == 0) {
            factors.chunk_decay = ptx::exp2(last);
            factors.beta_above_one = weights.beta_above_one;
        }
        if (lane_index() < kBlock) {
            const auto decayed = DecayFactors::of(q_norm, k_norm, weights.write[i], own, last);
            const float write = weights.write[i] * k_norm;
            weights.write[i] = write;
            weights.block_carry[i] = write * to_block_end;
            stage.meta.row_norms[kKkt][i] = -k_norm;
            factors.k_read[i] = decayed.k_read;
            factors.carry[i] = decayed.carry;
            if constexpr (kOutputs) {
                stage.meta.row_norms[kScores][i] = q_norm;
                factors.q_read[i] = decayed.q_read;
            }
        }
    }

    // Multiplies each sum by its row's norm, its column's `write`, and the decay from column to row. Stores the
    // blocks left of the diagonal, and returns the diagonal one, whose values above the diagonal are garbage.
    __device__ BlockSum weigh(const ChunkSums& sums, Matrix matrix) const {
        Weights& weights = stage.weights();
        const RowOfBlocks scores(stage.a(), warp);
        StoredBlock* kkt = &stage.below().at(warp, 0);
        const int top = kBlock * warp + row_in_block(0);
        const float norm[] = {stage.meta.row_norms[matrix][top], stage.meta.row_norms[matrix][top + 8]};
        const float to[] = {weights.log2_decay[top], weights.log2_decay[top + 8]};
        const bool quick = inverts_quickly();
        BlockSum diagonal;
#pragma unroll
        for (int i = 0; i < 8; ++i) diagonal.values[i] = sums(0, i);
#pragma unroll
        for (int block = 0; block < kChunkBlocks - 1; ++block) {
            if (block >= warp) break;
            // The decay is split at the end of the column block into two factors, each at most 1, so neither can
            // overflow.
            const float end = weights.log2_decay[kBlock * block + kBlock - 1];
            const float row[] = {norm[0] * ptx::exp2(to[0] - end), norm[1] * ptx::exp2(to[1] - end)};
            const auto column = weights.block_carry.of_block(block);
            const auto value = [&](int i) { return sums(block, i) * column(i) * row[i / 2 % 2]; };
            if (matrix == kScores) {
                scores.store(block, Operand::of(value));
            } else if (quick) {
                kkt[block].store(SplitOperand::of(value, true), true);
            } else {
                kkt[block].store(SplitOperand::of(value));
            }
#pragma unroll
            for (int i = 0; i < 8; ++i) diagonal.values[i] = sums(block + 1, i);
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

    // Warp 0 fetches the decay of a chunk, and warp 1 its beta. They also prefetch the tokens that this stage is likely
    // to get next into L2.
    __device__ GateReader<kChunkLen> fetch_gates(Stage of) const {
        const Problem& problem = params.problem;
        const Chunk& chunk = of.chunk();
        const Tensor<4>& tensor = warp == 0 ? problem.gates.log_decay : problem.gates.beta;
        GateReader<kChunkLen> reader;
        if (warp >= 2 || !tensor.present() || chunk.extent.inputs == 0) return reader;
        reader.fetch(tensor, chunk.row, chunk.token, chunk.head, chunk.extent.inputs);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const u32 ahead = chunk.token + kStages * kChunkLen + reader.token(i);
            ptx::prefetch(tensor.address(
                tensor.offset(chunk.row, smaller(ahead, u32(problem.sequences.tokens) - 1), chunk.head)));
        }
        return reader;
    }

    __device__ void finish_gates(const GateReader<kChunkLen>& reader, Stage of) const {
        if (warp >= 2) return;
        const Gates& gates = params.problem.gates;
        const int inputs = of.chunk().extent.inputs;
        const auto values =
            warp == 0 ? reader.log2_decays(gates, of.chunk().gate, inputs) : reader.betas(gates, inputs, kDeltaRule);
        TokenFactors& target = warp == 0 ? of.weights().log2_decay : of.weights().write;
#pragma unroll
        for (int i = 0; i < 2; ++i) target[reader.token(i)] = values.at[i];
        const bool above_one = __any_sync(kFullWarp, values.at[0] > 1.0f || values.at[1] > 1.0f);
        if (warp == 1 && lane_index() == 0) of.weights().beta_above_one = above_one;
    }

    // Warp 2 finds the chunk of that turn of this stage.
    __device__ void schedule(Stage of) const {
        if (warp == 2)
            ptx::shared_memory<Shared>().scheduler.next(params.problem, params.schedule, index, of.turn, of.chunk());
    }

    // Runs `task` in one elected thread of warp `task_warp`. The same thread is elected every time.
    template <class Task>
    __device__ void run_elected(int task_warp, Task task) const {
        if (warp != task_warp) return;
        if (ptx::elect_one()) task(ElectedTasks{params});
        __syncwarp();
    }

    // Waits until the state warps release the stage, calls `work`, and starts the loads for the next chunk. The elected
    // tasks go to the warps with the shortest rows of the triangle. The load of v comes last, because it must wait
    // until the TMA store of the previous output has read that tile.
    template <class Work>
    __device__ void acquire_stage(Work work) const {
        const auto reader = fetch_gates(stage.shifted(1));
        wait_for_release();
        run_elected(0, [&](ElectedTasks tasks) { tasks.store_last_output(stage); });
        const auto load_keys = [&](ElectedTasks tasks) { tasks.load_keys(stage.shifted(1)); };
        // Without outputs there is no A to compute, so only `work` can hide the latency of the next load of k.
        if constexpr (!kOutputs) run_elected(1, load_keys);
        work();
        at(params, stage.turn).start_next(reader);
    }

    __device__ void start_next(const GateReader<kChunkLen>& reader) const {
        if constexpr (kOutputs) run_elected(1, [&](ElectedTasks tasks) { tasks.load_keys(stage.shifted(1)); });
        finish_gates(reader, stage.shifted(1));
        schedule(stage.shifted(2));
        run_elected(0, [&](ElectedTasks tasks) { tasks.load_values(stage); });
    }

    // Stores this warp's row of T.
    __device__ void invert(const BlockSum& diagonal) const {
        stage.meta.diagonal[warp].set(diagonal);
        stage.meta.diagonal[warp].invert(inverts_quickly());
        // The first row needs no other warp's part of N.
        if (warp == 0) ptx::named_barrier_arrive(1 + kStages + index, kWarpgroupSize);
        acquire_stage([&] {
            if (warp > 0) ptx::named_barrier_sync(1 + kStages + index, kWarpgroupSize);
            const RowOfBlocks high(stage.t_high(), warp);
            const auto store_high = [&](int column, const SplitOperand& block) { high.store(column, block.high); };
            if (inverts_quickly()) return invert_row<true>(warp, stage.meta.diagonal, stage.below(), store_high);
            const bool beta_above_one = stage.weights().beta_above_one;
            if (beta_above_one) clear_above_diagonal(stage.t_low());
            invert_row(warp, stage.meta.diagonal, stage.below(), [&](int column, const SplitOperand& block) {
                store_high(column, block);
                if (beta_above_one) block.low.store(stage.t_low(), kBlock * warp, kBlock * column);
            });
            if (!kOutputs && beta_above_one) {
                // `below()` borrowed the tile of v, which TMA is about to overwrite.
                ptx::async_proxy_fence();
                sync();
            }
        });
    }

    __device__ void store_scores(const BlockSum& diagonal) const {
        const auto masked = [&](int i) { return column_in_block(i) <= row_in_block(i) ? diagonal(i) : 0.0f; };
        Operand::of(masked).store(stage.a(), kBlock * warp, kBlock * warp);
        if (stage.weights().beta_above_one) clear_above_diagonal(stage.a());
    }

    // Without the delta rule there is no T: this only computes the factors and acquires the stage.
    __device__ void prepare_plain() const {
        find_factors(kOutputs ? squares(stage.q()) : 0.0f, squares(stage.k()));
        sync();
        acquire_stage([] {});
    }

    // Computes N and from it T, or else A. N comes first, and the factors are computed along with it.
    __device__ void make(Matrix matrix) const {
        ChunkSums sums(Unset{});
        begin_products();
        sums.add<Major::kInner, Major::kInner>(matrix == kScores ? stage.q() : stage.k(), stage.k(), false);
        commit_products();
        const float q_squares = matrix == kKkt && kOutputs ? squares(stage.q()) : 0.0f;
        finish_products(sums);
        if (matrix == kKkt) {
            find_factors(q_squares, diagonal_of(sums));
            const bool borrowed = stage.turn > 0 && stage.shifted(-1).factors().beta_above_one;
            if (stage.weights().beta_above_one || borrowed) wait_for_release();
        }
        sync();
        const BlockSum diagonal = weigh(sums, matrix);
        if (matrix == kKkt) {
            at(params, stage.turn).invert(diagonal);
        } else {
            store_scores(diagonal);
        }
    }

    // The prologue. This stage gets every kStages-th chunk of the block, starting with chunk number `index`.
    __device__ void start() const {
        schedule(stage);
        run_elected(2, [&](ElectedTasks tasks) { tasks.load_keys(stage); });
        clear_above_diagonal(stage.t_high());
        if constexpr (kOutputs) clear_above_diagonal(stage.a());
        sync();
        const auto reader = fetch_gates(stage);
        schedule(stage.shifted(1));
        finish_gates(reader, stage);
        sync();
    }

    __device__ void stop() const {
        wait_for_release();
        if (warp == 0 && ptx::elect_one()) {
            ElectedTasks{params}.store_last_output(stage);
            ptx::tma_store_wait<0>();
        }
        ptx::mbarrier_arrive(stage.meta.prepared);
    }

    // Makes this stage's chunk ready for the state warps.
    __device__ void prepare_chunk() const {
        const int inputs = stage.chunk().extent.inputs;
        ptx::mbarrier_wait(stage.keys_loaded(), stage.turn / 2 % 2);
        if (inputs < kChunkLen || kSame<Input, f16>) {
            if constexpr (kOutputs) clean(stage.q(), inputs);
            clean(stage.k(), inputs);
            ptx::async_proxy_fence();
            sync();
        }
        if constexpr (!kDeltaRule) prepare_plain();
#pragma unroll 1
        for (int matrix = kDeltaRule ? kKkt : kScores; matrix <= (kOutputs ? kScores : kKkt); ++matrix) {
            at(params, stage.turn).make(Matrix(matrix));
        }
    }

    __device__ void publish() const {
        if constexpr (!kOutputs) sync();
        ptx::async_proxy_fence();
        __syncwarp();  // the next chunk overwrites row norms that other lanes have read
        ptx::mbarrier_arrive(stage.meta.prepared);
    }

    __device__ static void run(const Params& params) {
        at(params, 0).start();
        u32 turn = 0;
        for (; at(params, turn).stage.chunk().extent.exists; ++turn) {
            at(params, turn).prepare_chunk();
            at(params, turn).publish();
        }
        at(params, turn).stop();
    }
};
