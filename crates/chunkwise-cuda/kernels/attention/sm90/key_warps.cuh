// The key warpgroup: a chunk's beta, the norms of its keys, N, and the inverses of N's diagonal blocks. Except in a
// summary, it also schedules the chunks and reads their decays.
#pragma once
#include "attention/sm90/prepare.cuh"

class KeyWarpgroup : PrepareWarpgroup {
public:
    using PrepareWarpgroup::PrepareWarpgroup;

    __device__ void run() {
        Reader gate = fetch_own_gate(stage);
        if constexpr (kOutputs) start();
        for (; stage.chunk().extent.exists; ++stage.number) {
            prepare(gate);
            // That warp has no gate, and saying so frees its registers.
            if (kOutputs && warp == kSchedulingWarp) stage.shifted(2).schedule(params), gate = {};
            ptx::mbarrier_arrive(stage.in(stage.shared.keyed));
        }
    }

private:
    static constexpr int kBarrier = 1, kDecayWarp = 1, kBetaWarp = kOutputs ? 2 : 0, kCopyingWarp = 3;

    __device__ static void sync() { ptx::named_barrier_sync(kBarrier, kWarpgroupSize); }

    // The first chunk has been scheduled. The query warpgroup issues all later loads.
    __device__ void start() const {
        run_elected(kCopyingWarp, [&](Copies copies) { copies.load_keys(stage), copies.load_queries(stage); });
        if (warp == kSchedulingWarp) stage.shifted(1).schedule(params);
        sync();
        run_elected(kCopyingWarp, [&](Copies copies) { copies.load_keys(stage.shifted(1)); });
    }

    __device__ Reader fetch_own_gate(Stage of) const {
        const Gates& gates = params.problem.gates;
        if (warp != kBetaWarp && (!kOutputs || warp != kDecayWarp)) return {};
        return fetch_gate(kOutputs && warp == kDecayWarp ? gates.log_decay : gates.beta, of);
    }

    __device__ void store_betas(const Reader& reader) const {
        const auto betas = reader.betas(params.problem.gates, stage.chunk().extent.inputs, kDeltaRule);
        store_pair(stage.keys().beta, betas);
        const bool above_one = __any_sync(kFullWarp, betas.at[0] > 1.0f || betas.at[1] > 1.0f);
        if (lane_index() == 0) stage.keys().beta_above_one = above_one;
    }

    __device__ void finish_gate(const Reader& reader) const {
        if (kOutputs && warp == kDecayWarp) {
            store_decays(reader);
        } else if (warp == kBetaWarp) {
            store_betas(reader);
        }
        if constexpr (!kOutputs) stage.wait(stage.shared.gated);
    }

    // Of each row's four lanes, the one that holds its diagonal element of K K^T stores the norm.
    __device__ void store_norms(const Squares& squares) const {
        const float norms[] = {norm_of(squares, 0), norm_of(squares, 1)};
        if (lane_index() % 4 != lane_index() / 8) return;
        stage.keys().k_norm.of_row(warp, 0) = norms[0], stage.keys().k_norm.of_row(warp, 1) = norms[1];
    }

    // The keys' sums of squares are on the diagonal of K K^T.
    __device__ Squares diagonal_of(const ChunkSums& sums) const {
        const auto own = [&](int i) {
            return chosen(warp & 2, chosen(warp & 1, sums(3, i), sums(2, i)), chosen(warp & 1, sums(1, i), sums(0, i)));
        };
        const bool second = lane_index() & 4;
        return {{chosen(second, own(1), own(0)), chosen(second, own(7), own(6))}};
    }

    // Stores this warp's blocks of N left of the diagonal, and returns the diagonal one.
    template <bool kQuick>
    __device__ BlockSum store_kkt(const ChunkSums& sums) const {
        TokenFactors& norms = stage.keys().k_norm;
        StoredBlock* below = &stage.keys().below.at(warp, 0);
        return weigh(sums, {-norms.of_row(warp, 0), -norms.of_row(warp, 1)}, [&](int block, const BlockSum& values) {
            below[block].store(SplitOperand::of(values, kQuick), kQuick);
        });
    }

    // `gate` has this chunk's gate, and gets the next one's.
    __device__ void prepare(Reader& gate) const {
        if (stage.number >= 2) stage.shifted(-2).wait(stage.shared.prepared);
        stage.wait(stage.shared.keys_loaded);
        if (__builtin_expect(needs_cleaning(), false)) clean(stage.k(), kBarrier);
        if constexpr (kDeltaRule) {
            ChunkSums sums(Unset{});
            begin_products();
            sums.add<Major::kInner, Major::kInner>(stage.k(), stage.k(), false);
            commit_products();
            finish_gate(gate);
            finish_products(sums);
            store_norms(diagonal_of(sums));
            sync();
            gate = fetch_own_gate(stage.shifted(1));
            InverseScratch::Diagonal& diagonal = stage.keys().diagonal[warp];
            if (__builtin_expect(inverts_quickly(), true)) {
                const Operand block = Operand::of<f16>(store_kkt<true>(sums));
                if (!kOutputs && warp >= kFirstLateBlock) {
                    diagonal.inverse.store({{}, block}, true);
                } else {
                    diagonal.set_inverse_quickly(block);
                }
            } else {
                diagonal.set(store_kkt<false>(sums));
                diagonal.invert();
            }
        } else {
            finish_gate(gate);
            store_norms(squares_of(stage.k()));
            sync();
            gate = fetch_own_gate(stage.shifted(1));
        }
    }
};
