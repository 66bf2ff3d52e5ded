// Finds the state that each segment starts from. `layout.cuh` explains it.
//
// Grid: one block per (split sequence that there may be, value head, 16 columns of the state). Each
// warp has 16 of the state's rows, transposed. Operands are split, so sums keep 16 bits.
//
// Options: kKeyDim, the K that the rows of summaries are padded to.
#include "attention/inverse.cuh"
#include "attention/split/layout.cuh"
#include "ptx/shared.cuh"

constexpr int kKeyBlocks = kKeyDim / kBlock;
constexpr int kBatch = kKeyDim > 128 ? 4 : kKeyBlocks;  // the blocks of M that registers hold

struct Shared {
    StoredBlock state[2][kKeyBlocks];
};
static_assert(sizeof(Shared) == kSharedBytes);

// The row of the state that value `i` of a block stands for. This order gives each lane neighbours in memory.
__device__ inline int key_in_block(int i) { return lane_index() % 4 * 4 + i % 2 * 2 + i / 4; }

extern "C" __global__ void __launch_bounds__(kKeyBlocks* kWarpSize)
    attention_split_link(const __grid_constant__ Params params) {
    Shared& shared = ptx::shared_memory<Shared>();
    const Problem& problem = params.problem;
    const int key_dim = problem.key_dim, value_dim = problem.value_dim, warp = threadIdx.x / kWarpSize;
    const u32 groups = ceil_div(value_dim, kBlock), pair = blockIdx.x / groups;
    if (pair / problem.value_heads >= params.counts->split_sequences) return;
    const SplitSequence split = params.split_sequences[pair / problem.value_heads];
    const int head = pair % problem.value_heads;
    const int top = blockIdx.x % groups * kBlock + row_in_block(0), left = kBlock * warp + key_in_block(0);
    const auto column = [&](int i) { return top + i / 2 % 2 * 8; };
    const auto key = [&](int i) { return left + i % 2 * 2 + i / 4; };
    const auto exists = [&](int i) { return key(i) < key_dim && column(i) < value_dim; };
    const auto summary_of = [&](int segment) {
        const i64 index = i64(split.first_slot + segment) * problem.value_heads + head;
        return params.summaries + index * (value_dim + key_dim) * kKeyDim;
    };

    // M is loaded a batch ahead of its use. What its padded rows hold reaches only padded rows of the state.
    Vector<float, 2> ahead[kBatch][4];
    const auto load_ahead = [&](int segment, int first_block) {
        const int first = kBlock * first_block + key_in_block(0);
        const float* m = summary_of(segment) + (value_dim + first) * kKeyDim + kBlock * warp + 2 * row_in_block(0);
        const int terms = segment < split.segments - 1 ? key_dim - first : 0;
#pragma unroll
        for (int i = 0; i < 4 * kBatch; ++i) {
            const int term = kBlock * (i / 4) + i % 4;
            ahead[i / 4][i % 4] = {};
            if (term < terms) ahead[i / 4][i % 4] = *reinterpret_cast<const Vector<float, 2>*>(m + term * kKeyDim);
        }
    };
    load_ahead(1, 0);

    BlockSum state;
    if (const i64 slot = problem.states.start_slot(split.sequence); slot != kNoSlot) {
        const Tensor<4>& source = problem.states.source;
        source.visit([&](auto* data) {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                if (exists(i)) state.values[i] = ptx::to_float(data[source.offset(slot, head, key(i), column(i))]);
            }
        });
    }
    for (int segment = 0;; ++segment) {
        float* summary = summary_of(segment);
        const bool is_last = segment == split.segments - 1;
        float own[8] = {};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            if (exists(i) && !is_last) own[i] = summary[column(i) * kKeyDim + key(i)];
        }
        BlockSum carried;
        if (segment > 0 && !is_last) {
            shared.state[segment % 2][warp].store(SplitOperand::of(state));
            __syncthreads();
#pragma unroll 1
            for (int done = 0; done < kKeyBlocks; done += kBatch) {
                SplitOperand m[kBatch];
#pragma unroll
                for (int block = 0; block < kBatch; ++block) {
                    // In the order of a right operand's quarters.
                    m[block] = SplitOperand::of([&](int i) { return ahead[block][i % 2 * 2 + i / 2 % 2].at[i / 4]; });
                }
                load_ahead(segment + (done + kBatch) / kKeyBlocks, (done + kBatch) % kKeyBlocks);
#pragma unroll
                for (int block = 0; block < kBatch; ++block) {
                    const StoredBlock& start = shared.state[segment % 2][done + block];
                    add_split_product(carried, start.load<ptx::Orientation::kAsStored>(), m[block]);
                }
            }
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            if (exists(i)) summary[column(i) * kKeyDim + key(i)] = state(i);
            state.values[i] = exists(i) ? own[i] + carried(i) : 0.0f;
        }
        if (is_last) return;
    }
}
