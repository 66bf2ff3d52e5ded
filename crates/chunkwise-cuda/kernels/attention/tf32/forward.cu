// The forward pass in f32's accuracy. `layout.cuh` has the mathematics, the roles and the options.
//
// Grid: one block per (sequence, value head, slice of the columns).
//
// A further option is kCheckpoints, for a pool with an `after` table.
#include "attention/tf32/prepare_warps.cuh"
#include "attention/tf32/state_warps.cuh"

static_assert(sizeof(Problem) == kParamBytes);

// A sequence's steps. Where a pool asks for a state before the sequence's end, a checkpoint pass comes first: a
// shortened copy of that step, whose `target` is the slot. It has no output and leaves the running state as it was.
struct Steps {
    const States<4>& states;
    u32 sequence;
    int start, len;
    int done = 0;
    u32 store = 0;

    __device__ Step next() {
        if (done >= len) return {};
        const int inputs = smaller(len - done, kStepLen);
#pragma unroll 1
        while (kCheckpoints && store < states.stores) {
            const int after = int(states.store_after(sequence, store++, len)) - done;
            if (after < 0 || after >= inputs) continue;
            const i64 slot = states.store_slot(sequence, store - 1, len);
            if (slot != kNoSlot) return {true, after, start + done, 0, int(slot)};
        }
        store = 0;
        done += inputs;
        return {true, inputs, start + done - inputs, 0, kNoSlot};
    }
};

__device__ inline void run_state_warp(const Problem& problem, Shared& shared) {
    const u32& sequence = shared.slice.sequence;
    const auto len = [&] { return problem.sequences.span(sequence).len; };
    const States<4>& states = problem.states;
    StateWarp warp(problem, shared);
    warp.load(states.source, states.start_slot(sequence, len()));
    warp.for_each_step([&](Stage& stage) {
        const Step& step = stage.step;
        warp.solve<Mode::kOutputs>(stage, [](int, const float*) {});
        const bool is_checkpoint = kCheckpoints && step.target != kNoSlot;
        warp.share_output(stage, !is_checkpoint);
        if (is_checkpoint) return warp.store_advanced(stage, states.target, step.target);
        warp.advance<Mode::kOutputs>(stage);
    });
    warp.store_output();
#pragma unroll 1
    for (i64 store = 0; store < states.stores; ++store) {
        if (states.store_after(sequence, store, len()) == len())
            warp.store(states.target, states.store_slot(sequence, store, len()));
    }
}

// The output of a pool's padding row.
__device__ inline void zero_output(const Problem& problem, const Span& span, HeadSlice slice) {
    const int column = slice.first_column + threadIdx.x % kColumns;
    const u32 start = u32(span.start) / kUpdates, len = u32(span.len) / kUpdates;
#pragma unroll 1
    for (i64 token = threadIdx.x / kColumns; token < len && column < problem.value_dim; token += kThreads / kColumns)
        problem.out.store(problem.out.offset(span.row, start + token, slice.head, column), 0.0f);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) attention_tf32(const __grid_constant__ Problem problem) {
    if (warp_index() < kRoleWarps) {
        const i64 warp = i64(blockIdx.x) * kRoleWarps + warp_index(), warps = i64(gridDim.x) * kRoleWarps;
        problem.check.run(warp, warps);
        problem.zero_padding(warp, warps);
    }
    const u32 slices = ceil_div<u32>(problem.value_dim, kColumns), per_sequence = problem.value_heads * slices;
    const u32 sequence = blockIdx.x / per_sequence, within = blockIdx.x % per_sequence;
    const Span span = problem.sequences.span(sequence);
    const HeadSlice slice = {sequence, int(span.row), int(within / slices), int(within % slices) * kColumns};
    if (!problem.takes(sequence, span.len)) return;
    if (problem.states.is_padding(sequence)) return zero_output(problem, span, slice);
    Shared& shared = ptx::shared_memory<Shared>();
    if (threadIdx.x == 0) shared.slice = slice, shared.output_len = 0;
    __syncthreads();
    if (warp_index() < kRoleWarps) {
        run_state_warp(problem, shared);
    } else {
        PrepareWarps<Mode::kOutputs>(problem, problem.v, shared)
            .run(Steps{problem.states, sequence, int(span.start), int(span.len)});
    }
}
