// Finds the state that each segment starts from. `layout.cuh` explains it.
//
// Grid: one block per (split sequence that there may be, value head, 16 columns of the state). Each
// warp has 16 of the state's rows, transposed. Operands are split, so sums keep 16 bits.
//
// Options: kKeyDim, the K that the rows of summaries are padded to.
#include "attention/inverse.cuh"
#include "attention/split/layout.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/global.cuh"

constexpr int kKeyBlocks = kKeyDim / kBlock;
constexpr int kThreads = kKeyBlocks * kWarpSize;
constexpr int kBatchBlocks = 2;
constexpr int kBatches = kKeyBlocks / kBatchBlocks;  // in one M
constexpr int kRing = kKeyDim == 128 ? 4 : 2;        // divides kBatches, and fits 99 KB

// A lane's part of a block of M.
struct RawBlock {
    Vector<float, 2> pairs[4];

    // In the order of a right operand's quarters.
    __device__ SplitOperand split() const {
        return SplitOperand::of([&](int i) { return pairs[i % 2 * 2 + i / 2 % 2].at[i / 4]; });
    }
};

// The weights in M of some rows of the state. Their order and padding keep a warp's reads in different banks.
struct Batch {
    static constexpr int kRows = kBatchBlocks * kBlock;
    static constexpr int kStride = kKeyDim + 8;

    alignas(16) float values[kRows * kStride];

    // It only moves the row's bits about, so a thread's part of a place can be worked out once, and added.
    __device__ static constexpr u32 place(u32 row) {
        return (row / kBlock * kBlock + row % 4 * 4 + row / 4 % 4) * kStride;
    }

    __device__ RawBlock load(int block, u32 own_place) const {
        RawBlock raw;
#pragma unroll
        for (int term = 0; term < 4; ++term) {
            raw.pairs[term] =
                *reinterpret_cast<const Vector<float, 2>*>(values + own_place + place(kBlock * block + term));
        }
        return raw;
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
    const u32 piece_place = Batch::place(piece_row) + piece_column;
    const float* pieces = summary_of(1) + (value_dim + piece_row) * kKeyDim + piece_column;
    // Batches are started in order.
    const auto start_batch = [&](int segment, int batch) {
        if (segment < split.segments - 1) {
#pragma unroll
            for (int i = 0; i < Batch::kRows; i += kRowsAtOnce) {
                const int below = batch * Batch::kRows + i;
                ptx::cp_async(shared.ring[batch % kRing].values + piece_place + Batch::place(i),
                              pieces + below * kKeyDim, below < key_dim - piece_row ? 16 : 0);
            }
        }
        if (batch == kBatches - 1) pieces += per_slot;
        ptx::cp_async_commit();
    };
#pragma unroll
    for (int batch = 0; batch < kRing - 1; ++batch) start_batch(1, batch);
    // Waits for the oldest batch, and gives the place of the one before it to the newest.
    const auto await_batch = [&](int segment, int batch) {
        ptx::cp_async_wait<kRing - 2>();
        __syncthreads();
        start_batch(segment + (batch + kRing - 1) / kBatches, (batch + kRing - 1) % kBatches);
    };

    // The first summaries may have left L2. The head's blocks share out the asking.
    constexpr int kLine = 32;
    for (int segment = 2; segment < split.segments - 1; ++segment) {
        for (int i = (blockIdx.x % groups * kThreads + threadIdx.x) * kLine; i < per_head;
             i += groups * kThreads * kLine) {
            ptx::prefetch(summary_of(segment) + i);
        }
    }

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
    // Registers are loaded a batch ahead, so that those loads overlap the arithmetic.
    RawBlock ahead[kBatchBlocks];
    const int lane = lane_index();
    const u32 own_place = Batch::place(lane % 4 * 4) + kBlock * warp + lane / 4 * 2;
    await_batch(1, 0);
#pragma unroll
    for (int block = 0; block < kBatchBlocks; ++block) ahead[block] = shared.ring[0].load(block, own_place);
    for (int segment = 0;; ++segment) {
        const BlockSum next_own = own_part(segment + 1);
        BlockSum carried[kBatchBlocks];
        if (segment > 0 && segment < split.segments - 1) {
            shared.state[segment % 2][warp].store(SplitOperand::of(state));
#pragma unroll 4
            for (int batch = 0; batch < kBatches; ++batch) {
                await_batch(segment, batch + 1);
                SplitOperand start[kBatchBlocks];
#pragma unroll
                for (int block = 0; block < kBatchBlocks; ++block) {
                    start[block] =
                        shared.state[segment % 2][kBatchBlocks * batch + block].load<ptx::Orientation::kAsStored>(false,
                                                                                                                  lane);
                }
#pragma unroll
                for (int block = 0; block < kBatchBlocks; ++block) {
                    const RawBlock raw = ahead[block];
                    ahead[block] = shared.ring[(batch + 1) % kRing].load(block, own_place);
                    add_split_product(carried[block], start[block], raw.split());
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
