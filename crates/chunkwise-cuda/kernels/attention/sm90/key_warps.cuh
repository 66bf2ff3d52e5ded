// The key warpgroup: the norms of a chunk's keys with the factors that follow from them, N, and the inverses of N's
// diagonal blocks. The first warp has the least of N, so it also schedules the chunks.
#pragma once
#include "attention/sm90/prepare.cuh"

class KeyWarpgroup : protected PrepareWarpgroup {
public:
    using PrepareWarpgroup::PrepareWarpgroup;

    __device__ void run() {
        const auto clean = [&](int inputs) {
            stage.wait(stage.shared.keys_loaded);
            clear_rows(stage.k(), inputs);
            sync();
        };
        const auto work = [&](int inputs) {
            const int next_inputs = prepare(inputs, sync, [] {});
            if (kKeysSumQueries && !stage.chunk().extent.is_half) {
                sum_squares(stage);
                ptx::mbarrier_arrive(stage.in(stage.shared.queries_summed));
            }
            return next_inputs;
        };
        for_each_chunk(kScheduleLead, clean, work, [&](bool is_real) {
            const Stage later = stage.shifted(kScheduleLead);
            ptx::Mbarrier& done = is_real ? stage.in(stage.shared.keyed) : stage.shared.started[later.number];
            if (warp == kSchedulingWarp) later.schedule(params);
            ptx::mbarrier_arrive(done);
        });
    }

protected:
    // Writes a chunk's `KeyResults`, and returns the `inputs` of the warpgroup's next one. `meet()` is a barrier of the
    // warpgroup, and `overlapped()` runs while K K^T is in flight.
    template <class Meet, class Overlapped>
    __device__ int prepare(int inputs, Meet meet, Overlapped overlapped) {
        renew_index();
        const int lane = own_lane();
        KeyResults& keys = stage.keys();
        ChunkGates& gates = stage.gates();
        Factors& factors = stage.factors();
        Shared& shared = stage.shared;
        wait_for_all(stage.phase(shared.keys_loaded), stage.phase(shared.gated),
                     stage.shifted(-2).phase(shared.prepared));
        const int next_inputs = stage.shifted(kKeyWarpgroups).chunk().extent.inputs;
        const RowPair decays = RowPair::of(gates.log2_decay, warp, lane), betas = RowPair::of(gates.beta, warp, lane);
        const float block_end = gates.block_ends.at[warp],
                    last = kDefersDecay ? gates.applied : gates.block_ends.at[kChunkBlocks - 1];
        const float deferred = kDefersDecay ? gates.deferred : 0.0f;
        const bool beta_above_one = gates.beta_above_one;
        ChunkSums sums(Unset{});
        if constexpr (kDeltaRule) {
            begin_products();
            sums.add<Major::kInner, Major::kInner>(stage.k(), stage.k(), false);
            commit_products();
        }
        overlapped();
        if constexpr (kDeltaRule) finish_products(sums);

        // The keys' sums of squares are on the diagonal of K K^T, which one of each row's four lanes holds.
        const BlockSum own = kDeltaRule ? sums.block_at(warp) : BlockSum{};
        const bool is_odd = lane & 4;
        const RowPair squares = kDeltaRule ? RowPair{{chosen(is_odd, own(1), own(0)), chosen(is_odd, own(7), own(6))}}
                                           : squares_of(stage.k(), lane);
        const RowPair norms = norms_of(squares, inputs, lane);
        if constexpr (kMayCorrect) count_short_keys(squares, lane);
        if (lane % 4 == lane / 8) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const float norm = norms.at[half], beta = betas.at[half], through = decays.at[half];
                const auto found =
                    DecayFactors::of(0.0f, norm, beta, kDefersDecay ? through + deferred : through, last);
                const auto place = [&](TokenFactors& of) -> float& { return of.of_row(warp, half, lane); };
                place(keys.k_norm) = norm;
                place(keys.write) = beta * norm;
                place(keys.decayed_write) = beta * norm * ptx::exp2(block_end - through);
                place(factors.k_read) = found.k_read;
                place(factors.carry) = found.carry;
                if (half == 1 && warp == kChunkBlocks - 1 && lane == kWarpSize - 1)
                    factors.chunk_decay = kDefersDecay ? ptx::exp2(last) : found.from_start,
                    factors.beta_above_one = beta_above_one;
            }
        }
        if constexpr (kDeltaRule) {
            meet();
            if (__builtin_expect(inverts_quickly(beta_above_one), true)) {
                store_quick_system(sums, own, lane);
            } else {
                store_split_system(sums, own, lane);
            }
        }
        return next_inputs;
    }

private:
    __device__ static void sync() { ptx::named_barrier_sync(1, kWarpgroupSize); }

    // `store_split_system` in the quick form. A long key leaves finite garbage in its row and in later ones.
    __device__ void store_quick_system(const ChunkSums& sums, const BlockSum& own, int lane) const {
        KeyResults& keys = stage.keys();
        const PairWeights weights(stage.gates(), warp, lane);
        const RowPair rows = RowPair::of(keys.k_norm, warp, lane).negated();
        const auto round = [](const BlockSum& block) { return Operand::finite_f16(block); };
        const Operand block = round(weights.on_diagonal(own, rows, keys));
        weights.store_left(sums, rows, keys, round, [&](int column, const Operand& left) {
            keys.below.at(warp, column).store({{}, left}, true, lane);
        });
        keys.diagonal[warp].set_inverse_quickly(block, lane);
    }

    // `squares` are right in the lanes that hold the diagonal.
    __device__ void count_short_keys(RowPair squares, int lane) const {
        u32 count = kBlock;
#pragma unroll
        for (int half = 1; half >= 0; --half) {
            if (lane % 4 == lane / 8 && squares.at[half] > kMaxQuickSquares) count = row_in_block(2 * half, lane);
        }
        count = kBlock - __reduce_max_sync(kFullWarp, kBlock - count);
        if (lane == 0) reinterpret_cast<u8*>(&stage.keys().short_keys)[warp] = count;
    }
};
