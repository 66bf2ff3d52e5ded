// The warps that fill the pipeline stages: one for TMA, and one for the gates of each slice. The last zeroes padding.
#pragma once
#include "attention/ssd/scan/layout.cuh"

// How many chunks ahead of a load L2 is asked for its values. The stages alone keep too few bytes in flight.
constexpr int kPrefetchDistance = 2;

class Producer {
public:
    __device__ Producer(const Params& p, Shared& shared) : p(p), shared(shared), unit(p) {}

    __device__ void run() {
        for_each_sequence(p, false, [&](const Sequence& sequence) {
#pragma unroll 1
            for (int step = 0; step < sequence.chunks(); ++step, position.advance()) {
                if (lane_index() == 0) load(sequence, step);
                __syncwarp();
            }
        });
        if (lane_index() != 0) return;
#pragma unroll 1
        for (int stage = 0; stage < kStages; ++stage, position.advance()) release();
        ptx::tma_store_wait<0>();
    }

private:
    const Params& p;
    Shared& shared;
    const Unit unit;
    StagePosition position;

    // Calls `use(slice within the block, coordinates)` for each slice's tile of a chunk.
    template <class Use>
    __device__ void for_each_slice(int row, int first, Use use) const {
#pragma unroll 1
        for (int s = 0; s < unit.slices; ++s) {
            const int slice = unit.first_slice + s;
            const int at[4] = {p.slices.first_column(slice), first, p.slices.head(slice), row};
            use(s, at);
        }
    }

    // Waits until the stage has been consumed, and starts to store its outputs.
    __device__ void release() {
        ptx::mbarrier_wait(shared.consumed[position.stage], position.parity ^ 1);
        const PendingStore pending = shared.pending[position.stage];
        if (!pending.is_due) return;
        for_each_slice(pending.row, pending.first,
                       [&](int s, const int (&at)[4]) { store_tile(shared.values(position.stage, s), p.out, at); });
    }

    __device__ void load(const Sequence& sequence, int step) {
        const Chunk chunk = sequence.chunk(step);
        const u32 stage = position.stage;
        ptx::Mbarrier& loaded = shared.loaded[stage];
        release();
        shared.pending[stage] = {sequence.row, chunk.first, p.out_is_mapped && chunk.len == kChunkLen};
#pragma unroll
        for (int tile = 0; tile < kKeyTiles; ++tile) {
            const int at[4] = {tile * kSubtileColumns, chunk.first, unit.key_head, sequence.row};
            if constexpr (kOutputs) load_tile(shared.queries(stage)[tile], p.q, at, loaded);
            load_tile(shared.keys(stage)[tile], p.k, at, loaded);
        }
        // Only the values have to wait until the outputs in their place have been read.
        ptx::tma_store_wait<0>();
        ptx::mbarrier_arrive_expecting(loaded, (kQueryTiles + kKeyTiles + unit.slices) * sizeof(Tile));
        for_each_slice(sequence.row, chunk.first,
                       [&](int s, const int (&at)[4]) { load_tile(shared.values(stage, s), p.v, at, loaded); });
        if (step + kPrefetchDistance >= sequence.chunks()) return;
        const int ahead = sequence.chunk(step + kPrefetchDistance).first;
        for_each_slice(sequence.row, ahead, [&](int, const int (&at)[4]) { ptx::tma_prefetch(p.v, at); });
    }
};

__device__ inline void run_gate_warp(const Params& p, Shared& shared, int s) {
    const Problem& problem = p.problem;
    const int head = p.slices.head(Unit(p).first_slice + s);
    const GateConstants constants = problem.gates.constants(head, 0);
    StagePosition position;
    for_each_sequence(p, false, [&](const Sequence& sequence) {
        GateReader<kChunkLen> next;
        const auto fetch = [&](int step) {
            if (step >= sequence.chunks()) return;
            const Chunk chunk = sequence.chunk(step);
            next.fetch(problem.gates.log_decay, sequence.row, chunk.first, head, chunk.len);
        };
        fetch(0);
#pragma unroll 1
        for (int step = 0; step < sequence.chunks(); ++step, position.advance()) {
            const GateReader<kChunkLen> reader = next;
            fetch(step + 1);
            ptx::mbarrier_wait(shared.consumed[position.stage], position.parity ^ 1);
            shared.factors[position.stage][s].fill(problem, reader, constants, sequence.chunk(step).len);
            arrive(shared.loaded[position.stage]);
        }
    });
}

// Zeroes the outputs of a pool's padding rows, and of the tokens outside every sequence.
__device__ inline void run_padding_warp(const Params& p) {
    const Problem& problem = p.problem;
    const Tensor<4>& out = problem.out;
    if (!out.present()) return;
    problem.zero_padding(blockIdx.x, gridDim.x);
    for_each_sequence(p, true, [&](const Sequence& sequence) {
#pragma unroll 1
        for (int token = blockIdx.x % p.units; token < sequence.len; token += p.units) {
#pragma unroll 1
            for (int head = 0; head < problem.value_heads; ++head) {
#pragma unroll 1
                for (int column = lane_index(); column < problem.value_dim; column += kWarpSize)
                    out.store(out.offset(sequence.row, sequence.start + token, head, column), 0.0f);
            }
        }
    });
}
