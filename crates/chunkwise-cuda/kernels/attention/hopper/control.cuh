// A helper's errands: walking the schedule, the gates, and all TMA copies of its station. They go to
// the two warps that have the least of the triangular work.
#pragma once
#include "attention/hopper/layout.cuh"

// One thread runs these, always the same.
struct Errands {
    const Params& params;

    __device__ void schedule(Station station, int skipped) const {
        station.notes.cursor.skip(params.problem, params.division, skipped);
        station.chunk() = station.notes.cursor.chunk();
    }

    __device__ void load_keys(Station station) const {
        const Chunk chunk = station.chunk();
        if (!chunk.extent.exists) return;
        ptx::mbarrier_arrive_expecting(station.keys_loaded(), 2 * sizeof(KeyTile));
        load_tile(station.k(), params.k_map, chunk, chunk.key_head, 0, station.keys_loaded());
        load_tile(station.q(), params.q_map, chunk, chunk.key_head, 0, station.keys_loaded());
    }

    __device__ void load_values(Station station) const {
        const Chunk chunk = station.chunk();
        ptx::tma_store_wait<0>();
        ptx::mbarrier_arrive_expecting(station.notes.values_loaded, sizeof(ValueTile));
        load_tile(station.tiles.values, params.v_map, chunk, chunk.head, chunk.column, station.notes.values_loaded);
    }

    __device__ void store_last_output(Station station) const {
        if (station.turn > 0) store_tile(params, station.shifted(-1).chunk(), station.tiles.values);
    }
};

// A warp's fetch of one gate value for each token of a chunk. Each lane has two neighbouring tokens.
class GateReader {
public:
    __device__ GateReader(const Tensor<4>& tensor, const Chunk& chunk) : tensor_(tensor), inputs_(chunk.extent.inputs) {
        if (!tensor.present() || inputs_ == 0) return;
        const i64 first = tensor.offset(chunk.row, chunk.token, chunk.head);
#pragma unroll
        for (int i = 0; i < 2; ++i) raw_[i] = tensor.fetch(first + smaller(token(i), inputs_ - 1) * tensor.stride[1]);
    }

    __device__ void finish_beta(const Gates& gates, Station station) const {
        bool overshoots = false;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const float beta = token(i) >= inputs_ ? 0.0f : kDeltaRule ? gates.beta_of(tensor_.decode(raw_[i])) : 1.0f;
            station.weights().write[token(i)] = beta;
            overshoots |= beta > 1.0f;
        }
        overshoots = __any_sync(kFullWarp, overshoots);
        if (lane_index() == 0) station.weights().overshoots = overshoots;
    }

    __device__ void finish_decay(const Gates& gates, Station station) const {
        const int lane = lane_index();
        float values[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const float log_decay = gates.log_decay_of(tensor_.decode(raw_[i]), station.chunk().gate);
            values[i] = token(i) < inputs_ ? larger(kLog2E * log_decay, kLeastLog2Decay) : 0.0f;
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

    const Tensor<4>& tensor_;
    int inputs_;
    Fetched raw_[2] = {};  // 0 for an absent tensor
};
