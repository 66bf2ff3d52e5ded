#include "ptx/cluster.cuh"
#include "ptx/dependent.cuh"
#include "ptx/flag.cuh"
#include "ptx/global.cuh"
#include "ptx/warp.cuh"

extern "C" __global__ void lanes(const __grid_constant__ Params params) {
    const u32 lane = threadIdx.x, x = params.buffer<u32>(0)[lane];
    u32* out = params.buffer<u32>(1) + 12 * lane;
    out[0] = __shfl_sync(kFullWarp, x, 3 * lane + 1);
    out[1] = __shfl_sync(kFullWarp, x, 11, 8);
    out[2] = __shfl_xor_sync(kFullWarp, u64(x) << 32, 5) >> 32;
    out[3] = __shfl_up_sync(kFullWarp, x, 3, 16);
    out[4] = __float_as_uint(__shfl_down_sync(kFullWarp, __uint_as_float(x), 3, 16));
    out[5] = __ballot_sync(kFullWarp, x & 1);
    out[6] = __any_sync(kFullWarp, lane == 9) + 2 * __all_sync(kFullWarp, lane != 9);
    out[7] = __reduce_add_sync(kFullWarp, x);
    out[8] = __reduce_max_sync(kFullWarp, x);
    out[9] = __reduce_add_sync(lane < 16 ? 0xffffu : 0xffff0000u, x);
    out[10] = __popc(__ballot_sync(kFullWarp, ptx::elect_one()));
    if (lane >= 20) return;
    out[11] = __ballot_sync(0xfffffu, true);
}

// The last two warps leave at once. The others reverse their numbers, and count the odd ones.
extern "C" __global__ void barriers(const __grid_constant__ Params params) {
    u32* shared = ptx::shared_memory<u32[97]>();
    const u32 thread = threadIdx.x;
    if (thread >= 96) return;
    shared[thread] = thread;
    if (thread == 95) shared[96] = 0;
    __syncthreads();
    const u32 other = shared[95 - thread];
    atomicAdd(&shared[96], other % 2);
    __syncthreads();
    params.buffer<Vec128>(0)[thread] = {{other, shared[96], blockDim.x, gridDim.x}};
}

// Five times, each of 96 threads takes the number of the thread 33 further on.
struct Rounds {
    u32 numbers[2][96];
    ptx::Mbarrier written;
};

extern "C" __global__ void rounds(const __grid_constant__ Params params) {
    Rounds& shared = ptx::shared_memory<Rounds>();
    u32 number = threadIdx.x;
    if (number == 0) ptx::mbarrier_init(shared.written, 96);
    __syncthreads();
    for (int round = 0; round < 5; ++round) {
        shared.numbers[round % 2][threadIdx.x] = number;
        ptx::mbarrier_sync(shared.written);
        number = shared.numbers[round % 2][(threadIdx.x + 33) % 96];
    }
    params.buffer<u32>(0)[threadIdx.x] = number;
}

// Warpgroup 0 loads rows of 128 values into a ring. Warpgroup 1 sums them, and passes each
// running sum to warpgroup 2, which sums those.
struct Pipeline {
    alignas(128) u16 row[2][128];
    u32 sums[128];
    ptx::Mbarrier loaded[2], released[2];
};

extern "C" __global__ void __launch_bounds__(384, 1) pipeline(const __grid_constant__ Params params) {
    constexpr int kFilled = 1, kEmptied = 2;
    Pipeline& shared = ptx::shared_memory<Pipeline>();
    const int rows = params.numbers[0], thread = threadIdx.x % 128;
    if (threadIdx.x < 2) {
        ptx::mbarrier_init(shared.loaded[thread], 1);
        ptx::mbarrier_init(shared.released[thread], 128);
        ptx::mbarrier_init_fence();
    }
    __syncthreads();
    u32 sum = 0;
    if (threadIdx.x < 128) {
        ptx::shrink_registers<40>();
        if (thread >= 32 || !ptx::elect_one()) return;
        for (int row = 0; row < rows; ++row) {
            ptx::mbarrier_wait(shared.released[row % 2], row / 2 % 2 ^ 1);
            ptx::mbarrier_arrive_expecting(shared.loaded[row % 2], 256);
            ptx::tma_load(shared.row[row % 2], params.map, {0, row}, shared.loaded[row % 2]);
        }
    } else if (threadIdx.x < 256) {
        ptx::grow_registers<232>();
        for (int row = 0; row < rows; ++row) {
            ptx::mbarrier_wait(shared.loaded[row % 2], row / 2 % 2);
            sum += shared.row[row % 2][thread];
            ptx::mbarrier_arrive(shared.released[row % 2]);
            if (row > 0) ptx::named_barrier_sync(kEmptied, 256);
            shared.sums[127 - thread] = sum;
            ptx::named_barrier_arrive(kFilled, 256);
        }
    } else {
        ptx::grow_registers<232>();
        for (int row = 0; row < rows; ++row) {
            ptx::named_barrier_sync(kFilled, 256);
            sum += shared.sums[thread];
            if (row + 1 < rows) ptx::named_barrier_arrive(kEmptied, 256);
        }
        params.buffer<u32>(0)[127 - thread] = sum;
    }
}

// Each block continues the next block's row of buffer 0. Buffer 1 has their flags, and then a counter.
extern "C" __global__ void hand_off(const __grid_constant__ Params params) {
    u32 *rows = params.buffer<u32>(0) + 64 * blockIdx.x, *flags = params.buffer<u32>(1);
    u32 value = threadIdx.x;
    if (blockIdx.x + 1 < gridDim.x) {
        ptx::flag_acquire(flags + blockIdx.x + 1, 1);
        value = rows[127 - threadIdx.x];
    }
    rows[threadIdx.x] = 3 * value;
    atomicAdd(flags + gridDim.x, 1);
    __syncthreads();
    if (threadIdx.x == 0) ptx::flag_release(flags + blockIdx.x, 1);
}

// Every block sends its number to every other, and tells the last when it is ready for a row, which
// that one multicasts.
struct Clustered {
    alignas(128) u16 row[64];
    u64 numbers[16];
    ptx::Mbarrier arrived, ready;
};

extern "C" __global__ void clustered(const __grid_constant__ Params params) {
    Clustered& shared = ptx::shared_memory<Clustered>();
    const u32 size = params.numbers[0], rank = ptx::cluster_rank(), thread = threadIdx.x;
    if (thread == 0) {
        ptx::mbarrier_init(shared.arrived, 1);
        ptx::mbarrier_init(shared.ready, size);
        ptx::mbarrier_init_fence();
    }
    __syncthreads();
    ptx::cluster_arrive();
    ptx::cluster_wait();
    if (thread < size) ptx::cluster_send(shared.numbers[rank], u64(blockIdx.x) << 32, shared.arrived, thread);
    if (thread == 32) {
        ptx::mbarrier_arrive_expecting(shared.arrived, 8 * size + 128);
        ptx::cluster_mbarrier_arrive(shared.ready, size - 1);
        if (rank == size - 1) {
            ptx::mbarrier_wait(shared.ready, 0);
            ptx::tma_multicast(shared.row, params.map, {0, int(blockIdx.x / size), 0}, shared.arrived, (1 << size) - 1);
        }
    }
    ptx::mbarrier_wait(shared.arrived, 0);
    params.buffer<u64>(0)[64 * blockIdx.x + thread] = shared.numbers[thread % size] + (rank << 16) + shared.row[thread];
    __syncwarp();
    ptx::cluster_arrive();
    ptx::cluster_wait();
}

extern "C" __global__ void dependent(const __grid_constant__ Params params) {
    u32& value = params.buffer<u32>(0)[threadIdx.x];
    const i32 bit = ptx::peek(params.buffer<i32>(1) + params.numbers[0]);
    ptx::prefetch(&value);
    ptx::allow_next_kernel();
    ptx::wait_for_earlier_kernels();
    value = 2 * value + bit;
}
