// The warps that fill the pipeline stages: one for q and k, one for the values and outputs, and two for the gates.
// Each has one short job, since a warp that runs alone takes several cycles for an instruction.
#pragma once
#include "attention/ssd/scan/layout.cuh"

// How many chunks ahead of a load L2 is asked for its data. The stages alone keep too few bytes in flight.
constexpr int kPrefetchDistance = 2;

__device__ inline void run_key_warp(const Params& p, Shared& shared) {
    const Unit unit(p);
    const bool prefetches = unit.first_slice == unit.key_head * p.slices.per_key_head;
    StagePosition position;
    for_each_sequence(p, false, [&](const Sequence& sequence) {
#pragma unroll 1
        for (int step = 0; step < sequence.chunks(); ++step, position.advance()) {
            const u32 stage = position.stage;
            ptx::mbarrier_wait(shared.consumed[stage], position.parity ^ 1);
            if (ptx::elect_one()) {
                ptx::Mbarrier& loaded = shared.keys_loaded[stage];
                ptx::mbarrier_arrive_expecting(loaded, (1 + sequence.has_outputs(step)) * kKeyTiles * sizeof(Tile));
#pragma unroll
                for (int tile = 0; tile < kKeyTiles; ++tile) {
                    int at[4] = {tile * kSubtileColumns, sequence.chunk(step).first, unit.key_head, sequence.row};
                    if (sequence.has_outputs(step)) load_tile(shared.queries(stage)[tile], p.q, at, loaded);
                    load_tile(shared.keys(stage)[tile], p.k, at, loaded);
                    if (!prefetches || step + kPrefetchDistance >= sequence.chunks()) continue;
                    at[1] = sequence.chunk(step + kPrefetchDistance).first;
                    if (sequence.has_outputs(step + kPrefetchDistance)) ptx::tma_prefetch(p.q, at);
                    ptx::tma_prefetch(p.k, at);
                }
            }
            __syncwarp();
        }
    });
}

class ValueWarp {
public:
    __device__ ValueWarp(const Params& p, Shared& shared) : p(p), shared(shared), slices(Unit(p).slices) {
#pragma unroll
        for (int s = 0; s < kSlices; ++s) {
            const int slice = Unit(p).first_slice + s;
            heads[s] = p.slices.head(slice), columns[s] = p.slices.first_column(slice);
        }
    }

    __device__ void run() {
        for_each_sequence(p, false, [&](const Sequence& sequence) {
#pragma unroll 1
            for (int step = 0; step < sequence.chunks(); ++step) release([&] { load(sequence, step); });
        });
#pragma unroll 1
        for (int stage = 0; stage < kStages; ++stage) release([] {});
    }

private:
    const Params& p;
    Shared& shared;
    const int slices;
    int heads[kSlices], columns[kSlices];
    StagePosition position;

    // Calls `use(tile, coordinates)` for each slice's values of a chunk.
    template <class Use>
    __device__ void for_each_slice(int row, int first, Use use) const {
#pragma unroll
        for (int s = 0; s < kSlices; ++s) {
            const int at[4] = {columns[s], first, heads[s], row};
            if (s < slices) use(shared.values(position.stage, s), at);
        }
    }

    // Waits until the next stage has been consumed. One lane then stores its outputs, and calls `refill`.
    template <class Refill>
    __device__ void release(Refill refill) {
        ptx::mbarrier_wait(shared.consumed[position.stage], position.parity ^ 1);
        if (ptx::elect_one()) {
            if (const PendingStore pending = shared.pending[position.stage]; kOutputs && pending.is_due) {
                for_each_slice(pending.row, pending.first,
                               [&](Tile& tile, const int (&at)[4]) { store_tile(tile, p.out, at); });
                ptx::tma_store_wait<0>();
            }
            refill();
        }
        __syncwarp();
        position.advance();
    }

    __device__ void load(const Sequence& sequence, int step) const {
        const Chunk chunk = sequence.chunk(step);
        ptx::Mbarrier& loaded = shared.values_loaded[position.stage];
        ptx::mbarrier_arrive_expecting(loaded, slices * sizeof(Tile));
        for_each_slice(sequence.row, chunk.first,
                       [&](Tile& tile, const int (&at)[4]) { load_tile(tile, p.v, at, loaded); });
        const bool is_due = p.out_is_mapped && chunk.len == kChunkLen && sequence.has_outputs(step);
        shared.pending[position.stage] = {sequence.row, chunk.first, is_due};
        if (step + kPrefetchDistance >= sequence.chunks()) return;
        const int ahead = sequence.chunk(step + kPrefetchDistance).first;
        for_each_slice(sequence.row, ahead, [&](Tile&, const int (&at)[4]) { ptx::tma_prefetch(p.v, at); });
    }
};

// One of two warps. With one slice they take its chunks in turn, since a chunk may take less time than a load.
__device__ inline void run_gate_warp(const Params& p, Shared& shared, int warp) {
    constexpr int kTurns = 2 / kSlices;
    const Problem& problem = p.problem;
    const int s = warp % kSlices, head = p.slices.head(Unit(p).first_slice + s);
    const GateConstants constants = problem.gates.constants(head, 0);
    StagePosition position;
    int step = warp / kSlices;
    if (step > 0) position.advance();
    for_each_sequence(p, false, [&](const Sequence& sequence) {
        GateReader<kChunkLen> next;
        const auto fetch = [&](int step) {
            if (step >= sequence.chunks()) return;
            const Chunk chunk = sequence.chunk(step);
            next.fetch(problem.gates.log_decay, sequence.row, chunk.first, head, chunk.len);
        };
        fetch(step);
#pragma unroll 1
        for (; step < sequence.chunks(); step += kTurns) {
            const GateReader<kChunkLen> reader = next;
            fetch(step + kTurns);
            ptx::mbarrier_wait(shared.consumed[position.stage], position.parity ^ 1);
            shared.factors[position.stage][s].fill<kReverse>(problem, reader, constants, sequence.chunk(step).len);
            arrive(shared.keys_loaded[position.stage]);
#pragma unroll
            for (int turn = 0; turn < kTurns; ++turn) position.advance();
        }
        step -= sequence.chunks();
    });
}

// Zeroes the outputs of a pool's padding rows, and of the tokens outside every sequence.
__device__ inline void zero_padding(const Params& p) {
    const Problem& problem = p.problem;
    const Tensor<4>& out = problem.out;
    if (!out.present()) return;
    problem.zero_padding(blockIdx.x, gridDim.x);
    for_each_sequence(p, true, [&](const Sequence& sequence) {
#pragma unroll 1
        for (int token = sequence.silent * kChunkLen + p.block() % p.units; token < sequence.len; token += p.units) {
#pragma unroll 1
            for (int head = 0; head < problem.value_heads; ++head) {
#pragma unroll 1
                for (int column = lane_index(); column < problem.value_dim; column += kWarpSize)
                    out.store(out.offset(sequence.row, sequence.start + token, head, column), 0.0f);
            }
        }
    });
}
