// Sums dq and dk over the value heads of a key head, which are the blocks of a cluster, and stores them.
//
// This is a reduce-scatter through distributed shared memory. A consumer thread has kUnits vectors of a chunk's dq and
// dk, and each block owns a run of them. The thread sends each vector to the owning block. That block's producer
// warpgroup adds them up one chunk later, in the order of the heads, so blocks hardly wait for each other.
#pragma once
#include "attention/backward/gradients/sums.cuh"
#include "ptx/cluster.cuh"

constexpr int kGroups = 2;  // of consumers

class Exchange {
    using Eight = Packed<Input, 8>;

    // A warp takes four rows of a tile at a time.
    static constexpr u32 kPasses = kBlock / 4, kUnits = 2 * kPasses, kOwned = (kUnits + kHeads - 1) / kHeads;

public:
    // By one thread, before `join`.
    __device__ void init() {
        ptx::mbarrier_init(received_, 1);
        ptx::mbarrier_init(emptied_, kWarps * kHeads);
        ptx::mbarrier_init_fence();
    }

    // Waits until every block of the cluster has initialised its barriers. A barrier of the block must come first.
    __device__ static void join() {
        if constexpr (kHeads == 1) return;
        ptx::cluster_arrive();
        ptx::cluster_wait();
    }

    // Sends this warp's rows of a tile of dq and of one of dk, for chunk `number`.
    __device__ void send(u32 number, Tile* tiles) {
        if constexpr (kHeads > 1) {
            const u32 bytes = smaller(kUnits - kOwned * rank(), kOwned) * (kHeads - 1) * sizeof(receive_buffer_[0][0]);
            if (thread_index() == 0) ptx::mbarrier_arrive_expecting(received_, bytes);
            if (number > 0) ptx::mbarrier_wait(emptied_, (number - 1) % 2);
        }
        const int top = first_token(), left = channel(), thread = thread_index();
#pragma unroll
        for (int ahead = kHeads - 1; ahead >= 0; --ahead) {
            const u32 owner = (rank() + ahead) % kHeads;
            Vec128 vecs[kOwned] = {};
            for_each_unit(owner, [&](int i, u32 unit) {
                vecs[i] = *reinterpret_cast<Vec128*>(tiles[unit / kPasses].at(top + tokens_down(unit), left));
            });
            for_each_unit(owner, [&](int i, u32) {
                Vec128& place = receive_buffer_[rank()][i][thread];
                if (ahead == 0) {
                    place = vecs[i];
                } else {
                    ptx::cluster_send(place, vecs[i], received_, owner);
                }
            });
        }
        __syncwarp();
    }

    // Waits for the other blocks' vectors of chunk `number`, and stores the sums that this block owns. The producer
    // warpgroup calls it, after a barrier that follows the consumers' `send`.
    __device__ void store(const Params& params, u32 number, const Chunk& chunk, int key_head) {
        if constexpr (kHeads > 1) ptx::mbarrier_wait(received_, number % 2);
        // There are registers for four loads in flight.
        constexpr u32 kAtOnce = kHeads == 1 ? 2 : 1;
        const u32 first = kOwned * rank();
#pragma unroll 1
        for (u32 unit = first; unit < smaller(first + kOwned, kUnits); unit += kAtOnce) {
            Eight sums[kAtOnce][kGroups];
#pragma unroll
            for (int i = 0; i < kAtOnce * kGroups; ++i)
                sums[i / kGroups][i % kGroups] =
                    sum_of(unit - first + i / kGroups, kWarpgroupSize * (i % kGroups) + copier_index());
            const Tensor<4>& tensor = params.d_keys[unit / kPasses];
            const int token = first_token() + tokens_down(unit);
            const i64 start = tensor.offset(chunk.row, u32(chunk.token + token), key_head) + channel();
#pragma unroll
            for (int i = 0; i < kAtOnce * kGroups; ++i) {
                const int down = tokens_down(i / kGroups), column = kTileColumns * (i % kGroups);
                i64 row = start + down * tensor.stride[1];
                bool exists = token + down < chunk.inputs && column + channel() < params.problem.key_dim;
                if (kUpdates > 1 && unit < kPasses) {
                    const TokenUpdate<kUpdates> update = {u32(chunk.token + token + down)};
                    row = tensor.offset(chunk.row, update.token(), key_head) + channel(), exists &= update.is_last();
                }
                store_keys(tensor, row + column, sums[i / kGroups][i % kGroups], exists);
            }
        }
    }

    // Tells the other blocks that the receive buffer is free. It follows each `store` but the last.
    __device__ void release() {
        __syncwarp();
        if (kHeads > 1 && lane_index() < kHeads) ptx::cluster_mbarrier_arrive(emptied_, lane_index());
    }

private:
    __device__ static u32 rank() { return ptx::cluster_rank() % kHeads; }
    __device__ static int first_token() { return kBlock * warp_in_group() + lane_index() / 8; }
    __device__ static u32 tokens_down(u32 unit) { return unit % kPasses * 4; }
    __device__ static int channel() { return lane_index() % 8 * 8; }

    template <class Use>
    __device__ static void for_each_unit(u32 owner, Use use) {
#pragma unroll
        for (int i = 0; i < int(kOwned); ++i) {
            if (kUnits % kHeads == 0 || kOwned * owner + i < kUnits) use(i, kOwned * owner + i);
        }
    }

    __device__ Eight sum_of(int index, int thread) {
        const auto part = [&](int head) {
            return Eight::load(reinterpret_cast<Input*>(&receive_buffer_[head][index][thread]));
        };
        Eight first = part(0);
        if constexpr (kHeads == 2) {
            const Eight second = part(1);
            const u32 ones = ptx::pack<Input>(1.0f, 1.0f);
#pragma unroll
            for (int i = 0; i < Eight::kWords; ++i)
                first.words[i] = ptx::fma_pairs<Input>(first.words[i], ones, second.words[i]);
        }
        if constexpr (kHeads <= 2) return first;
        float sums[8];
        first.widen(sums);
#pragma unroll
        for (int head = 1; head < kHeads; ++head) {
            const Eight next = part(head);
#pragma unroll
            for (int i = 0; i < 8; ++i) sums[i] += next[i];
        }
        return Eight::rounded(sums);
    }

    Vec128 receive_buffer_[kHeads][kOwned][kGroups * kWarpgroupSize];
    ptx::Mbarrier received_;  // by the other blocks' vectors
    ptx::Mbarrier emptied_;   // by every producer warp of the cluster
};
