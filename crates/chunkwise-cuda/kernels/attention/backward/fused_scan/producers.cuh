// The producer warps of `fused_scan.cu`. Each does one of these two jobs.
#pragma once
#include "attention/backward/fused_scan/layout.cuh"
#include "attention/backward/prepare/largest.cuh"

struct Producer {
    const Params& params;
    Shared& shared;

    // Loads q and k, and reads the gates.
    __device__ void load_keys() const {
        const Task& task = shared.task;
#pragma unroll 1
        for (int step = 0; step < task.steps; ++step) {
            wait_for_step(shared.keys_released, step - Shared::kKeyStages);
            Batch::request(params, at_step(shared.keys_loaded, step), task.chunk_at(step), 0, [&](Batch& batch) {
                const int key_head = u32(task.head) / u32(params.problem.group);
                batch.add(at_step(shared.k, step), kKeyTiles, Source::kK, key_head, 0);
                batch.add(at_step(shared.q, step), kKeyTiles, Source::kQ, key_head, 0);
            });
            at_step(shared.gates, step).read(params, task.chunk_at(step), task.head);
            ptx::cp_async_wait<0>();
            ptx::async_proxy_fence();
            ptx::mbarrier_arrive(at_step(shared.gated, step));
        }
    }

    // Loads do into one stage, and stores dv from it. With f16 inputs it also chooses the units of those steps.
    __device__ void move_values(int stage) const {
        const Task& task = shared.task;
#pragma unroll 1
        for (int step = stage; step < task.steps + Shared::kStages; step += Shared::kStages) {
            if (const int done = step - Shared::kStages; done >= 0) {
                wait_for_step(shared.released, done);
                store_scan_results<kGroups, true>(params, kReverse, shared.values[stage], task.chunk_at(done),
                                                  task.head, 0);
                if constexpr (kScaled) {
                    const float largest = Shared::largest_of(shared.largest_values[stage]);
                    if (lane_index() == 0)
                        params.records[task.place_at(params, done)].bounds.values[kForward] = largest;
                }
                finish_stores();
            }
            if (step >= task.steps) break;
            Batch::request(params, shared.values_loaded[stage], task.chunk_at(step), 0, [&](Batch& batch) {
                batch.add(shared.values[stage], kGroups, Source::kDOut, task.head, 0);
            });
            if constexpr (kScaled) {
                const Rows v(params.scans[kForward].values, task.chunk_at(step), task.head, params.problem.value_dim);
#pragma unroll
                for (int tile = 0; tile < kGroups; ++tile) v.prefetch(tile);
            }
            ptx::cp_async_wait<0>();
            ptx::async_proxy_fence();
            shared.values_loaded[stage].wait(step / Shared::kStages);
            const float largest = kScaled ? largest_in(shared.values[stage]) : 0.0f;
            wait_for_step(shared.prepared, step);
            if constexpr (kScaled) choose_units(step, largest);
            ptx::mbarrier_arrive(shared.ready[stage]);
        }
    }

private:
    __device__ static float largest_in(const Tile (&tiles)[kGroups]) {
        u32 largest = 0;
        __syncwarp();
#pragma unroll 4
        for (u32 i = lane_index(); i < sizeof(tiles) / sizeof(Vec128); i += kWarpSize) {
            const Vec128 vec = reinterpret_cast<const Vec128*>(tiles)[i];
            largest = ptx::max_abs_f16(largest, ptx::max_abs_f16(ptx::max_abs_f16(vec.at[0], vec.at[1]),
                                                                 ptx::max_abs_f16(vec.at[2], vec.at[3])));
        }
        return largest_of_pairs(largest);
    }

    __device__ void choose_units(int step, float largest) const {
        wait_for_step(shared.ready, step - 1);
        const StateBound before = step == 0 ? shared.first_bound() : shared.running;
        __syncwarp();
        if (lane_index() > 0) return;
        Bounds& bounds = at_step(shared.bounds, step);
        ScanFactors& factors = at_step(shared.factors, step);
        Record& record = params.records[shared.task.place_at(params, step)];
        bounds.values[kReverse] = largest;
        const BoundedStep bounded = {params, kReverse, bounds, factors.decay};
        const float length = fmaf(factors.decay, before.length, bounded.added()), unit = bounded.unit_after(length);
        bounded.store(before, unit, record.meta.units[kReverse], factors.scales[kReverse]);
        shared.running = {length, unit};
        Bounds& kept = record.bounds;
        kept.k = bounds.k, kept.write = bounds.write;
        kept.growth[kForward] = bounds.growth[kForward], kept.carried[kForward] = bounds.carried[kForward];
    }
};
