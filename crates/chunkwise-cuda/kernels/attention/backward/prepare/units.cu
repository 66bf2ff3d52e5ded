// For f16 inputs: chooses the units of every chunk, as `units.cuh` explains.
//
// Grid: one block per (sequence, value head, direction). All its threads measure the first state,
// and then one warp takes 32 chunks at a time.
#include "attention/backward/prepare/units.cuh"
#include "common/launch.cuh"

struct Shared {
    float largest[kWarps];
};
static_assert(sizeof(Shared) <= kSharedBytes);

__device__ inline StateBound first_bounds(const Problem& problem, const Tensor<4>& state, u32 sequence, int head) {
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
    return StateBound::of(largest_of_lanes(shared.largest[lane_index() % kWarps]));
}

extern "C" __global__ void __launch_bounds__(kThreads) attention_backward_units(const __grid_constant__ Params params) {
    follow_earlier_kernels();
    const Problem& problem = params.problem;
    const u32 heads = problem.value_heads, head = blockIdx.x / 2 % heads;
    const Direction direction = Direction(blockIdx.x % 2);
    const Piece piece = params.piece_of(params.marks ? params.sequence_in(params.slots) : blockIdx.x / 2 / heads);
    const int count = piece.count();
    if (count == 0 || (direction == kReverse && (params.marks || params.is_fused()))) return;
    const Scan& scan = params.scans[direction];
    // A state at a cut has its `StateBound` in two rows after its last.
    const auto at_cut = [&](const Tensor<4>& state) { return state.at<float>(state.offset(0, head, problem.key_dim)); };
    const bool resumes = direction == kForward ? piece.has_earlier : piece.has_later;
    StateBound running = resumes ? StateBound{at_cut(scan.entering)[0], at_cut(scan.entering)[scan.entering.stride[2]]}
                                 : first_bounds(problem, scan.first_state, piece.sequence, head);
    if (warp_index() > 0) return;
#pragma unroll 1
    for (int first = 0; first < count; first += kWarpSize) {
        const int step = smaller(first + lane_index(), count - 1), last = smaller(count - first, kWarpSize) - 1;
        Record& record =
            params.records[params.place_of(piece[direction == kForward ? step : count - 1 - step].slot, head)];
        const BoundedStep bounded = {params, direction, record.bounds, record.factors.decay};
        const float decay = bounded.decay, carried = bounded.added();
        float before = 0.0f, after = 0.0f;
#pragma unroll 4
        for (int lane = 0; lane <= last; ++lane) {
            const float next =
                fmaf(__shfl_sync(kFullWarp, decay, lane), running.length, __shfl_sync(kFullWarp, carried, lane));
            if (lane == lane_index()) before = running.length, after = next;
            running.length = next;
        }
        const float unit = bounded.unit_after(after);
        const float earlier = __shfl_up_sync(kFullWarp, unit, 1);
        if (lane_index() <= last)
            bounded.store({before, lane_index() == 0 ? running.unit : earlier}, unit, record.meta.units[direction],
                          record.factors.scales[direction]);
        running.unit = __shfl_sync(kFullWarp, unit, last);
    }
    if (threadIdx.x == 0 && scan.leaving.present() && (direction == kForward ? piece.has_later : piece.has_earlier)) {
        at_cut(scan.leaving)[0] = running.length;
        at_cut(scan.leaving)[scan.leaving.stride[2]] = running.unit;
    }
}
