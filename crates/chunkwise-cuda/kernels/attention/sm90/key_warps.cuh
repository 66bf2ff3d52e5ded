// The key warpgroup: a chunk's place, its gates, the norms of its keys, N, and the inverses of N's diagonal blocks.
#pragma once
#include "attention/sm90/prepare.cuh"
#include "ptx/global.cuh"

class KeyWarpgroup : PrepareWarpgroup {
public:
    __device__ static void run(const Params& params) {
        Reader gate = KeyWarpgroup(params, 0).start();
        for (u32 number = 0; Stage::of(number).chunk().extent.exists; ++number) {
            KeyWarpgroup(params, number).prepare(gate);
            KeyWarpgroup(params, number).publish();
        }
    }

private:
    using PrepareWarpgroup::PrepareWarpgroup;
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

    __device__ void prefetch_gates(Stage of) const {
        const Gates& gates = params.problem.gates;
        const Chunk& chunk = of.chunk();
#pragma unroll 1
        for (int token = lane_index(); token < chunk.extent.inputs; token += kWarpSize) {
            const auto prefetch = [&](const Tensor<4>& tensor) {
                if (tensor.present())
                    ptx::prefetch(tensor.address(tensor.offset(chunk.row, chunk.token + token, chunk.head)));
            };
            prefetch(gates.log_decay), prefetch(gates.beta);
        }
    }

    __device__ void finish_gate(const Reader& reader) const {
        const Gates& gates = params.problem.gates;
        const int inputs = stage.chunk().extent.inputs;
        KeyResults& keys = stage.keys();
        if (warp == kDecayWarp) {
            store_pair(keys.log2_decay, reader.log2_decays(gates, stage.chunk().gate, inputs));
        } else {
            const auto betas = reader.betas(gates, inputs, kDeltaRule);
            store_pair(keys.beta, betas);
            const bool above_one = __any_sync(kFullWarp, betas.at[0] > 1.0f || betas.at[1] > 1.0f);
            if (lane_index() == 0) keys.beta_above_one = above_one;
        }
    }

    __device__ static void store_pair(TokenFactors& target, Reader::Values values) {
        *reinterpret_cast<Reader::Values*>(&target[Reader::token()]) = values;
    }

    // These jobs are done while the product is in flight.
    __device__ void do_own_job(const Reader& gate) const {
        if (warp == kCopyingWarp) {
            if (stage.number > 0) stage.shifted(-1).wait(stage.shared.keyed);
            run_elected(warp, [&](Copies copies) { copies.prefetch(stage.shifted(1)); });
            prefetch_gates(stage.shifted(1));
        } else if (warp != kSchedulingWarp) {
            finish_gate(gate);
        }
    }

    // Takes the keys' sums of squares from the diagonal of K K^T. Eight lanes hold two of those each.
    __device__ void store_norms(const ChunkSums& sums) const {
        const bool second = row_in_block(0) % 2;
#pragma unroll
        for (int i = 0; i < 8; i += 6) {
            float squares = 0.0f;
#pragma unroll
            for (int block = 0; block < kChunkBlocks; ++block)
                squares = chosen(block == warp, chosen(second, sums(block, i + 1), sums(block, i)), squares);
            const int token = kBlock * warp + row_in_block(i);
            if (lane_index() % 4 == lane_index() / 8) stage.keys().k_norm[token] = norm_of(squares, token);
        }
    }

    __device__ void store_kkt(const ChunkSums& sums) const {
        KeyResults& keys = stage.keys();
        const int top = kBlock * warp + row_in_block(0);
        const bool quick = inverts_quickly();
        StoredBlock* below = &keys.below.at(warp, 0);
        weigh(sums, {-keys.k_norm[top], -keys.k_norm[top + 8]}, [&](int block, const BlockSum& values) {
            if (block == warp || block == kChunkBlocks - 1) {
                keys.diagonal[warp].set(values);
            } else if (quick) {
                below[block].store(SplitOperand::of(values, true), true);
            } else {
                below[block].store(SplitOperand::of(values));
            }
        });
    }

    // The next chunk's gates come from memory meanwhile.
    __device__ void invert(Reader& gate) const {
        gate = fetch_gate(stage.shifted(1));
        stage.keys().diagonal[warp].invert(inverts_quickly());
    }

    __device__ void publish() const {
        if (warp == kSchedulingWarp) stage.shifted(2).schedule(params);
        ptx::mbarrier_arrive(stage.in(stage.shared.keyed));
    }

    __device__ void prepare(Reader& gate) const {
        if (stage.number >= 2) stage.shifted(-2).wait(stage.shared.prepared);
        stage.wait(stage.shared.keys_loaded);
        if (needs_cleaning()) clean(stage.k(), kBarrier);
        if constexpr (kDeltaRule) {
            ChunkSums sums(Unset{});
            begin_products();
            sums.add<Major::kInner, Major::kInner>(stage.k(), stage.k(), false);
            commit_products();
            do_own_job(gate);
            finish_products(sums);
            store_norms(sums);
            sync();
            KeyWarpgroup(params, stage.number).store_kkt(sums);
            KeyWarpgroup(params, stage.number).invert(gate);
        } else {
            do_own_job(gate);
            const float norm = norm_of(squares(stage.k()), token());
            if (lane_index() < kBlock) stage.keys().k_norm[token()] = norm;
            sync();
            gate = fetch_gate(stage.shifted(1));
        }
    }
};
