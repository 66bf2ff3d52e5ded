// The end of a task of `gradients.cu`: adds each token's pair with itself to dq and dk, takes them through the norms,
// and stores them. Eight lanes share a token, and each has one vector of each tile.
#pragma once
#include "attention/backward/gradients/layout.cuh"

class Epilogue {
    using Eight = Packed<Input, 8>;
    static constexpr int kAcross = kTileColumns / 8, kDown = kThreads / kAcross, kPasses = kChunkLen / kDown;

public:
    // Reads this thread's vectors of q and k. After a barrier, dq and dk can take their place.
    __device__ explicit Epilogue(KeyTiles& tiles) : tiles_(tiles) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) vectors_[pass] = read(pass);
    }

    // It follows a barrier after that.
    __device__ void store(const Params& params, Shared& shared, const Task& task) const {
        const Chunk chunk = params.splits_keys ? task.chunk.in_scratch() : task.chunk;
        const int head = params.heads_per_task == 1 ? task.first_head : task.key_head;
        const int column = kTileColumns * task.first_tile + left_;
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
            const int token = top_ + kDown * pass;
            const Vectors gradients = read(pass);
            const float pair = shared.own.sum[token];
#pragma unroll
            for (int is_k = 0; is_k < 2; ++is_k) {
                const auto &own = vectors_[pass].of[is_k], &other = vectors_[pass].of[!is_k];
                const float norm = params.projects ? (is_k ? shared.meta.k_norm : shared.meta.q_norm)[token] : 0.0f;
                float values[kKeyTiles][8], parts[kKeyTiles] = {};
#pragma unroll
                for (int n = 0; n < 8 * kKeyTiles; ++n) {
                    const int tile = n % kKeyTiles, i = n / kKeyTiles;
                    values[tile][i] = fmaf(pair, other[tile][i], gradients.of[is_k][tile][i]);
                    parts[tile] = fmaf(values[tile][i], own[tile][i], parts[tile]);
                }
                const float along = sum_lanes<1, kAcross>((parts[0] + parts[1]) * norm) * norm;
                const Tensor<4>& tensor = params.d_keys[is_k];
                const i64 first = tensor.offset(u32(chunk.row), u32(chunk.token + top_), u32(head)) + column;
#pragma unroll
                for (int tile = 0; tile < kKeyTiles; ++tile) {
#pragma unroll
                    for (int i = 0; i < 8; ++i) values[tile][i] = fmaf(-along, own[tile][i], values[tile][i]);
                    store_keys(tensor, first + kDown * pass * tensor.stride[1] + kTileColumns * tile,
                               Eight::rounded(values[tile]),
                               token < chunk.inputs && column + kTileColumns * tile < params.problem.key_dim);
                }
            }
        }
    }

private:
    struct Vectors {
        Eight of[2][kKeyTiles];  // for q and for k
    };

    __device__ Vectors read(int pass) const {
        Vectors vectors;
#pragma unroll
        for (int tile = 0; tile < kKeyTiles; ++tile) {
            const auto load = [&](Tile& from) {
                return Eight::load(from.at(top_, left_) + kDown * pass * kTileColumns);
            };
            vectors.of[0][tile] = load(tiles_.q[tile]), vectors.of[1][tile] = load(tiles_.k[tile]);
        }
        return vectors;
    }

    KeyTiles& tiles_;
    int top_ = thread_index() / kAcross, left_ = thread_index() % kAcross * 8;
    Vectors vectors_[kPasses];
};
