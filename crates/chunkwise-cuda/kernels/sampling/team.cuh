// The blocks that share a row, and their two exchanges: of maxima, and then of sums.
//
// From sm_90 on they are a cluster, and each sends its value into the others' shared memory. Before
// that the kernel is launched three times: passes 0 and 1 each end by leaving a value in `partials`,
// and pass 2 goes through to the end. A row with a single block needs neither.
#pragma once
#include "ptx/cluster.cuh"
#include "ptx/dependent.cuh"
#include "sampling/rows.cuh"

// Exact, because no part of 22 bits can overflow.
__device__ inline u64 warp_sum(u64 value) {
    constexpr u32 kMask = (1u << 22) - 1;
    const u64 low = __reduce_add_sync(kFullWarp, u32(value) & kMask);
    const u64 middle = __reduce_add_sync(kFullWarp, u32(value >> 22) & kMask);
    const u64 high = __reduce_add_sync(kFullWarp, u32(value >> 44));
    return low + (middle << 22) + (high << 44);
}

class Team {
public:
    // Global memory may be touched only after this.
    __device__ Team(const Split& split, const Part& part)
        : split(split), shared(ptx::shared_memory<Shared>()), rank(part.rank), parts(1u << split.log2_parts) {
        if constexpr (kClusters) {
            if (parts > 1) {
                if (threadIdx.x == 0) {
                    for (auto& barrier : shared.received) {
                        ptx::mbarrier_init(barrier, 1);
                        ptx::mbarrier_arrive_expecting(barrier, parts * sizeof(u64));
                    }
                    ptx::mbarrier_init_fence();
                }
                __syncwarp();
                ptx::cluster_arrive();
            }
            ptx::wait_for_earlier_kernels();
            ptx::allow_next_kernel();
        }
    }

    // Turns each thread's maximum into the row's. False means that this pass ends here.
    __device__ bool reduce_maximum(float& maximum) {
        // Unsigned keys in the order of their values, with NaN last.
        const u32 bits = __float_as_uint(maximum);
        u32 key = maximum != maximum ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
        key = __reduce_max_sync(kFullWarp, u32(across_warps(__reduce_max_sync(kFullWarp, key))));
        if constexpr (kClusters) {
            if (parts > 1) ptx::cluster_wait();
        }
        if (!send(kMaxima, key)) return false;
        key = __reduce_max_sync(kFullWarp, u32(receive(kMaxima, key)));
        maximum = __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
        return true;
    }

    // Gives lane w the value of the block's warp w, and other lanes 0. The whole block must call it.
    __device__ u64 across_warps(u64 value) {
        u64* values = shared.of_warp[turn ^= 1];
        if (lane() == 0) values[threadIdx.x / kWarpSize] = value;
        __syncthreads();
        return lane() < blockDim.x / kWarpSize ? values[lane()] : 0;
    }

    // Tells the others this block's sum. False means that this pass ends here.
    __device__ bool send_sum(u64 sum) { return send(kSums, sum); }

    // Gives lane r the sum of part r, and other lanes 0. A block must not end before a warp has called it.
    __device__ u64 receive_sums(u64 own) { return receive(kSums, own); }

private:
    static constexpr bool kClusters = kArch >= 90;
    static constexpr u32 kMaxima = 0, kSums = 1;

    const Split& split;
    Shared& shared;
    const u32 rank, parts;
    u32 turn = 0;

    __device__ static u32 lane() { return threadIdx.x % kWarpSize; }

    __device__ u64& partial(u32 round, u32 part) const {
        return split.partials[2 * u64(blockIdx.x - rank + part) + round];
    }

    __device__ bool send(u32 round, u64 value) {
        if (parts == 1) return true;
        if constexpr (kClusters) {
            if (threadIdx.x < parts)
                ptx::cluster_send(shared.of_part[round][rank], value, shared.received[round], threadIdx.x);
            return true;
        } else {
            if (split.pass == round && threadIdx.x == 0) partial(round, rank) = value;
            return split.pass > round;
        }
    }

    __device__ u64 receive(u32 round, u64 own) {
        if (parts == 1) return lane() == 0 ? own : 0;
        if constexpr (kClusters) {
            ptx::mbarrier_wait(shared.received[round], 0);
            return lane() < parts ? shared.of_part[round][lane()] : 0;
        } else {
            return lane() < parts ? partial(round, lane()) : 0;
        }
    }
};
