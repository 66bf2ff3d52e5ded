// Finds the state that each segment starts from. `layout.cuh` explains it.
//
// Grid: one block per (split sequence that there may be, value head, 16 columns of the state). Each
// warp has 16 of the state's rows, transposed. Operands are split, so sums keep 16 bits.
//
// Options: kKeyDim, the K that the rows of summaries are padded to.
#include "attention/inverse.cuh"
#include "attention/split/layout.cuh"
#include "ptx/cp_async.cuh"

constexpr int kKeyBlocks = kKeyDim / kBlock;
constexpr int kRing = kKeyDim > 128 ? 4 : kKeyBlocks;  // the blocks of M that a warp has in flight
constexpr int kBatch = 2;                              // those that it waits for at once

// A block of M: for each of a lane's four terms, the pairs of all lanes, which are copied two at a time.
struct RawBlock {
    Vector<float, 4> pieces[4 * kWarpSize / 2];

    __device__ SplitOperand operand() const {
        const int lane = lane_index();
        Vector<float, 2> pairs[4];
#pragma unroll
        for (int term = 0; term < 4; ++term) {
            const Vector<float, 4>& piece = pieces[16 * term + lane / 8 * 4 + lane % 4];
            pairs[term] = reinterpret_cast<const Vector<float, 2>*>(&piece)[lane / 4 % 2];
        }
        // In the order of a right operand's quarters.
        return SplitOperand::of([&](int i) { return pairs[i % 2 * 2 + i / 2 % 2].at[i / 4]; });
    }
};

struct Shared {
    StoredBlock state[2][kKeyBlocks];
    RawBlock ring[kKeyBlocks][kRing];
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

    // What M's padded rows hold reaches only padded rows of the state.
    const auto start_batch = [&](int segment, int first_block) {
        const int lane = lane_index(), first = kBlock * first_block + lane % 4 * 4 + lane / 16;
        const float* m = summary_of(segment) + (value_dim + first) * kKeyDim + kBlock * warp + lane / 4 % 4 * 4;
#pragma unroll
        for (int i = 0; i < 2 * kBatch; ++i) {
            const int term = kBlock * (i / 2) + i % 2 * 2;
            const bool is_there = segment < split.segments - 1 && first + term < key_dim;
            RawBlock& block = shared.ring[warp][(first_block + i / 2) % kRing];
            ptx::cp_async(&block.pieces[i % 2 * kWarpSize + lane], is_there ? m + term * kKeyDim : params.summaries,
                          is_there ? 16 : 0);
        }
        ptx::cp_async_commit();
    };
#pragma unroll
    for (int block = 0; block < kRing; block += kBatch) start_batch(1, block);

    const auto own_part = [&](int segment) {
        BlockSum own;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            if (exists(i) && segment < split.segments - 1)
                own.values[i] = summary_of(segment)[column(i) * kKeyDim + key(i)];
        }
        return own;
    };
    BlockSum own = own_part(0);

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
        const BlockSum next_own = own_part(segment + 1);
        BlockSum carried[kBatch];
        if (segment > 0 && segment < split.segments - 1) {
            shared.state[segment % 2][warp].store(SplitOperand::of(state));
            __syncthreads();
#pragma unroll 4
            for (int done = 0; done < kKeyBlocks; done += kBatch) {
                ptx::cp_async_wait<kRing / kBatch - 1>();
                __syncwarp();
#pragma unroll
                for (int block = 0; block < kBatch; ++block) {
                    const StoredBlock& start = shared.state[segment % 2][done + block];
                    add_split_product(carried[block], start.load<ptx::Orientation::kAsStored>(),
                                      shared.ring[warp][(done + block) % kRing].operand());
                }
                __syncwarp();
                start_batch(segment + (done + kRing) / kKeyBlocks, (done + kRing) % kKeyBlocks);
            }
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            if (exists(i)) summary_of(segment)[column(i) * kKeyDim + key(i)] = state(i);
            state.values[i] = exists(i) ? own(i) + (carried[0](i) + carried[1](i)) : 0.0f;
        }
        if (segment == split.segments - 1) return ptx::cp_async_wait<0>();
        own = next_own;
    }
}
