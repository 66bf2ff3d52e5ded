// Reads the gates. A warpgroup's first warp reads the decays and the second beta, since their rows of T are the
// shortest. Any warp may call the functions, which do nothing in the others.
#pragma once
#include "attention/sm90/layout.cuh"

class GateWarps {
public:
    __device__ explicit GateWarps(const Params& params) : gates_(params.problem.gates) {}

    // Starts loading a chunk's gates.
    __device__ void fetch(int warp, const Chunk& chunk) {
        if (warp >= kGateWarps) return;
        const Tensor<4>& gate = warp == kDecayWarp ? gates_.log_decay : gates_.beta;
        reader_.fetch(gate, chunk.row, chunk.token, chunk.head, chunk.extent.inputs);
    }

    // Stores the gates that were fetched for a chunk, and fetches those of the next one.
    __device__ void pass(int warp, Stage of) {
        if (warp >= kGateWarps) return;
        const Chunk next = of.shifted(1).chunk();
        store(warp, of);
        fetch(warp, next);
    }

    // The same without the fetch.
    __device__ void store(int warp, Stage of) const {
        if (warp >= kGateWarps) return;
        const Chunk chunk = of.chunk();
        ChunkGates& target = of.gates();
        if (warp == kDecayWarp) {
            const float deferred = kDefersDecay ? deferred_before(of, chunk) : 0.0f;
            const auto through = reader_.log2_decays(gates_, chunk.gate, chunk.extent.inputs, chunk.token);
            store_pair(target.log2_decay, through);
            if (lane_index() % 8 == 7) target.block_ends.at[lane_index() / 8] = through.at[1];
            if (kDefersDecay && lane_index() == kWarpSize - 1) {
                const float all = through.at[1] + deferred;
                const bool defers = chunk.extent.to == Link::kRegisters && all >= kMinDeferredLog2 && all <= 0.0f;
                target.deferred = deferred, target.applied = defers ? 0.0f : all,
                target.still_deferred = defers ? all : 0.0f;
            }
        } else {
            const auto betas = reader_.betas(gates_, chunk.extent.inputs, kDeltaRule);
            store_pair(target.beta, betas);
            const bool above_one = __any_sync(kFullWarp, betas.at[0] > 1.0f || betas.at[1] > 1.0f);
            if (lane_index() == 0) target.beta_above_one = above_one;
        }
        ptx::mbarrier_arrive(of.in(of.shared.gated));
    }

private:
    using Reader = GateReader<kChunkLen, kUpdates>;
    static constexpr int kDecayWarp = 0;

    __device__ static float deferred_before(Stage of, const Chunk& chunk) {
        // The other warpgroup reads the previous chunk's gates. This wait also keeps those of a later one from
        // replacing them.
        const Stage previous = of.shifted(-1);
        previous.wait(of.shared.gated);
        return chunk.extent.from == Link::kRegisters && chunk.extent.exists ? previous.gates().still_deferred : 0.0f;
    }

    __device__ static void store_pair(TokenFactors& target, Reader::Values values) {
        const u32 lane = lane_index();
        reinterpret_cast<Reader::Values*>(&target)[lane & 24 | lane % 4 * 2 | lane / 4 % 2] = values;
    }

    const Gates& gates_;
    // Only loads may write it, or ptxas copies its registers and waits for those loads.
    Reader reader_;
};
