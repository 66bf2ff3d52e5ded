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
constexpr int kThreads = kKeyBlocks * kWarpSize;
constexpr int kBatchBlocks = 2;
constexpr int kBatches = kKeyBlocks / kBatchBlocks;  // in one M
constexpr int kRing = kKeyDim == 128 ? 4 : 2;        // divides kBatches, and fits 99 KB

// The weights in M of some rows of the state. Their order and padding keep a warp's reads in different banks.
struct Batch {
    static constexpr int kRows = kBatchBlocks * kBlock;

    alignas(16) float rows[kRows][kKeyDim + 8];

    __device__ float* at(u32 row, int column) {
        return &rows[row / kBlock * kBlock + row % 4 * 4 + row / 4 % 4][column];
    }

    __device__ SplitOperand operand(int block, int warp) {
        const int lane = lane_index();
        Vector<float, 2> pairs[4];
#pragma unroll
        for (int term = 0; term < 4; ++term) {
            const float* pair = at(kBlock * block + lane % 4 * 4 + term, kBlock * warp + lane / 4 * 2);
            pairs[term] = *reinterpret_cast<const Vector<float, 2>*>(pair);
        }
        // In the order of a right operand's quarters.
        return SplitOperand::of([&](int i) { return pairs[i % 2 * 2 + i / 2 % 2].at[i / 4]; });
    }
};

struct Shared {
    StoredBlock state[2][kKeyBlocks];
    Batch ring[kRing];
};
static_assert(sizeof(Shared) == kSharedBytes);

// The row of the state that value `i` of a block stands for. This order gives each lane neighbours in memory.
__device__ inline int key_in_block(int i) { return lane_index() % 4 * 4 + i % 2 * 2 + i / 4; }

extern "C" __global__ void __launch_bounds__(kThreads) attention_split_link(const __grid_constant__ Params params) {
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
    const i64 per_head = (value_dim + key_dim) * kKeyDim, per_slot = per_head * problem.value_heads;
    float* const summaries = params.summaries + split.first_slot * per_slot + head * per_head;
    const auto summary_of = [&](int segment) { return summaries + segment * per_slot; };

    // Neighbouring threads copy neighbouring pieces, which is several times faster than each fetching its own.
    // What M's padding holds reaches only padded rows of the state.
    constexpr int kPieces = kKeyDim / 4, kRowsAtOnce = kThreads / kPieces;
    const int piece_row = threadIdx.x / kPieces, piece_column = threadIdx.x % kPieces * 4;
    const auto start_batch = [&](int segment, int batch) {
        if (segment < split.segments - 1) {
            const float* m = summary_of(segment) + (value_dim + piece_row) * kKeyDim + piece_column;
#pragma unroll
            for (int i = 0; i < Batch::kRows; i += kRowsAtOnce) {
                const int below = batch * Batch::kRows + i;
                ptx::cp_async(shared.ring[batch % kRing].at(i + piece_row, piece_column), m + below * kKeyDim,
                              piece_row + below < key_dim ? 16 : 0);
            }
        }
        ptx::cp_async_commit();
    };
#pragma unroll
    for (int batch = 0; batch < kRing - 1; ++batch) start_batch(1, batch);

    // Values 2h, 2h + 4, 2h + 1 and 2h + 5 of a lane's eight are neighbours in memory.
    const auto quad_of = [&](int segment, int half) {
        return reinterpret_cast<Vector<float, 4>*>(summary_of(segment) + column(2 * half) * kKeyDim + left);
    };
    const auto own_part = [&](int segment) {
        BlockSum own;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            if (!exists(2 * half) || segment >= split.segments - 1) continue;
            const Vector<float, 4> quad = *quad_of(segment, half);
#pragma unroll
            for (int j = 0; j < 4; ++j) own.values[2 * half + j / 2 + j % 2 * 4] = quad.at[j];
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
        BlockSum carried[kBatchBlocks];
        if (segment > 0 && segment < split.segments - 1) {
            shared.state[segment % 2][warp].store(SplitOperand::of(state));
#pragma unroll 4
            for (int batch = 0; batch < kBatches; ++batch) {
                ptx::cp_async_wait<kRing - 2>();
                __syncthreads();
                start_batch(segment + (batch + kRing - 1) / kBatches, (batch + kRing - 1) % kBatches);
#pragma unroll
                for (int block = 0; block < kBatchBlocks; ++block) {
                    const StoredBlock& start = shared.state[segment % 2][kBatchBlocks * batch + block];
                    add_split_product(carried[block], start.load<ptx::Orientation::kAsStored>(),
                                      shared.ring[batch % kRing].operand(block, warp));
                }
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
            if (exists(i)) *quad_of(segment, i / 2) = {{state(i), state(i + 4), state(i + 1), state(i + 5)}};
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            state.values[i] = exists(i) ? own(i) + (carried[0](i) + carried[1](i)) : 0.0f;
        }
        if (segment == split.segments - 1) return;
        own = next_own;
    }
}
