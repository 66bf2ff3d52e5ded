// The two scans of `problem.cuh` in f32's accuracy, side by side. `attention/tf32/layout.cuh` has the roles and the
// options.
//
// Grid: one block per (direction, sequence, value head, slice of the columns). Where only the state at the stretch's
// end is wanted, there are just the forward blocks of one sequence.
#include "attention/backward/tf32/scratch.cuh"
#include "attention/tf32/prepare_warps.cuh"
#include "attention/tf32/state_warps.cuh"

// A piece's steps, in the order of a scan. `target` is the place of the step's chunk, and `row` its first token there.
template <Direction kDirection>
struct Steps {
    const Params& params;
    Piece piece;
    int head;
    int done = 0;

    __device__ Step next() {
        const int count = ceil_div<u32>(piece.tokens, kStepLen);
        if (done == count) return {};
        const u32 before = kStepLen * (kDirection == kForward ? done : count - 1 - done);
        ++done;
        return {true,
                smaller<int>(piece.tokens - before, kStepLen),
                piece.start + int(before),
                int(before % kChunkLen),
                int(params.place_of(piece.first_slot + before / kChunkLen, head)),
                done == 1};
    }
};

template <Direction kDirection>
__device__ inline void keep_state(const Params& params, const StateWarp& warp, HeadSlice slice, i64 place) {
    const KeptLayout kept(params.problem);
    const int column = slice.first_column + warp.first_column();
    if (column >= kept.columns) return;
    float* first = kept.state(params, kDirection, place) + (column + StateWarp::Left::row(0)) * kept.channels +
                   warp.first_channel() + StateWarp::Left::column(0);
#pragma unroll
    for (int tile = 0; tile < StateWarp::kTiles; ++tile) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float pair[] = {warp.state[tile][2 * half], warp.state[tile][2 * half + 1]};
            Packed<f32, 2>::rounded(pair).store(first + 8 * (half * kept.channels + tile),
                                                warp.first_channel() + 8 * tile < kept.channels);
        }
    }
}

// Stores one column of a step's W, or of its dv and do.
template <Direction kDirection>
__device__ inline void keep_column(const Params& params, Stage& stage, HeadSlice slice, int column,
                                   const float (&solved)[kStepLen]) {
    const KeptLayout kept(params.problem);
    const Step step = stage.step;
    const int in_head = slice.first_column + column, first = step.row * kept.columns + in_head;
    if (in_head >= kept.columns) return;
#pragma unroll
    for (int t = 0; t < kStepLen; ++t) {
        kept.solved(params, kDirection, step.target)[first + t * kept.columns] = solved[t];
        if (kDirection == kReverse) kept.d_out(params, step.target)[first + t * kept.columns] = stage.values[t][column];
    }
    const Tensor<4>& d_v = params.scans[kReverse].results;
    if (kDirection == kForward || !d_v.present() || in_head >= params.problem.value_dim) return;
    d_v.visit(d_v.offset(slice.row, step.token, slice.head, in_head), [&](auto* element) {
#pragma unroll
        for (int t = 0; t < kStepLen; ++t, element += d_v.stride[1]) {
            if (t < step.inputs) store_rounded(element, solved[t]);
        }
    });
}

template <Direction kDirection>
__device__ inline void scan(const Params& params, const Piece& piece, Shared& shared) {
    constexpr Mode kMode = kDirection == kForward ? Mode::kStates : Mode::kReverse;
    const HeadSlice& slice = shared.slice;
    if (warp_index() >= kRoleWarps) {
        return PrepareWarps<kMode>(params.problem, params.scans[kDirection].values, shared)
            .run(Steps<kDirection>{params, piece, slice.head});
    }
    StateWarp warp(params.problem, shared);
    warp.load(params.first_state(kDirection, piece), piece.sequence);
    const Tensor<4>& last_state = params.last_state(kDirection, piece);
    warp.for_each_step([&](Stage& stage) {
        const Step& step = stage.step;
        const bool opens_chunk =
            kDirection == kForward ? step.row == 0 : step.row + kStepLen == kChunkLen || step.is_first;
        if (opens_chunk && !params.marks) keep_state<kDirection>(params, warp, slice, step.target);
        warp.solve<kMode>(stage, [&](int column, const float (&solved)[kStepLen]) {
            if (!params.marks) keep_column<kDirection>(params, stage, slice, column, solved);
        });
        warp.advance<kMode>(stage);
    });
    warp.store(last_state, slice.sequence);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_backward_tf32_scan(const __grid_constant__ Params params) {
    const Problem& problem = params.problem;
    const u32 slices = ceil_div<u32>(problem.value_dim, kColumns), per_sequence = problem.value_heads * slices;
    const u32 index = blockIdx.x / per_sequence, within = blockIdx.x % per_sequence;
    const Piece piece = params.piece_of(params.marks ? params.sequence_in(params.slots) : index / 2);
    if (!piece.exists) return;
    Shared& shared = ptx::shared_memory<Shared>();
    if (threadIdx.x == 0)
        shared.slice = {piece.sequence, piece.row, int(within / slices), int(within % slices) * kColumns};
    __syncthreads();
    if (params.marks || index % 2 == 1) {
        scan<kForward>(params, piece, shared);
    } else {
        scan<kReverse>(params, piece, shared);
    }
}
