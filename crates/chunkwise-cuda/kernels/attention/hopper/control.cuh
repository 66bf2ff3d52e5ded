// The errands of a helper's first warp, which has the least of the triangular work: walking the
// schedule, the gates, and all TMA copies of its station.
#pragma once
#include "attention/hopper/layout.cuh"

// A token that decays by more than this counts as exactly this, which is 0 in f32 all the same. That
// bounds the running sums, so that their differences keep the small decays that follow a huge one.
constexpr float kLeastLog2Decay = -150.0f;

class Control {
public:
    // Starts the first turn's loads, and finds its gates. This station takes every other chunk from `first`.
    __device__ void start(const Params& params, Station station, int first) {
        station.notes.cursor.start(params.problem, params.division, lane_index() == 0);
#pragma unroll 1
        for (int turn = 0; turn < 2; ++turn) schedule(params, station.shifted(turn), turn == 0 ? first : kStations);
        load_keys(params, station);
        fetch_gates(params, station.chunk());
        finish_gates(params, station);
        fetch_gates(params, station.shifted(1).chunk());
    }

    // To be called once the last turn is released.
    __device__ void advance(const Params& params, Station station) {
        store_output(params, station.shifted(-1));
        load_keys(params, station.shifted(1));
    }

    // To be called after `advance`, when there is time.
    __device__ void look_ahead(const Params& params, Station station) {
        finish_gates(params, station.shifted(1));
        load_values(params, station);
    }

    // To be called last in a turn: a fence after it would wait for its loads.
    __device__ void prefetch(const Params& params, Station station) {
        schedule(params, station.shifted(2), kStations);
        fetch_gates(params, station.shifted(2).chunk());
    }

    // To be called once the station's final turn is released.
    __device__ void stop(const Params& params, Station station) {
        store_output(params, station.shifted(-1));
        if (lane_index() == 0) ptx::tma_store_wait<0>();
    }

private:
    __device__ static void schedule(const Params& params, Station station, int skipped) {
        if (lane_index() == 0) {
            station.notes.cursor.skip(params.problem, params.division, skipped);
            station.chunk() = station.notes.cursor.chunk();
        }
        __syncwarp();
    }

    __device__ static void load_keys(const Params& params, Station station) {
        const Chunk chunk = station.chunk();
        if (lane_index() != 0 || !chunk.exists) return;
        ptx::mbarrier_arrive_expecting(station.keys_loaded(), 2 * sizeof(KeyTile));
#pragma unroll
        for (int panel = 0; panel < KeyTile::kPanels; ++panel) {
            const int at[] = {panel * kPanelColumns, chunk.token, chunk.key_head, chunk.row};
            ptx::tma_load(station.k().panel[panel], params.k_map, at, station.keys_loaded());
            ptx::tma_load(station.q().panel[panel], params.q_map, at, station.keys_loaded());
        }
    }

    __device__ static void load_values(const Params& params, Station station) {
        if (lane_index() != 0) return;
        const Chunk chunk = station.chunk();
        ptx::tma_store_wait<0>();
        ptx::mbarrier_arrive_expecting(station.notes.values_loaded, sizeof(ValueTile));
#pragma unroll
        for (int panel = 0; panel < ValueTile::kPanels; ++panel) {
            const int at[] = {chunk.column + panel * kPanelColumns, chunk.token, chunk.head, chunk.row};
            ptx::tma_load(station.tiles.values.panel[panel], params.v_map, at, station.notes.values_loaded);
        }
    }

    __device__ static void store_output(const Params& params, Station station) {
        if (lane_index() != 0 || station.turn == ~0u) return;
        const Chunk chunk = station.chunk();
        if (!params.stores_in_bulk(chunk)) return;
#pragma unroll
        for (int panel = 0; panel < ValueTile::kPanels; ++panel) {
            const int at[] = {chunk.column + panel * kPanelColumns, chunk.token, chunk.head, chunk.row};
            ptx::tma_store(params.out_map, at, station.tiles.values.panel[panel]);
        }
        ptx::tma_store_commit();
    }

    // Each lane has two neighbouring tokens.
    __device__ void fetch_gates(const Params& params, const Chunk& chunk) {
        const Gates& gates = params.problem.gates;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int token = 2 * lane_index() + i;
            if (token >= chunk.inputs) continue;
            if (gates.log_decay.present()) {
                raw_decay_[i] =
                    gates.log_decay.fetch(gates.log_decay.offset(chunk.row, chunk.token + token, chunk.head));
            }
            if constexpr (kDeltaRule) {
                raw_beta_[i] = gates.beta.fetch(gates.beta.offset(chunk.row, chunk.token + token, chunk.head));
            }
        }
    }

    __device__ void finish_gates(const Params& params, Station station) const {
        const Gates& gates = params.problem.gates;
        const Chunk& chunk = station.chunk();
        const int lane = lane_index();
        float log2_decay[2] = {}, beta[2] = {};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            if (2 * lane + i >= chunk.inputs) continue;
            if (gates.log_decay.present()) {
                const float log_decay = gates.log_decay_of(gates.log_decay.decode(raw_decay_[i]), chunk.gate);
                log2_decay[i] = larger(kLog2E * log_decay, kLeastLog2Decay);
            }
            beta[i] = kDeltaRule ? gates.beta_of(gates.beta.decode(raw_beta_[i])) : 1.0f;
        }
        float through = log2_decay[0] + log2_decay[1];
#pragma unroll
        for (int step = 1; step < kWarpSize; step *= 2) {
            const float earlier = __shfl_up_sync(kFullWarp, through, step);
            if (lane >= step) through += earlier;
        }
        const float before = __shfl_up_sync(kFullWarp, through, 1);
        const bool overshoots = __any_sync(kFullWarp, beta[0] > 1.0f || beta[1] > 1.0f);
        Factors& factors = station.factors();
        factors.log2_decay[2 * lane] = (lane == 0 ? 0.0f : before) + log2_decay[0];
        factors.log2_decay[2 * lane + 1] = through;
        factors.write[2 * lane] = beta[0];
        factors.write[2 * lane + 1] = beta[1];
        if (lane == kWarpSize - 1) {
            factors.chunk_decay = ptx::exp2(through);
            factors.overshoots = overshoots;
            factors.near_overshoot = overshoots || (station.turn > 0 && station.shifted(-1).factors().overshoots);
        }
    }

    u32 raw_decay_[2] = {}, raw_beta_[2] = {};
};
