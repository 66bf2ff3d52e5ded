// The key warpgroup: a chunk's place, its gates, the norms of its keys, N, and the inverses of N's diagonal blocks.
#pragma once
#include "attention/sm90/prepare.cuh"

class KeyWarpgroup : PrepareWarpgroup {
public:
    using PrepareWarpgroup::PrepareWarpgroup;

    __device__ void run() {
        Reader gate = start();
        for (; stage.chunk().extent.exists; ++stage.number) {
            prepare(gate);
            // That warp has no gate, and saying so frees its registers.
            if (warp == kSchedulingWarp) stage.shifted(2).schedule(params), gate = {};
            ptx::mbarrier_arrive(stage.in(stage.shared.keyed));
        }
    }

private:
    using Reader = GateReader<kChunkLen>;

    static constexpr int kBarrier = 1, kDecayWarp = 1, kBetaWarp = 2, kCopyingWarp = 3;

    __device__ static void sync() { ptx::named_barrier_sync(kBarrier, kWarpgroupSize); }

    // The first chunk has been scheduled. The query warpgroup issues all later loads.
    __device__ Reader start() const {
        const Reader gate = fetch_gate(stage);
        run_elected(kCopyingWarp, [&](Copies copies) { copies.load_keys(stage), copies.load_queries(stage); });
        if (warp == kSchedulingWarp) stage.shifted(1).schedule(params);
        sync();
        run_elected(kCopyingWarp, [&](Copies copies) { copies.load_keys(stage.shifted(1)); });
        return gate;
    }

    __device__ Reader fetch_gate(Stage of) const {
        const Gates& gates = params.problem.gates;
        const Chunk& chunk = of.chunk();
        Reader reader;
        if (warp == kDecayWarp || warp == kBetaWarp) {
            reader.fetch(warp == kDecayWarp ? gates.log_decay : gates.beta, chunk.row, chunk.token, chunk.head,
                         chunk.extent.inputs);
        }
        return reader;
    }

    __device__ void finish_gate(const Reader& reader) const {
        const Gates& gates = params.problem.gates;
        const int inputs = stage.chunk().extent.inputs;
        KeyResults& keys = stage.keys();
        if (warp == kDecayWarp) {
            store_pair(keys.log2_decay, reader.log2_decays(gates, stage.chunk().gate, inputs));
        } else if (warp == kBetaWarp) {
            const auto betas = reader.betas(gates, inputs, kDeltaRule);
            store_pair(keys.beta, betas);
            const bool above_one = __any_sync(kFullWarp, betas.at[0] > 1.0f || betas.at[1] > 1.0f);
            if (lane_index() == 0) keys.beta_above_one = above_one;
        }
    }

    __device__ static void store_pair(TokenFactors& target, Reader::Values values) {
        const u32 lane = lane_index();
        reinterpret_cast<Reader::Values*>(&target)[lane & 24 | lane % 4 * 2 | lane / 4 % 2] = values;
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
        KeyResults& keys = stage.keys();
        StoredBlock* below = &keys.below.at(warp, 0);
        return weigh(
            sums, {-keys.k_norm.of_row(warp, 0), -keys.k_norm.of_row(warp, 1)},
            [&](int block, const BlockSum& values) { below[block].store(SplitOperand::of(values, kQuick), kQuick); });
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
            gate = fetch_gate(stage.shifted(1));
            InverseScratch::Diagonal& diagonal = stage.keys().diagonal[warp];
            if (__builtin_expect(inverts_quickly(), true)) {
                const Operand block = Operand::of<f16>(store_kkt<true>(sums));
                if constexpr (kQueryWarpsInvert) {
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
            gate = fetch_gate(stage.shifted(1));
        }
    }
};
