// A helper's errands: walking the schedule, the gates, and all TMA copies of its station.
#pragma once
#include "attention/hopper/layout.cuh"
#include "ptx/global.cuh"

struct Errands {
    const Params& params;

    __device__ void schedule(Station station, int skipped) const {
        station.notes.cursor.skip(params.problem, params.division, skipped);
        station.chunk() = station.notes.cursor.chunk();
    }

    __device__ void load_keys(Station station) const {
        const Chunk chunk = station.chunk();
        if (!chunk.extent.exists) return;
        ptx::mbarrier_arrive_expecting(station.keys_loaded(), (kOutputs ? 2 : 1) * sizeof(KeyTile));
        load_tile(station.k(), params.k_map, chunk, chunk.key_head, 0, station.keys_loaded());
        if constexpr (kOutputs) load_tile(station.q(), params.q_map, chunk, chunk.key_head, 0, station.keys_loaded());
    }

    __device__ void load_values(Station station) const {
        const Chunk chunk = station.chunk();
        ptx::tma_store_wait<0>();
        ptx::mbarrier_arrive_expecting(station.notes.values_loaded, sizeof(ValueTile));
        load_tile(station.tiles.values, params.v_map, chunk, chunk.head, chunk.column, station.notes.values_loaded);
    }

    __device__ void store_last_output(Station station) const {
        if (kOutputs && station.turn > 0) store_tile(params, station.shifted(-1).chunk(), station.tiles.values);
    }
};

// A warp's fetch of one gate value for each token of a chunk. Each lane has two neighbouring tokens.
class GateReader {
public:
    // Also asks L2 for the tokens that the station is likely to take next.
    __device__ void fetch(const Tensor<4>& tensor, const Chunk& chunk, const Sequences& sequences) {
        const int inputs = chunk.extent.inputs;
        if (!tensor.present() || inputs == 0) return;
        const i64 head = tensor.offset(chunk.row, 0, chunk.head);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const u32 own = chunk.token + smaller(token(i), inputs - 1);
            raw_[i] = tensor.fetch(head + own * tensor.stride[1]);
            const u32 ahead = smaller(own + kStations * kChunkLen, u32(sequences.tokens) - 1);
            ptx::prefetch(tensor.address(head + ahead * tensor.stride[1]));
        }
    }

    __device__ void finish_beta(const Gates& gates, Station station) const {
        const int inputs = station.chunk().extent.inputs;
        bool overshoots = false;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const float beta = token(i) >= inputs ? 0.0f
                               : kDeltaRule       ? gates.beta_of(gates.beta.decode(raw_[i]))
                                                  : 1.0f;
            station.weights().write[token(i)] = beta;
            overshoots |= beta > 1.0f;
        }
        overshoots = __any_sync(kFullWarp, overshoots);
        if (lane_index() == 0) station.weights().overshoots = overshoots;
    }

    __device__ void finish_decay(const Gates& gates, Station station) const {
        const int lane = lane_index(), inputs = station.chunk().extent.inputs;
        float values[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const float log_decay = gates.log_decay_of(gates.log_decay.decode(raw_[i]), station.chunk().gate);
            values[i] = token(i) < inputs ? larger(kLog2E * log_decay, kLeastLog2Decay) : 0.0f;
        }
        float through = values[0] + values[1];
#pragma unroll
        for (int step = 1; step < kWarpSize; step *= 2) {
            const float earlier = __shfl_up_sync(kFullWarp, through, step);
            if (lane >= step) through += earlier;
        }
        const float before = __shfl_up_sync(kFullWarp, through, 1);
        station.weights().log2_decay[token(0)] = (lane == 0 ? 0.0f : before) + values[0];
        station.weights().log2_decay[token(1)] = through;
    }

private:
    __device__ static int token(int i) { return 2 * lane_index() + i; }

    Fetched raw_[2] = {};  // 0 for an absent tensor
};
