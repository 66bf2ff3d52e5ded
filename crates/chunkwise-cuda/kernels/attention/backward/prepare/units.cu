// For f16 inputs: chooses the units of every chunk, from upper bounds that need no scan of the states.
//
// No update of the delta rule lengthens a column of the state by more than its write of v would. So a bound on that
// length follows from each chunk's `Bounds`, and it bounds W and dv in turn. It is loose: by about 2^8 where the decay
// is fast, and by 2^25 after a million tokens without any. The normal numbers of f16 reach 2^28 below where a unit puts
// the bound.
//
// Grid: one block per (sequence, value head, direction). All its threads measure the first state,
// and then one warp takes 32 chunks at a time.
#include "attention/backward/common/record.cuh"
#include "common/launch.cuh"

struct Shared {
    float largest[kWarps];
};
static_assert(sizeof(Shared) <= kSharedBytes);

// What a scan carries from one chunk to the next. A state at a cut has these in two rows after its last.
struct Running {
    float length;  // of any column of the state
    float unit;
};

__device__ inline Running first_bounds(const Problem& problem, const Tensor<4>& state, u32 sequence, int head) {
    Shared& shared = ptx::shared_memory<Shared>();
    float largest = 0.0f;
    if (state.present()) {
        state.visit(state.offset(sequence, head), [&](auto* first) {
#pragma unroll 8
            for (u32 i = threadIdx.x; i < problem.key_dim * problem.value_dim; i += kThreads) {
                const i64 offset = state.offset(0, 0, i / u32(problem.value_dim), i % u32(problem.value_dim));
                largest = fmaxf(largest, fabsf(ptx::to_float(first[offset])));
            }
        });
    }
    largest = largest_of_lanes(largest);
    if (lane_index() == 0) shared.largest[threadIdx.x / kWarpSize] = largest;
    __syncthreads();
    // The square root of the largest K.
    const float length = 16.0f * largest_of_lanes(shared.largest[lane_index() % kWarps]);
    return {length, unit_for(length)};
}

// Stores the units of one chunk, given the bounds on the state before and after it.
__device__ inline void store_units(const Params& params, Direction direction, Record& record, float unit_before,
                                   float length_before, float unit_after) {
    const Bounds& bounds = record.bounds;
    const float read = bounds.k * (length_before + bounds.growth[direction]);
    const float solved = direction == kReverse ? unit_for(read)
                         : params.delta_rule() ? unit_for(bounds.values[kForward] + read)
                                               : 1.0f;
    const float to_solved = inverse_of(solved), to_next = inverse_of(unit_after);
    record.meta.units[direction] = {unit_before, solved};
    record.factors.scales[direction] = {unit_before * to_solved,
                                        direction == kReverse ? bounds.a_unit * to_solved : to_solved,
                                        record.factors.decay * (unit_before * to_next),
                                        solved * to_next,
                                        to_next,
                                        unit_before,
                                        unit_after};
}

// The unit of the state after a chunk, in which the operands that write to it must fit too.
__device__ inline float unit_after(const Params& params, Direction direction, const Bounds& bounds, float length) {
    const float read = params.delta_rule() ? bounds.k * length : 0.0f;
    const float operands = direction == kForward ? bounds.write * (bounds.values[kForward] + read)
                                                 : fmaxf(bounds.write * read, bounds.q_read * bounds.values[kReverse]);
    return unit_for(fmaxf(length, operands));
}

extern "C" __global__ void __launch_bounds__(kThreads) attention_backward_units(const __grid_constant__ Params params) {
    follow_earlier_kernels();
    const Problem& problem = params.problem;
    const u32 heads = problem.value_heads, head = blockIdx.x / 2 % heads;
    const Direction direction = Direction(blockIdx.x % 2);
    const Piece piece = params.piece_of(params.marks ? params.sequence_in(params.slots) : blockIdx.x / 2 / heads);
    const int count = piece.count();
    if (count == 0 || (params.marks && direction == kReverse)) return;
    const Scan& scan = params.scans[direction];
    const auto at_cut = [&](const Tensor<4>& state) { return state.at<float>(state.offset(0, head, problem.key_dim)); };
    const bool resumes = direction == kForward ? piece.has_earlier : piece.has_later;
    Running running = resumes ? Running{at_cut(scan.entering)[0], at_cut(scan.entering)[scan.entering.stride[2]]}
                              : first_bounds(problem, scan.first_state, piece.sequence, head);
    if (warp_index() > 0) return;
#pragma unroll 1
    for (int first = 0; first < count; first += kWarpSize) {
        const int step = smaller(first + lane_index(), count - 1), last = smaller(count - first, kWarpSize) - 1;
        Record& record =
            params.records[params.place_of(piece[direction == kForward ? step : count - 1 - step].slot, head)];
        const float decay = record.factors.decay, carried = record.bounds.carried[direction];
        float before = 0.0f, after = 0.0f;
#pragma unroll 4
        for (int lane = 0; lane <= last; ++lane) {
            const float next =
                fmaf(__shfl_sync(kFullWarp, decay, lane), running.length, __shfl_sync(kFullWarp, carried, lane));
            if (lane == lane_index()) before = running.length, after = next;
            running.length = next;
        }
        const float unit = unit_after(params, direction, record.bounds, after);
        const float earlier = __shfl_up_sync(kFullWarp, unit, 1);
        if (lane_index() <= last)
            store_units(params, direction, record, lane_index() == 0 ? running.unit : earlier, before, unit);
        running.unit = __shfl_sync(kFullWarp, unit, last);
    }
    if (threadIdx.x == 0 && scan.leaving.present() && (direction == kForward ? piece.has_later : piece.has_earlier)) {
        at_cut(scan.leaving)[0] = running.length;
        at_cut(scan.leaving)[scan.leaving.stride[2]] = running.unit;
    }
}
