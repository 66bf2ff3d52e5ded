// The rows of a pool's tables that a block of a decoding kernel takes, in a call that a prefill kernel shares. Such a
// call may have hundreds of spare rows, and launching a block for each head of each would take longer than a prompt.
#pragma once
#include "common/faults.cuh"
#include "ptx/warp.cuh"

// It lives in shared memory, where it costs the work on a row no registers.
class RowWalk {
public:
    // Calls `run(sequence)` in all threads for the rows `first`, `first + step` and so on, except spare ones.
    template <class Run>
    __device__ void for_each(const IndexCheck& tables, u32 first, u32 step, Run run) {
        if (threadIdx.x < kWarpSize) {
            const i64 own = first + i64(threadIdx.x) * step;
            // With a block for each row, the row's own reading of the tables is enough.
            const bool has_work = own < tables.sequences && (step >= tables.sequences || !tables.is_spare(own));
            const u32 rows = __ballot_sync(kFullWarp, has_work);
            if (threadIdx.x == 0) first_ = first, rows_ = rows;
        }
#pragma unroll 1
        for (;;) {
            __syncthreads();
            const u32 rows = rows_;
            if (rows == 0) return;
            const u32 sequence = first_ + (__ffs(rows) - 1) * step;
            __syncthreads();
            if (threadIdx.x == 0) rows_ = rows & (rows - 1);
            run(ptx::opaque(sequence));
        }
    }

private:
    u32 first_;
    u32 rows_;  // a bit for each of up to 32 rows that are still to run
};
