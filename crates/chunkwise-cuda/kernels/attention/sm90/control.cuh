// The work that three warps of the query or support warpgroup do between two chunks, for a later one: one schedules the
// chunks, and two read the gates. Their rows of T are the short ones, so they have the time.
#pragma once
#include "attention/sm90/prepare.cuh"

class ControlWarpgroup : protected PrepareWarpgroup {
public:
    using PrepareWarpgroup::PrepareWarpgroup;

protected:
    // The loading warp must read a gate, since only those warps wait to see the latest scheduled chunk.
    static constexpr int kDecayWarp = 0, kBetaWarp = 1, kLoadingWarp = kBetaWarp;
    static constexpr int kLead = 2;  // by how many chunks the gates and the loads of k are ahead

    // Does what the chunks before the first would have done. The first has been scheduled.
    __device__ void start() {
        if (has_gate()) fetch_gate(stage);
#pragma unroll 1
        for (int ahead = 0; ahead < kLead; ++ahead) {
            if (warp == kLoadingWarp) {
                run_elected([&, copies = Copies(params, stage.shifted(ahead))] {
                    copies.load_keys();
                    if (kOutputs && ahead == 0) copies.load_queries();
                });
            }
            control(stage.shifted(ahead));
        }
        clear_above_diagonals(warp);
    }

    // Stores the gates of a chunk, schedules the next one, and starts loading its gates.
    __device__ void control(Stage of) {
        if (!has_gate()) {
            // Saying that this warp has no gate frees its registers.
            gate_ = {};
            if (warp != kSchedulingWarp) return;
            of.shifted(1).schedule(params);
            ptx::mbarrier_arrive(of.in(stage.shared.gated));
            return run_elected([&] { Copies(params, of.shifted(1)).prefetch(); });
        }
        if (warp == kDecayWarp) {
            store_decays(of);
        } else {
            store_betas(of);
        }
        ptx::mbarrier_arrive(of.in(stage.shared.gated));
        of.wait(stage.shared.gated);
        fetch_gate(of.shifted(1));
    }

private:
    using Reader = GateReader<kChunkLen, kUpdates>;

    __device__ bool has_gate() const { return warp < kSchedulingWarp; }

    __device__ void fetch_gate(Stage of) {
        const Gates& gates = params.problem.gates;
        const Chunk& chunk = of.chunk();
        gate_ = {};
        gate_.fetch(warp == kDecayWarp ? gates.log_decay : gates.beta, chunk.row, chunk.token, chunk.head,
                    chunk.extent.inputs);
    }

    __device__ static void store_pair(TokenFactors& target, Reader::Values values) {
        const u32 lane = lane_index();
        reinterpret_cast<Reader::Values*>(&target)[lane & 24 | lane % 4 * 2 | lane / 4 % 2] = values;
    }

    __device__ void store_decays(Stage of) const {
        const Chunk& chunk = of.chunk();
        const Reader::Values through =
            gate_.log2_decays(params.problem.gates, chunk.gate, chunk.extent.inputs, chunk.token);
        store_pair(of.gates().log2_decay, through);
        if (lane_index() % 8 == 7) of.gates().block_ends.at[lane_index() / 8] = through.at[1];
    }

    __device__ void store_betas(Stage of) const {
        const Reader::Values betas = gate_.betas(params.problem.gates, of.chunk().extent.inputs, kDeltaRule);
        store_pair(of.gates().beta, betas);
        const bool above_one = __any_sync(kFullWarp, betas.at[0] > 1.0f || betas.at[1] > 1.0f);
        if (lane_index() == 0) of.gates().beta_above_one = above_one;
    }

    Reader gate_;  // of the next chunk to be stored
};
