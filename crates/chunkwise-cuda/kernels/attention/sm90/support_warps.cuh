// The support warpgroup, which replaces the query warpgroup in a summary. With no A to compute, it has the time to take
// over some of the key warpgroup's work. Each of its warps runs a loop of its own:
//
//   - The first two invert a diagonal block of N each, and compute the long rows of T.
//   - The third loads v, and computes the short rows and the state warps' factors.
//   - The fourth, the control warp, schedules the chunks, loads k, and reads the decays.
#pragma once
#include "attention/sm90/prepare.cuh"

class SupportWarpgroup : PrepareWarpgroup {
public:
    using PrepareWarpgroup::PrepareWarpgroup;

    __device__ void run() {
        if (warp == kRowWarps) return control();
        for_each_row([&](int row) { clear_above_diagonals(row); });
        for (; stage.chunk().extent.exists; ++stage.number) {
            if (warp == kCopyingWarp) {
                wait_for_stages();
                run_elected(warp, [&](Copies copies) { copies.load_values(stage); });
                stage.wait(stage.shared.keyed);
                store_factors();
            } else {
                stage.wait(stage.shared.keyed);
                if constexpr (kDeltaRule) invert_late_block();
                wait_for_stages();
            }
            if constexpr (kDeltaRule) for_each_row([&](int row) { store_row_of_t(row); });
            publish();
        }
    }

private:
    static constexpr int kBarrier = 3, kCopyingWarp = kRowWarps - 1;

    template <class Use>
    __device__ void for_each_row(Use use) const {
#pragma unroll 1
        for (int row = kChunkBlocks - 1 - warp;; row = 0) {
            use(row);
            if (row != 1) return;
        }
    }

    __device__ void invert_late_block() const {
        if (!inverts_quickly()) return;
        InverseScratch::Diagonal& diagonal = stage.keys().diagonal[kChunkBlocks - 1 - warp];
        diagonal.set_inverse_quickly(diagonal.inverse.load<ptx::Orientation::kAsStored>(true).low);
        ptx::named_barrier_sync(kBarrier, 2 * kWarpSize);
    }

    // All but `q_read`. Each lane has two tokens.
    __device__ void store_factors() const {
        using Pair = Vector<float, 2>;
        KeyResults& keys = stage.keys();
        Factors& factors = stage.factors();
        const auto own = [](TokenFactors& of) -> Pair& { return reinterpret_cast<Pair*>(&of)[lane_index()]; };
        const Pair norms = own(keys.k_norm), betas = own(keys.beta), through = own(keys.log2_decay);
        const float last = keys.log2_decay[kChunkLen - 1];
        const auto found = [&](int i) { return DecayFactors::of(0.0f, norms.at[i], betas.at[i], through.at[i], last); };
        const DecayFactors first = found(0), second = found(1);
        own(factors.k_read) = {{first.k_read, second.k_read}};
        own(factors.carry) = {{first.carry, second.carry}};
        if (lane_index() == kWarpSize - 1)
            factors.chunk_decay = second.from_start, factors.beta_above_one = keys.beta_above_one;
    }

    // The first chunk has been scheduled. This warp runs as far ahead as the stages of k allow.
    __device__ void control() {
        constexpr u32 kAhead = Shared::kKeyStages;
        const Tensor<4>& log_decay = params.problem.gates.log_decay;
        Reader decays = fetch_gate(log_decay, stage);
        for (;; ++stage.number) {
            if (stage.number >= kAhead) stage.shifted(-int(kAhead)).wait(stage.shared.released);
            run_elected(warp, [&](Copies copies) { copies.load_keys(stage); });
            if (!stage.chunk().extent.exists) return;
            const Stage next = stage.shifted(1);
            next.schedule(params);
            const Reader next_decays = fetch_gate(log_decay, next);
            store_decays(decays);
            ptx::mbarrier_arrive(stage.in(stage.shared.gated));
            decays = next_decays;
        }
    }
};
