// The shared memory of `gradients.cu`, and its sums over the value columns, on tensor cores.
#pragma once
#include "attention/backward/tf32/scratch.cuh"
#include "common/quad.cuh"
#include "ptx/cp_async.cuh"
#include "tile/block.cuh"
#include "tile/tf32.cuh"

// The channels of a task, and the value columns of a pipeline stage.
constexpr int kChannels = 64, kStageColumns = 16;
constexpr int kChunkBlocks = kChunkLen / kBlock;
// The paddings of rows keep the lanes of one access in different banks.
constexpr int kChannelStride = kChannels + 8, kColumnStride = kStageColumns + 4, kPairStride = kChunkLen + 4;
static_assert(kThreads == kChannels * kChunkBlocks);

using ChannelRows = float[kChunkLen][kChannelStride];
using PairRows = float[kChunkLen][kPairStride];

struct Task {
    Chunk chunk;
    u32 place;
    int head, first_channel;
};

struct Stage {
    float d_out[kChunkLen][kColumnStride], d_v[kChunkLen][kColumnStride], written[kChunkLen][kColumnStride];
    float states[2][kStageColumns][kChannelStride];  // for each direction
};

struct ProductRows {
    ChannelRows queries, reads, writes;  // S do, -S dv and dS' W
};

struct InputRows {
    ChannelRows q, k, decay;  // q and k are normalised
};

struct alignas(16) Shared {
    union {
        Stage stages[2];
        ProductRows products;
        InputRows inputs;
    };
    PairRows scores, kkt;  // do.W and -dv.W, on and below the diagonal
    float beta[kChunkLen], q_norm[kChunkLen], k_norm[kChunkLen];
    float exchanged[2][2][kChunkBlocks][kChannels];  // two rounds of two numbers from each thread
    GateConstants constants[kChannels];
    Task task;
};
static_assert(sizeof(Shared) <= kSharedBytes);

// A warp has one block of 16 tokens, half of the task's channels, and one of the two matrices of pairs.
class ColumnSums {
public:
    // Leaves the sums in shared memory, before a barrier. Returns a quarter of the sum of S dS' for this thread's
    // channel.
    __device__ float run(const Params& params, Shared& shared, const Task& task) {
        const int stages = KeptLayout(params.problem).columns / kStageColumns;
        float states = 0.0f;
        request(params, shared.stages[0], task, 0);
#pragma unroll 1
        for (int index = 0; index < stages; ++index) {
            ptx::cp_async_wait<0>();
            __syncthreads();
            if (index + 1 < stages) request(params, shared.stages[(index + 1) % 2], task, kStageColumns * (index + 1));
            Stage& stage = shared.stages[index % 2];
            add(stage);
#pragma unroll
            for (int i = 0; i < kStageColumns / kChunkBlocks; ++i) {
                const int column = kChunkBlocks * i + threadIdx.x / kChannels, channel = threadIdx.x % kChannels;
                states = fmaf(stage.states[kForward][column][channel], stage.states[kReverse][column][channel], states);
            }
        }
        __syncthreads();
        store(shared);
        return states;
    }

private:
    using Left = Tf32Operand<kSplit>;
    static constexpr int kTiles = kChannels / 2 / 8;

    // Warps w and w + 4 share a scheduler, so one takes a short row of pairs and the other a long one.
    __device__ static int half() { return threadIdx.x / kWarpSize / kChunkBlocks; }
    __device__ static int block() { return (threadIdx.x / kWarpSize ^ 3 * half()) % kChunkBlocks; }

    __device__ static void request(const Params& params, Stage& stage, const Task& task, int column) {
        const KeptLayout kept(params.problem);
        const int token = threadIdx.x / 4, left = threadIdx.x % 4 * 4, at = token * kept.columns + column + left;
        const u32 bytes = token < task.chunk.inputs ? 16 : 0;
        ptx::cp_async(&stage.d_out[token][left], kept.d_out(params, task.place) + at, bytes);
        ptx::cp_async(&stage.d_v[token][left], kept.solved(params, kReverse, task.place) + at,
                      params.delta_rule() ? bytes : 0);
        ptx::cp_async(&stage.written[token][left], kept.solved(params, kForward, task.place) + at, bytes);
        const int row = threadIdx.x / 16, channel = threadIdx.x % 16 * 4;
#pragma unroll
        for (int direction = 0; direction < 2; ++direction) {
            const float* state = kept.state(params, Direction(direction), task.place);
            ptx::cp_async(&stage.states[direction][row][channel],
                          state + (column + row) * kept.channels + task.first_channel + channel);
        }
        ptx::cp_async_commit();
    }

    __device__ void add(Stage& stage) {
#pragma unroll 1
        for (int column = 0; column < kStageColumns; column += 8) {
            const auto left = [&](const float (&rows)[kChunkLen][kColumnStride]) {
                return Left::load(&rows[kBlock * block()][column], kColumnStride, 1);
            };
            const auto add_state = [&](const Left& tokens, Direction direction, float (&sums)[kTiles][4]) {
#pragma unroll
                for (int tile = 0; tile < kTiles; ++tile)
                    tokens.add(sums[tile], &stage.states[direction][column][8 * (kTiles * half() + tile)],
                               kChannelStride, 1);
            };
            add_state(left(stage.written), kReverse, writes_);
            add_state(left(stage.d_out), kForward, queries_);
            add_state(left(stage.d_v), kForward, reads_);
            const Left later = left(half() == 0 ? stage.d_out : stage.d_v);
#pragma unroll
            for (int tile = 0; tile < 2 * kChunkBlocks; ++tile) {
                if (tile % 2 == 0 && tile / 2 > block()) break;
                later.add(pairs_[tile], &stage.written[8 * tile][column], 1, kColumnStride);
            }
        }
    }

    template <int kCount, int kStride>
    __device__ static void store(const float (&sums)[kCount][4], float sign, float (&rows)[kChunkLen][kStride],
                                 int first) {
#pragma unroll
        for (int n = 0; n < 4 * kCount; n += 2) {
            float* pair = &rows[kBlock * block() + Left::row(n % 4)][first + n / 4 * 8 + Left::column(0)];
            *reinterpret_cast<Vector<float, 2>*>(pair) = {{sign * sums[n / 4][n % 4], sign * sums[n / 4][n % 4 + 1]}};
        }
    }

    __device__ void store(Shared& shared) const {
        store(queries_, 1.0f, shared.products.queries, 8 * kTiles * half());
        store(reads_, -1.0f, shared.products.reads, 8 * kTiles * half());
        store(writes_, 1.0f, shared.products.writes, 8 * kTiles * half());
        store(pairs_, half() == 0 ? 1.0f : -1.0f, half() == 0 ? shared.scores : shared.kkt, 0);
    }

    float queries_[kTiles][4] = {}, reads_[kTiles][4] = {}, writes_[kTiles][4] = {};
    float pairs_[2 * kChunkBlocks][4] = {};
};
