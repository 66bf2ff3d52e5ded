// Finds the state that each segment starts from, in f32. `layout.cuh` explains it.
//
// Grid: one block per (split sequence that there may be, value head, kColumns columns of the state).
// A thread has one row of the state, and one part of the sum over the columns of M.
//
// Options: kKeyDim, the K that rows are padded to.
#include "attention/split/layout.cuh"
#include "ptx/shared.cuh"

constexpr int kParts = kThreads / kKeyDim;
constexpr int kTerms = kKeyDim / kParts;     // per thread
constexpr int kOwned = kColumns / kParts;    // columns whose sums a thread finishes
constexpr int kBatch = smaller(kTerms, 32);  // loads in flight

struct Shared {
    Vector<float, 4> state[kKeyDim][kColumns / 4];
    float parts[kParts][kColumns][kKeyDim];
};
static_assert(sizeof(Shared) == kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads) attention_split_link(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    const Problem& problem = params.problem;
    const int key_dim = problem.key_dim, value_dim = problem.value_dim;
    const u32 groups = ceil_div(value_dim, kColumns), pair = blockIdx.x / groups;
    if (pair / problem.value_heads >= params.counts->split_sequences) return;
    const SplitSequence split = params.split_sequences[pair / problem.value_heads];
    const int head = pair % problem.value_heads, row = threadIdx.x % kKeyDim, part = threadIdx.x / kKeyDim;
    const int first = blockIdx.x % groups * kColumns + part * kOwned;
    const auto exists = [&](int i) { return row < key_dim && first + i < value_dim; };

    float owned[kOwned] = {};
    if (const i64 slot = problem.states.start_slot(split.sequence); slot != kNoSlot) {
        const Tensor<4>& source = problem.states.source;
#pragma unroll
        for (int i = 0; i < kOwned; ++i) {
            if (exists(i)) owned[i] = source.load(source.offset(slot, head, row, first + i));
        }
    }
    const auto summary_of = [&](int segment) {
        const i64 index = i64(split.first_slot + segment) * problem.value_heads + head;
        return params.summaries + index * (value_dim + key_dim) * key_dim + row;
    };
    // Elements of M are loaded a batch ahead of their use.
    float ahead[kBatch];
    const auto load_ahead = [&](int segment, int base) {
        const float* m = summary_of(segment) + (value_dim + base) * key_dim;
        const int count = row < key_dim && segment < split.segments - 1 ? key_dim - base : 0;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) ahead[i] = i < count ? m[i * key_dim] : 0.0f;
    };
    load_ahead(1, part * kTerms);
    for (int segment = 0;; ++segment) {
        float* summary = summary_of(segment);
        const bool is_last = segment == split.segments - 1;
#pragma unroll
        for (int i = 0; i < kOwned; ++i) {
            const int column = part * kOwned + i;
            const float start = shared.state[row][column / 4].at[column % 4] = owned[i];
            if (!exists(i)) continue;
            if (!is_last) owned[i] = summary[(first + i) * key_dim];
            summary[(first + i) * key_dim] = start;
        }
        if (is_last) return;
        if (segment == 0) continue;
        __syncthreads();

        float sums[kColumns] = {};
#pragma unroll 1
        for (int done = 0; done < kTerms; done += kBatch) {
            float m[kBatch];
#pragma unroll
            for (int i = 0; i < kBatch; ++i) m[i] = ahead[i];
            load_ahead(segment + (done + kBatch) / kTerms, part * kTerms + (done + kBatch) % kTerms);
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
#pragma unroll
                for (int quad = 0; quad < kColumns / 4; ++quad) {
                    const Vector<float, 4> four = shared.state[part * kTerms + done + i][quad];
#pragma unroll
                    for (int j = 0; j < 4; ++j) sums[4 * quad + j] = fmaf(m[i], four.at[j], sums[4 * quad + j]);
                }
            }
        }
#pragma unroll
        for (int column = 0; column < kColumns; ++column) shared.parts[part][column][row] = sums[column];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kOwned; ++i) {
#pragma unroll
            for (int other = 0; other < kParts; ++other) owned[i] += shared.parts[other][part * kOwned + i][row];
        }
    }
}
