// Lists the tasks of a call. `attention/common/tasks.cuh` and `layout.cuh` explain them.
//
// Grid: block 0 lists the tasks for the outputs, and clears the flags. Where the call may be split, block 1 lists the
// pieces, and any further blocks survey the decays, one head of one piece at a time. Instruction fetch takes most of
// the time, so loops stay rolled.
#include "attention/schedule/order.cuh"
#include "attention/schedule/survey.cuh"
#include "ptx/global.cuh"
#include "ptx/shared.cuh"

struct Shared {
    Split split;
    Order order;
    Survey survey;
};
static_assert(sizeof(Shared) <= kSharedBytes);

__device__ inline void list_pieces(const Params& params, const Split& split) {
    u32 sequences = 0;
    const u32 pieces = split.for_each(params, [&](const Candidate& candidate, const SplitSequence& record, u32 number) {
        if (threadIdx.x == 0) params.split_sequences[number] = record;
        sequences = number + 1;
#pragma unroll 1
        for (int i = threadIdx.x; i < record.pieces; i += kThreads)
            params.pieces[record.first_slot + i] = split.piece(candidate, record, i);
    });
    if (threadIdx.x == 0) {
        const bool is_drawn = pieces * params.summary_streams > params.sm_count;
        params.lists->summaries = {pieces, is_drawn, false, split.ramp_of_summaries(params, sequences, pieces), 0};
        params.lists->split_count = sequences;
    }
#pragma unroll 1
    for (u32 i = threadIdx.x; !params.may_skip && i < pieces * params.problem.value_heads; i += kThreads)
        params.skipped[i] = kExact;
}

__device__ inline void survey_pieces(const Params& params, Shared& shared) {
    const u32 heads = params.problem.value_heads;
    u32 index = blockIdx.x - 2;
    shared.split.for_each(params, [&](const Candidate& candidate, const SplitSequence& record, u32) {
#pragma unroll 1
        for (; index < (record.first_slot + record.pieces) * heads; index += gridDim.x - 2) {
            const Task piece = shared.split.piece(candidate, record, index / heads - record.first_slot);
            const int skipped = shared.survey.skipped(params, piece, index % heads);
            if (threadIdx.x == 0) params.skipped[index] = skipped;
        }
    });
}

// Asks L2 for the decays of the first tokens, one for each thread, so that they arrive while the split is chosen.
__device__ inline void prefetch_decays(const Params& params) {
    const Tensor<4>& decays = params.problem.gates.log_decay;
    const u32 token = (blockIdx.x - 2) * kThreads + threadIdx.x;
    if (!params.per_channel && token < params.problem.sequences.tokens)
        ptx::prefetch(decays.address(decays.offset(0, token)));
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) attention_plan(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    if (blockIdx.x > 1) prefetch_decays(params);
    if (threadIdx.x == 0) shared.split.clear();
    shared.order.clear();
    __syncthreads();
    // Without offsets or a pool the choice reads no global memory, so it overlaps the end of the previous kernel.
    const bool reads_tables = params.problem.sequences.packed() || params.problem.states.pooled;
    if (reads_tables) follow_earlier_kernels();
    if (params.slots > 0) shared.split.choose(params);
    if (!reads_tables) follow_earlier_kernels();
    if (blockIdx.x == 1) return list_pieces(params, shared.split);
    if (blockIdx.x > 1) return survey_pieces(params, shared);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < params.flag_count; i += kThreads) params.flags[i] = 0;
    shared.order.list(params, shared.split);
}
