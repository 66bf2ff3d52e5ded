// The key warpgroup: the norms of a chunk's keys with the factors that follow from them, N, and the inverses of N's
// diagonal blocks. Except in a summary, it also schedules the chunks and reads their gates.
#pragma once
#include "attention/sm90/gates.cuh"
#include "attention/sm90/prepare.cuh"

class KeyWarpgroup : PrepareWarpgroup {
public:
    using PrepareWarpgroup::PrepareWarpgroup;

    __device__ void run() {
        if constexpr (kOutputs) start();
        const auto clean = [&](int inputs) {
            stage.wait(stage.shared.keys_loaded);
            clear_rows(stage.k(), inputs, kBarrier);
        };
        for_each_chunk(clean, [&](int inputs) {
            prepare(inputs);
            const int next_inputs = stage.shifted(1).chunk().extent.inputs;
            if constexpr (kOutputs) {
                // That warp has no gate, and saying so frees its registers.
                if (warp == kSchedulingWarp) stage.shifted(3).schedule(params), gate_ = {};
                pass_gates(stage.shifted(1));
            }
            return next_inputs;
        });
    }

private:
    static constexpr int kBarrier = 1, kDecayWarp = 1, kBetaWarp = 2, kCopyingWarp = kGateWarps;

    __device__ static void sync() { ptx::named_barrier_sync(kBarrier, kWarpgroupSize); }

    __device__ bool has_gate() const { return warp == kDecayWarp || warp == kBetaWarp; }

    __device__ void fetch_own_gate(Stage of) {
        gate_ = fetch_gate(warp == kDecayWarp ? params.problem.gates.log_decay : params.problem.gates.beta, of);
    }

    // The first chunk has been scheduled. The query warpgroup issues all later loads.
    __device__ void start() {
        if (warp == kCopyingWarp)
            run_elected([copies = Copies(params, stage)] { copies.load_keys(), copies.load_queries(); });
        if (has_gate()) fetch_own_gate(stage);
#pragma unroll 1
        for (int ahead = 1; warp == kSchedulingWarp && ahead < 3; ++ahead) stage.shifted(ahead).schedule(params);
        sync();
        if (warp == kCopyingWarp) run_elected([&] { Copies(params, stage.shifted(1)).load_keys(); });
        pass_gates(stage);
    }

    // Stores the gates of a chunk, and starts loading the next one's. The two chunks after it have been scheduled.
    __device__ void pass_gates(Stage of) {
        if (warp == kCopyingWarp) return run_elected([&] { Copies(params, of.shifted(1)).prefetch(); });
        if (has_gate()) {
            if (warp == kDecayWarp) {
                store_decays(params.problem.gates, of, gate_);
            } else {
                store_betas(params.problem.gates, of, gate_);
            }
            fetch_own_gate(of.shifted(1));
        }
        ptx::mbarrier_arrive(of.in(stage.shared.gated));
    }

    __device__ void prepare(int inputs) const {
        const int lane = own_lane();
        KeyResults& keys = stage.keys();
        ChunkGates& gates = stage.gates();
        Factors& factors = stage.factors();
        Shared& shared = stage.shared;
        wait_for_all(stage.phase(shared.keys_loaded), stage.phase(shared.gated),
                     stage.shifted(-2).phase(shared.prepared));
        const RowPair decays = RowPair::of(gates.log2_decay, warp, lane), betas = RowPair::of(gates.beta, warp, lane);
        const float block_end = gates.block_ends.at[warp], last = gates.block_ends.at[kChunkBlocks - 1];
        const bool beta_above_one = gates.beta_above_one;
        ChunkSums sums(Unset{});
        if constexpr (kDeltaRule) {
            begin_products();
            sums.add<Major::kInner, Major::kInner>(stage.k(), stage.k(), false);
            commit_products();
        }

        // The keys' sums of squares are on the diagonal of K K^T, which one of each row's four lanes holds.
        if constexpr (kDeltaRule) finish_products(sums);
        const BlockSum own = kDeltaRule ? diagonal_of(sums, warp) : BlockSum{};
        const bool is_odd = lane & 4;
        const RowPair squares = kDeltaRule ? RowPair{{chosen(is_odd, own(1), own(0)), chosen(is_odd, own(7), own(6))}}
                                           : squares_of(stage.k(), lane);
        const RowPair norms = norms_of(squares, inputs, lane);
        if (lane % 4 == lane / 8) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const float norm = norms.at[half], beta = betas.at[half], through = decays.at[half];
                const auto found = DecayFactors::of(0.0f, norm, beta, through, last);
                const auto place = [&](TokenFactors& of) -> float& { return of.of_row(warp, half, lane); };
                place(keys.k_norm) = norm;
                place(keys.write) = beta * norm;
                place(keys.decayed_write) = beta * norm * ptx::exp2(block_end - through);
                place(factors.k_read) = found.k_read;
                place(factors.carry) = found.carry;
                if (half == 1 && warp == kChunkBlocks - 1 && lane == kWarpSize - 1)
                    factors.chunk_decay = found.from_start, factors.beta_above_one = beta_above_one;
            }
        }
        if constexpr (kDeltaRule) {
            sync();
            store_system(sums, own, beta_above_one, lane);
        }
        ptx::mbarrier_arrive(stage.in(stage.shared.keyed));
    }

    // Stores this warp's blocks of N left of the diagonal, and the inverse of the one on it.
    __device__ void store_system(const ChunkSums& sums, const BlockSum& own, bool beta_above_one, int lane) const {
        KeyResults& keys = stage.keys();
        const PairWeights weights(stage.gates(), warp, lane);
        const RowPair norms = RowPair::of(keys.k_norm, warp, lane), rows = {{-norms.at[0], -norms.at[1]}};
        InverseScratch::Diagonal& diagonal = keys.diagonal[warp];
        StoredBlock* below = &keys.below.at(warp, 0);
        if (__builtin_expect(inverts_quickly(beta_above_one), true)) {
            const Operand block = Operand::of<f16>(weights.on_diagonal(own, rows, keys));
            weights.store_left<f16>(sums, rows, keys, [&](int column, const Operand& left) {
                below[column].store({{}, left}, true, lane);
            });
            diagonal.set_inverse_quickly(block, lane);
        } else {
            diagonal.set(weights.on_diagonal(own, rows, keys));
#pragma unroll
            for (int column = 0; column < kChunkBlocks - 1; ++column) {
                if (column < warp)
                    below[column].store(SplitOperand::of(weights.off_diagonal(sums, column, rows, keys)), false, lane);
            }
            diagonal.invert();
        }
    }

    Reader gate_;  // of the next chunk
};
