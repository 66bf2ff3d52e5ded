// Kernels that are right, but for the one fault that numbers[0] chooses. `faults.rs` finds the line
// that a report must name by the comment at its end.
#include "ptx/cluster.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/dependent.cuh"
#include "ptx/flag.cuh"
#include "ptx/warp.cuh"
#include "tile/swizzled.cuh"

using Four = Vector<float, 4>;

__device__ inline float sum(Four four) { return four.at[0] + four.at[3]; }

// 64 threads, 64 floats in buffer 0 and in shared memory.
extern "C" __global__ void accesses(const __grid_constant__ Params params) {
    const int fault = params.numbers[0], thread = threadIdx.x;
    float *global = params.buffer<float>(0), *shared = ptx::shared_memory<float[64]>();
    if (fault != 1) ptx::wait_for_earlier_kernels();
    const float x = global[thread + (fault == 2)];  // read
    shared[thread + (fault == 3)] = x;              // stage
    const int quad = thread / 4 * 4 + (fault == 4) + 4 * (fault == 5);
    const float y = sum(*reinterpret_cast<Four*>(global + quad));  // vector
    const float local[2] = {x, y};
    const float z = local[thread % (2 + (fault == 6))];  // index
    if (fault != 7) __syncwarp();
    const float near = shared[thread ^ 1];  // lane
    if (fault != 8) __syncthreads();
    const float far = shared[thread ^ 32];  // warp
    if (fault != 9) __syncthreads();
    shared[thread] = 0;  // reuse
    __syncthreads();
    if (thread % 4 == 0) ptx::cp_async(shared + thread, global + thread);  // copy
    ptx::cp_async_commit();
    if (fault != 10) ptx::cp_async_wait<0>();
    __syncwarp();
    global[thread - (fault == 11 && !thread)] = z + near + far + shared[thread] + thread / (fault != 12);  // write
}

extern "C" __global__ void unwritten(const __grid_constant__ Params params) {
    params.buffer<float>(0)[threadIdx.x] = ptx::shared_memory<float[64]>()[threadIdx.x];
}

// Two blocks of 64 threads, and a flag of 0 in buffer 0.
extern "C" __global__ void waits(const __grid_constant__ Params params) {
    const int fault = params.numbers[0];
    ptx::Mbarrier& barrier = ptx::shared_memory<ptx::Mbarrier[2]>()[1];
    if (threadIdx.x == 0 && fault != 1) ptx::mbarrier_init(barrier, 64 + (fault == 2));
    __syncthreads();
    ptx::mbarrier_arrive(barrier);                     // arrive
    ptx::mbarrier_wait(barrier, 0);                    // phase
    ptx::named_barrier_sync(3, fault == 3 ? 96 : 64);  // named
    if (fault != 4 || threadIdx.x != 5) __syncwarp();  // lanes
    __syncthreads();
    u32* flag = params.buffer<u32>(0);
    if (threadIdx.x == 0) atomicAdd(flag, 1);
    ptx::flag_acquire(flag, 2 + (fault == 5));                            // flag
    while (threadIdx.x == 0 && atomicAdd(flag, 0) < 2u + (fault == 6)) {  // poll
    }
}

// Block 0 of two, of 64 threads each, hands 64 values to block 1. Buffer 0 has those, and then a flag.
extern "C" __global__ void handed(const __grid_constant__ Params params) {
    const int fault = params.numbers[0];
    u32* values = params.buffer<u32>(0);
    if (blockIdx.x == 0) {
        values[threadIdx.x] = 1;
        if (fault != 1) __syncthreads();
        if (threadIdx.x == 0) ptx::flag_release(values + 64, 1);
    } else {
        if (fault != 2) ptx::flag_acquire(values + 64, 1);
        const u32 value = values[threadIdx.x ^ 32];  // receive
        if (fault != 3) __syncthreads();
        values[threadIdx.x] = value + 1;
    }
}

// Each thread notes how many came before it.
extern "C" __global__ void tickets(const __grid_constant__ Params params) {
    u32* values = params.buffer<u32>(0);
    values[blockIdx.x * blockDim.x + threadIdx.x] = atomicAdd(values + gridDim.x * blockDim.x, 1);
}

extern "C" __global__ void __launch_bounds__(512, 1) registers(const __grid_constant__ Params params) {
    if (threadIdx.x >= 256)
        ptx::shrink_registers<64>();
    else if (params.numbers[0] == 0)
        ptx::grow_registers<192>();
    else
        ptx::grow_registers<200>();  // grow
}

// A warpgroup loads a tile by TMA, multiplies it by itself, and stores the tile with its first row changed.
struct Tiled {
    SwizzledTile<bf16, 64, 64> tile;
    ptx::Mbarrier loaded;
};

extern "C" __global__ void asynchronous(const __grid_constant__ Params params) {
    using ptx::Major;
    const int fault = params.numbers[0], thread = threadIdx.x;
    Tiled& shared = ptx::shared_memory<Tiled>();
    if (thread == 0) {
        ptx::mbarrier_init(shared.loaded, 1);
        ptx::mbarrier_arrive_expecting(shared.loaded, sizeof shared.tile + 16 * (fault == 1));
        ptx::tma_load(&shared.tile, params.map, {4 * (fault == 2), 0}, shared.loaded);  // load
    }
    __syncthreads();
    if (fault == 3) return;
    // One warp alone skips the wait, so in some orders the data is there all the same.
    if (fault != 4 || thread / 32 != 2) ptx::mbarrier_wait(shared.loaded, 0);  // loaded
    float d[32];
    const u64 operand = shared.tile.descriptor<Major::kInner>(fault == 5 ? 8 : 0, 0);
    ptx::wgmma<bf16, Major::kInner, Major::kInner>(d, operand, operand, false);  // product
    ptx::wgmma_commit();
    if (fault == 6) d[3] = 0;
    if (fault == 7) {
        params.buffer<float>(0)[thread] = d[0];
    }
    if (fault == 8) return;
    if (fault != 9) ptx::wgmma_wait<0>();
    if (fault != 7) params.buffer<float>(0)[thread] = d[0];
    __syncthreads();
    if (thread < 64) *shared.tile.at(0, thread) = {};  // change
    if (fault != 10) ptx::async_proxy_fence();
    __syncthreads();
    if (thread == 0) {
        ptx::tma_store(params.map, {0, 0}, &shared.tile);  // store
        ptx::tma_store_commit();
        if (fault != 11 && fault != 12) ptx::tma_store_wait<0>();
        if (fault != 12) *shared.tile.at(1, 0) = {};  // overwrite
    }
}

// The two blocks of a cluster send each other a number.
struct Mail {
    u64 number;
    ptx::Mbarrier arrived;
};

extern "C" __global__ void mail(const __grid_constant__ Params params) {
    const int fault = params.numbers[0];
    Mail& shared = ptx::shared_memory<Mail>();
    ptx::mbarrier_init(shared.arrived, 1);
    ptx::mbarrier_arrive_expecting(shared.arrived, 8);
    ptx::cluster_arrive();
    if (fault != 1) ptx::cluster_wait();
    ptx::cluster_send(shared.number, 7, shared.arrived, ptx::cluster_rank() ^ 1);  // send
    if (fault != 2) ptx::mbarrier_wait(shared.arrived, 0);
}
