// Sums dq and dk over the value heads of a key head, which are the blocks of a cluster, and stores them.
//
// A thread has kUnits pieces of a chunk's dq and dk, and the blocks own them in turn. It sends each to the same thread
// of its owner, which adds them up a chunk later, in the order of the heads. So blocks hardly wait for each other.
#pragma once
#include "attention/backward/product.cuh"
#include "common/packed.cuh"
#include "ptx/cluster.cuh"

class Exchange {
public:
    // By one thread, before `join`.
    __device__ void init(u32 heads) {
        ptx::mbarrier_init(received_, 1);
        ptx::mbarrier_init(emptied_, kWarps * heads);
        ptx::mbarrier_init_fence();
    }

    // After a barrier of the block.
    __device__ static void join(u32 heads) {
        if (heads == 1) return;
        ptx::cluster_arrive();
        ptx::cluster_wait();
    }

    // Takes this warp's rows of a panel of dq and one of dk, for the chunk of this number.
    __device__ void send(u32 heads, u32 number, Panel* panels) {
        const u32 rank = ptx::cluster_rank();
        if (heads > 1) {
            const u32 owned = ceil_div<u32>(kUnits - rank, heads);
            if (thread_index() == 0) ptx::mbarrier_arrive_expecting(received_, owned * (heads - 1) * sizeof(inbox_[0]));
            if (number > 0) ptx::mbarrier_wait(emptied_, (number - 1) % 2);
        }
        Piece pieces[kUnits];
#pragma unroll
        for (int unit = 0; unit < kUnits; ++unit) {
            pieces[unit] = *reinterpret_cast<Piece*>(panels[unit / kPasses].at(token(unit), channel()));
        }
        u32 owner = 0;
#pragma unroll
        for (int unit = 0; unit < kUnits; ++unit) {
            Piece& place = inbox_[unit - owner + rank][thread_index()];
            if (owner == rank) {
                place = pieces[unit];
            } else {
                ptx::cluster_send(place, pieces[unit], received_, owner);
            }
            if (++owner == heads) owner = 0;
        }
        __syncwarp();
    }

    // Stores this block's part of that chunk.
    __device__ void store(const Params& params, u32 number, const Chunk& chunk, int key_head) {
        using Eight = Packed<bf16, 8>;
        const u32 heads = params.problem.group, rank = ptx::cluster_rank();
        const int column = kPanelColumns * group_index() + channel();
        if (heads > 1) ptx::mbarrier_wait(received_, number % 2);
#pragma unroll 1
        for (u32 unit = rank; unit < kUnits; unit += heads) {
            float sums[8] = {};
#pragma unroll 1
            for (u32 head = 0; head < heads; ++head) {
                const Eight part = Eight::load(reinterpret_cast<bf16*>(&inbox_[unit - rank + head][thread_index()]));
#pragma unroll
                for (int i = 0; i < 8; ++i) sums[i] += part[i];
            }
            const Tensor<4>& tensor = params.d_keys[unit / kPasses];
            Eight::rounded(sums).store(
                tensor.at<bf16>(tensor.offset(chunk.row, chunk.token + token(unit), key_head) + column),
                tensor.present() && token(unit) < chunk.inputs && column < params.problem.key_dim);
        }
    }

    // After `store`, unless that was the last.
    __device__ void release(u32 heads) {
        __syncwarp();
        if (heads > 1 && lane_index() < heads) ptx::cluster_mbarrier_arrive(emptied_, lane_index());
    }

private:
    // A warp takes four rows of a panel at a time.
    static constexpr int kPasses = kBlock / 4, kUnits = 2 * kPasses;
    static_assert(kMostHeads <= 4, "the inbox has a slot for every head of every owned unit");

    __device__ static int token(u32 unit) { return kBlock * warp_in_group() + unit % kPasses * 4 + lane_index() / 8; }
    __device__ static int channel() { return lane_index() % 8 * 8; }

    Piece inbox_[kUnits + 1][kThreads];
    ptx::Mbarrier received_;  // by the other blocks' pieces
    ptx::Mbarrier emptied_;   // by every warp of the cluster
};
