// How the warps of `link.cu` pass the state from one piece to the next.
#pragma once
#include "ptx/cluster.cuh"
#include "tile/split.cuh"

constexpr int kKeyBlocks = kKeyDim / kBlock;
constexpr int kClusterBlocks = kPaired ? 2 : 1, kTeams = kClusterBlocks;
constexpr int kTeamWarps = kKeyBlocks / kClusterBlocks;
constexpr int kThreads = kKeyBlocks * kWarpSize;
static_assert(kDeltaRule || !kPaired);

// The state before a piece, in two parts.
struct Inbox {
    Vec128 high[kKeyBlocks][kWarpSize], low[kKeyBlocks][kWarpSize];
    ptx::Mbarrier filled;  // in a pair
};

struct Shared {
    Inbox inboxes[2];  // for the even and the odd pieces of a run
};
static_assert(sizeof(Shared) <= kSharedBytes);

// A warp's end of the exchange. A "turn" is a piece's number within its run.
class Exchange {
public:
    // The whole cluster constructs it. Without `all_low_parts`, a warp gets only the low part of its own block.
    __device__ explicit Exchange(bool all_low_parts) : all_low_parts_(all_low_parts) {
        if constexpr (kPaired) {
            if (threadIdx.x < 2) {
                ptx::mbarrier_init(ptx::shared_memory<Shared>().inboxes[threadIdx.x].filled, 1);
                ptx::mbarrier_init_fence();
            }
            end_run();
        }
    }

    __device__ u32 team() const { return kPaired ? warp_ / kTeamWarps : 0; }
    __device__ u32 block() const { return rank() * kTeamWarps + warp_ % kTeamWarps; }

    // Sends this warp's block of the state before a turn.
    __device__ void send(u32 turn, const BlockSum& state) const {
        Inbox& inbox = inbox_of(turn);
        const auto [high, low] = SplitOperand::of(state);
        const auto send_part = [&](Vec128(&part)[kKeyBlocks][kWarpSize], const Operand& own, u32 target) {
            const Vec128 words = {{own.pairs[0], own.pairs[1], own.pairs[2], own.pairs[3]}};
            if constexpr (kPaired) {
                ptx::cluster_send(part[block()][lane_], words, inbox.filled, target);
            } else {
                part[block()][lane_] = words;
            }
        };
#pragma unroll
        for (int target = 0; target < kClusterBlocks; ++target) send_part(inbox.high, high, target);
        send_part(inbox.low, low, rank());
        if (kPaired && all_low_parts_) send_part(inbox.low, low, rank() ^ 1);
    }

    // Waits for the state before one of the team's turns. It stays in place until this warp's next `send`.
    __device__ const Inbox& receive(u32 turn) {
        Inbox& inbox = inbox_of(turn);
        if constexpr (kPaired) {
            const u32 blocks = kKeyBlocks + (all_low_parts_ ? kKeyBlocks : kTeamWarps);
            if (warp_ % kTeamWarps == 0 && lane_ == 0)
                ptx::mbarrier_arrive_expecting(inbox.filled, blocks * sizeof(inbox.high[0]));
            ptx::mbarrier_wait(inbox.filled, received_++ % 2);
        } else {
            __syncthreads();
        }
        return inbox;
    }

    // The whole cluster calls this between runs.
    __device__ static void end_run() {
        __syncthreads();
        if constexpr (kPaired) ptx::cluster_arrive(), ptx::cluster_wait();
    }

private:
    __device__ static u32 rank() { return kPaired ? ptx::cluster_rank() : 0; }
    __device__ Inbox& inbox_of(u32 turn) const { return ptx::shared_memory<Shared>().inboxes[turn % 2]; }

    bool all_low_parts_;
    u32 warp_ = warp_index(), lane_ = threadIdx.x % kWarpSize;
    u32 received_ = 0;
};
