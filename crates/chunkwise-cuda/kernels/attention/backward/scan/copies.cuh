// A scan's copies between global memory and its stages.
#pragma once
#include "attention/backward/scan/layout.cuh"

template <Direction kDirection>
struct StageCopies {
    static constexpr bool kReversed = kDirection == kReverse;
    // A decay per channel leaves room for two stages, which do not hide the memory's latency from a narrow block. Wide
    // ones are bound by its bandwidth.
    static constexpr bool kPrefetches = kPerChannel && kGroups == 1 && kReversed;
    const Params& params;
    Shared& shared;

    __device__ const Record& record_at(int step) const {
        return params.records[params.place_of(shared.task.chunk_at(step).slot, shared.task.head)];
    }

    __device__ bool beta_above_one(int step) const {
        return record_at(smaller(step, shared.task.steps - 1)).factors.beta_above_one;
    }

    // Starts loading a step's stage. It calls `before_values()` before it overwrites the tiles of the values.
    template <class BeforeValues>
    __device__ void request(int step, bool beta_above_one, BeforeValues before_values) const {
        const Task& task = shared.task;
        Stage& stage = shared.stages[step % kStages];
        StageFactors& factors = shared.factors[step % kStages];
        const Chunk chunk = task.chunk_at(step);
        const u32 place = params.place_of(chunk.slot, task.head);
        const Record& record = params.records[place];
        Batch::request(params, shared.loaded[step % kStages], chunk, warp_index(), [&](Batch& batch) {
            if constexpr (kPerChannel) {
                const int tile_count = tiles_of(params.problem.key_dim);
                const auto add = [&](Tile* keys, Decayed kind) {
                    batch.add(keys, kKeyTiles, decayed_tiles(params, place, kind), tile_count);
                };
                add(stage.read_keys(), kReadKeys);
                add(stage.carried_keys(), kCarriedKeys);
                if constexpr (kReversed) add(stage.q, kReadQueries);
                batch.add_bytes(&factors.channels, &record.channel_decay, tile_count * kTileColumns * sizeof(float));
            } else {
                batch.add(stage.read_keys(), kKeyTiles, Source::kK, task.key_head, 0);
                if constexpr (kReversed) batch.add(stage.q, kKeyTiles, Source::kQ, task.key_head, 0);
            }
            batch.add_struct(factors.tokens, record.factors);
            if constexpr (kReversed) batch.add(stage.a, record.a);
            if (params.delta_rule()) batch.add(stage.t, record.t);
            if (beta_above_one) batch.add(stage.t_low, record.t_low);
            batch.call(before_values);
            batch.add(stage.values, kGroups, kReversed ? Source::kDOut : Source::kV, task.head, task.first_tile);
        });
    }

    // Asks L2 for what a step loads.
    __device__ void prefetch(int step) const {
        static_assert(kPrefetches);
        const Task& task = shared.task;
        if (step >= task.steps || !ptx::elect_one()) return;
        const Chunk chunk = task.chunk_at(step), rows = params.within(Source::kDOut, chunk);
        const u32 place = params.place_of(chunk.slot, task.head),
                  bytes = tiles_of(params.problem.key_dim) * sizeof(Tile);
        const auto part = [](const auto& field) { ptx::bulk_prefetch(&field, sizeof(field)); };
        const Record& record = params.records[place];
        const auto tiles = [&](Decayed kind) { ptx::bulk_prefetch(decayed_tiles(params, place, kind), bytes); };
        tiles(kReadKeys), tiles(kCarriedKeys), tiles(kReadQueries), part(record.a);
        if (params.delta_rule()) part(record.t);
        part(record.factors), part(record.channel_decay);
        if (params.mapped)
            ptx::tma_prefetch(params.maps[int(Source::kDOut)],
                              {kTileColumns * task.first_tile, rows.token, task.head, rows.row});
    }

    __device__ void store_results(int step) const {
        const Task& task = shared.task;
        if (!task.keeps_step(step) || (!kReversed && !params.delta_rule())) return;
        store_scan_results<kGroups, kHasProducers>(params, kDirection, shared.stages[step % kStages].values,
                                                   task.chunk_at(step), task.head, task.first_tile);
    }

    // A producer warp's loop. It has one stage to itself, so it can wait for all of that stage's copies.
    __device__ void produce(int stage) const {
        const int steps = shared.task.steps;
#pragma unroll 1
        for (int step = stage; step < steps + kStages; step += kStages) {
            const bool needs_low_part = beta_above_one(step);
            if (step >= kStages) {
                ptx::mbarrier_wait(shared.released[stage], (step / kStages - 1) % 2);
                store_results(step - kStages);
                __syncwarp();
            }
            if (step >= steps) break;
            // A scan that only makes checkpoints has time to spare, so it leaves the bandwidth to the reverse scans.
            if (!kReversed && kStages > 2 && !shared.task.keeps && !params.marks && step >= 2)
                ptx::mbarrier_wait(shared.released[(step - 2) % kStages], (step - 2) / kStages % 2);
            request(step, needs_low_part, [] { finish_stores(); });
            if constexpr (kPrefetches) prefetch(step + 1);
            __syncwarp();
            ptx::cp_async_wait<0>();
            ptx::async_proxy_fence();
            shared.loaded[stage].wait(step / kStages);
            ptx::mbarrier_arrive(shared.copied[stage]);
        }
        finish_stores();
    }
};
