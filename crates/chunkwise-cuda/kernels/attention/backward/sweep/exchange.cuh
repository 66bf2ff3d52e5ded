// Sums dq and dk over the value heads of a key head, which are the blocks of a cluster, and stores them.
//
// This is a reduce-scatter through distributed shared memory. A consumer thread has kUnits vectors of a chunk's dq and
// dk, and each block owns a run of them. The thread sends each vector to the owning block. That block's producer
// warpgroup adds them up one chunk later, in the order of the heads, so blocks hardly wait for each other.
//
// A unit is 8 tokens and 32 channels for each warp. A consumer sends its accumulators' pairs as they lie, and the
// producer's `ldmatrix` transposes them among each token's four lanes, into runs of 8 channels.
#pragma once
#include "attention/backward/gradients/sums.cuh"
#include "ptx/cluster.cuh"

constexpr int kGroups = 2;  // of consumers

class Exchange {
    using Eight = Packed<Input, 8>;

    // Of dq or dk, and of both.
    static constexpr u32 kPasses = 4, kUnits = 2 * kPasses, kOwned = (kUnits + kHeads - 1) / kHeads;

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

    // Waits until the consumers may send chunk `number`.
    __device__ void begin(u32 number) {
        if constexpr (kHeads == 1) return;
        const u32 bytes = smaller(kUnits - kOwned * rank(), kOwned) * (kHeads - 1) * sizeof(receive_buffer_[0][0]);
        if (thread_index() == 0) ptx::mbarrier_arrive_expecting(received_, bytes);
        if (number > 0) ptx::mbarrier_wait(emptied_, (number - 1) % 2);
    }

    // Sends this warp's rows of a tile of dq, or of dk.
    __device__ void send(bool is_k, const TileOperand& tile) {
        const u32 thread = thread_index(), own = thread / kWarpSize * kWarpSize + place_of(thread / 4 % 8, thread % 4);
#pragma unroll
        for (u32 pass = 0; pass < kPasses; ++pass) {
            const u32 unit = kPasses * is_k + pass, owner = unit / kOwned;
            const u32 *left = tile.blocks[pass % 2 * 2].pairs + pass / 2,
                      *right = tile.blocks[pass % 2 * 2 + 1].pairs + pass / 2;
            const Vec128 vec = {{left[0], left[2], right[0], right[2]}};
            Vec128& place = receive_buffer_[rank()][unit % kOwned][own];
            if (owner == rank()) {
                place = vec;
            } else {
                ptx::cluster_send(place, vec, received_, owner);
            }
        }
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
                sums[i / kGroups][i % kGroups] = sum_of(unit - first + i / kGroups, i % kGroups);
            const Tensor<4>& tensor = params.d_keys[unit / kPasses];
            const int token = kBlock * warp_in_group() + row_in_block(unit & 2);
            const int channel = unit % 2 * 32 + lane_index() % 4 * 8;
            u32 row = chunk.token + token;
            bool exists = token < chunk.inputs;
            if (kUpdates > 1 && unit < kPasses) {
                const TokenUpdate<kUpdates> update = {row};
                row = update.token(), exists &= update.is_last();
            }
            const i64 start = tensor.offset(chunk.row, row, key_head) + channel;
#pragma unroll
            for (int i = 0; i < kAtOnce * kGroups; ++i) {
                const int column = i / kGroups * 32 + i % kGroups * kTileColumns;
                store_keys(tensor, start + column, sums[i / kGroups][i % kGroups],
                           exists && channel + column < params.problem.key_dim);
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

    // Where the vector of a token's `lane`-th lane lies among its warp's. Neither side has bank conflicts.
    __device__ static u32 place_of(u32 token, u32 lane) { return 8 * lane + (token ^ 2 * lane); }

    __device__ Eight sum_of(int index, int group) {
        const u32 thread = copier_index(), own = thread / kWarpSize * kWarpSize + place_of(thread % 8, thread / 8 % 4);
        const auto part = [&](int head) {
            Eight eight;
            ptx::load_matrices<ptx::Orientation::kAsStored>(
                eight.words, &receive_buffer_[head][index][kWarpgroupSize * group + own]);
            return eight;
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
