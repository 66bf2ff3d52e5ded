// The key warpgroup: the norms of a chunk's keys with the factors that follow from them, N, and the inverses of N's
// diagonal blocks. The first warp has the least of N, so it also schedules the chunks.
#pragma once
#include "attention/sm90/prepare.cuh"

class KeyWarpgroup : PrepareWarpgroup {
public:
    using PrepareWarpgroup::PrepareWarpgroup;

    __device__ void run() {
        if (warp == kSchedulingWarp) {
#pragma unroll 1
            for (int ahead = 1; ahead < kScheduleLead; ++ahead) stage.shifted(ahead).schedule(params);
            meet_scheduler();
        }
        const auto clean = [&](int inputs) {
            stage.wait(stage.shared.keys_loaded);
            clear_rows(stage.k(), inputs);
            sync();
        };
        for_each_chunk(clean, [&](int inputs) {
            prepare(inputs);
            const int next_inputs = stage.shifted(1).chunk().extent.inputs;
            if (warp == kSchedulingWarp) stage.shifted(kScheduleLead).schedule(params);
            ptx::mbarrier_arrive(stage.in(stage.shared.keyed));
            renew_index();
            return next_inputs;
        });
    }

private:
    __device__ static void sync() { ptx::named_barrier_sync(1, kWarpgroupSize); }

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
            finish_products(sums);
        }

        // The keys' sums of squares are on the diagonal of K K^T, which one of each row's four lanes holds.
        const BlockSum own = kDeltaRule ? sums.block_at(warp) : BlockSum{};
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
    }

    // Stores this warp's blocks of N left of the diagonal, and the inverse of the one on it.
    __device__ void store_system(const ChunkSums& sums, const BlockSum& own, bool beta_above_one, int lane) const {
        KeyResults& keys = stage.keys();
        const PairWeights weights(stage.gates(), warp, lane);
        const RowPair norms = RowPair::of(keys.k_norm, warp, lane), rows = {{-norms.at[0], -norms.at[1]}};
        InverseScratch::Diagonal& diagonal = keys.diagonal[warp];
        if (__builtin_expect(inverts_quickly(beta_above_one), true)) {
            const Operand block = Operand::of<f16>(weights.on_diagonal(own, rows, keys));
            weights.store_left<f16>(sums, rows, keys, [&](int column, const Operand& left) {
                keys.below.at(warp, column).store({{}, left}, true, lane);
            });
            diagonal.set_inverse_quickly(block, lane);
        } else {
            diagonal.set(weights.on_diagonal(own, rows, keys));
#pragma unroll
            for (int column = 0; column < kChunkBlocks - 1; ++column) {
                if (column < warp)
                    keys.below.at(warp, column)
                        .store(SplitOperand::of(weights.off_diagonal(sums, column, rows, keys)), false, lane);
            }
            diagonal.invert();
        }
    }
};
