// Corrects the gradient of a fixed decay for the error of rounding the states to 16 bits.
//
// That gradient is one sum over all tokens, in which a chunk's sum of S dS' counts once for each of its tokens. So
// most of its error is that term's. The scans have kept the low parts of both states, laid out as the high ones.
//
// Grid: one block per (slot, value head).
#include "attention/backward/common/record.cuh"
#include "common/launch.cuh"
#include "common/packed.cuh"

struct Shared {
    float sums[kWarps];
};
static_assert(sizeof(Shared) <= kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_backward_refine(const __grid_constant__ Params params) {
    using Eight = Packed<Input, 8>;
    Shared& shared = ptx::shared_memory<Shared>();
    follow_earlier_kernels();
    const Problem& problem = params.problem;
    const u32 place = blockIdx.x;
    if (params.chunk_in(place / u32(problem.value_heads)).inputs == 0) return;
    const int count = StoredState::elements(problem);
    float sum = 0.0f;
#pragma unroll 2
    for (int first = 8 * threadIdx.x; first < count; first += 8 * kThreads) {
        const auto load = [&](Direction direction, Part part) {
            return Eight::load(StoredState{params, direction, place, part}.data() + first);
        };
        const Eight state = load(kForward, kHigh), state_low = load(kForward, kLow);
        const Eight gradient = load(kReverse, kHigh), gradient_low = load(kReverse, kLow);
#pragma unroll
        for (int i = 0; i < 8; ++i) sum = fmaf(state[i], gradient_low[i], fmaf(state_low[i], gradient[i], sum));
    }
    sum = sum_lanes(sum);
    if (lane_index() == 0) shared.sums[threadIdx.x / kWarpSize] = sum;
    __syncthreads();
    if (threadIdx.x > 0) return;
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) sum += shared.sums[warp];
    const Record& record = params.records[place];
    if constexpr (kScaled) sum *= record.meta.units[kForward].state * record.meta.units[kReverse].state;
    params.partials[place * params.partials_per_head].whole[0] += record.factors.decay * sum;
}
