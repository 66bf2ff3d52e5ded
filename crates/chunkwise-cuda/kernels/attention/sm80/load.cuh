// A prepare warp's `cp.async` loads of a chunk from global memory.
#pragma once
#include "attention/common/decay.cuh"
#include "attention/sm80/layout.cuh"
#include "ptx/cp_async.cuh"

// Starts filling a tile, in paired order, from one head of a tensor. What lies past the chunk's
// inputs, or past the head's `dim` columns, becomes 0 and is not read.
template <class Source, class T, int kColumns>
__device__ inline void load_tile(PaddedTile<T, kColumns>& tile, const Tensor<4>& tensor, const Chunk& chunk, int head,
                                 int column, int dim, i64 update_stride = 0) {
    static_assert(sizeof(Source) == sizeof(T));
    constexpr int kVecLen = PaddedTile<T, kColumns>::kVecLen, kStride = PaddedTile<T, kColumns>::kStride;
    // The warp covers kDown rows of kAcross vectors at a time.
    constexpr int kAcross = kColumns % (8 * kVecLen) == 0 ? 8 : 4, kDown = kWarpSize / kAcross;
    const int top = lane_index() / kAcross, left = lane_index() % kAcross * kVecLen;
    const TokenUpdate<kUpdates> update = {u32(chunk.token + 2 * top)};
    const Source* first = tensor.at<Source>(tensor.offset(chunk.row, update.token(), head) + column + left);
    T* target = tile.block(0).at(top, left);
    const auto copy = [&](auto bytes_at) {
#pragma unroll
        for (int down = 0; down < kBlock; down += kDown) {
            const Source* row = first + update.ahead(token_at(down)).offset(tensor.stride[1], update_stride);
#pragma unroll
            for (int across = 0; across < kColumns; across += kAcross * kVecLen) {
                ptx::cp_async(target + (down * kStride + across), row + across,
                              bytes_at(2 * top + token_at(down), left + across));
            }
        }
    };
    const int tokens = chunk.extent.inputs, columns = dim - column;
    if (tokens == kChunkLen && columns >= kColumns) {
        copy([](int, int) { return 16; });
    } else {
        copy([&](int token, int at) { return token < tokens ? clamped(columns - at, 0, kVecLen) * sizeof(T) : 0; });
    }
}

// Starts the copies of all of a chunk's tiles, as one group.
template <class AnyStage>
__device__ inline void load_tiles(AnyStage& stage, const Problem& problem, const Chunk& chunk) {
    load_tile<Key>(stage.q, problem.q, chunk, chunk.key_head, 0, problem.key_dim);
    load_tile<Key>(stage.k, problem.k, chunk, chunk.key_head, 0, problem.key_dim, problem.k_update_stride);
    if constexpr (kPerChannel) {
        load_tile<Decay>(stage.gate, problem.gates.log_decay, chunk, chunk.head, 0, problem.key_dim);
    }
    load_tile<Input>(stage.v, problem.v, chunk, chunk.head, chunk.column, problem.value_dim, problem.v_update_stride);
    ptx::cp_async_commit();
}

// The gates that have one value for each token. Lanes l and l + 16 both handle token l.
struct TokenGates {
    float log2_decay;  // from the chunk's start through this token; 0 with a decay per channel
    float beta;        // without the delta rule, the factor on the values
};

// Both gates of a chunk, on their way from memory.
struct FetchedGates {
    GateReader<kChunkLen, kUpdates> decay, beta;

    __device__ void fetch(const Gates& gates, const Chunk& chunk) {
        if constexpr (!kPerChannel)
            decay.fetch(gates.log_decay, chunk.row, chunk.token, chunk.head, chunk.extent.inputs);
        if constexpr (kDeltaRule) beta.fetch(gates.beta, chunk.row, chunk.token, chunk.head, chunk.extent.inputs);
    }

    __device__ TokenGates finish(const Gates& gates, const Chunk& chunk) const {
        const int inputs = chunk.extent.inputs;
        if constexpr (kMamba) {
            Vector<float, 1> scale;
            const float log2_decay = decay.limited_log2_decays(gates, chunk.gate, inputs, scale, chunk.token).at[0];
            return {log2_decay, scale.at[0]};
        }
        return {kPerChannel ? 0.0f : decay.log2_decays(gates, chunk.gate, inputs, chunk.token).at[0],
                beta.betas(gates, inputs, kDeltaRule).at[0]};
    }
};
