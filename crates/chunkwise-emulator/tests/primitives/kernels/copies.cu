#include "ptx/cluster.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/global.cuh"

// Thread t has 8 words of buffer 0. Its bits choose which of three stores it makes.
extern "C" __global__ void wide_stores(const __grid_constant__ Params params) {
    const u32 thread = threadIdx.x;
    u32* words = params.buffer<u32>(0) + 8 * thread;
    ptx::store_global<4>(words, {0, 1, 2, 3}, thread & 1);
    ptx::store_global<2, ptx::Reuse::kLate>(words + 4, {4, 5}, thread & 2);
    ptx::store_global<1>(words + 6, {6}, thread & 4);
}

// Reverses the 16-byte vectors of buffer 0 into buffer 1.
extern "C" __global__ void wide_loads(const __grid_constant__ Params params) {
    params.buffer<Vec128>(1)[threadIdx.x] = ptx::load_once(params.buffer<Vec128>(0) + (blockDim.x - 1 - threadIdx.x));
}

// Thread t copies 32 bytes in two groups. Of the first 16 it reads t % 17.
extern "C" __global__ void thread_copies(const __grid_constant__ Params params) {
    Vec128* shared = ptx::shared_memory<Vec128[128]>();
    const u32 own = 2 * threadIdx.x, other = 126 - own;
    const u8* source = params.buffer<u8>(0) + 16 * own;
    u8* target = reinterpret_cast<u8*>(shared + own);
    ptx::cp_async(target, source, threadIdx.x % 17);
    ptx::cp_async_commit();
    ptx::cp_async(target + 16, source + 16);
    ptx::cp_async_commit();
    ptx::cp_async_wait<1>();
    params.buffer<Vec128>(1)[own] = shared[own];
    ptx::cp_async_wait<0>();
    __syncthreads();
    params.buffer<Vec128>(1)[other + 1] = shared[other + 1];
}

// Both move a box of numbers[3] elements at numbers[0 to 2], and its image in shared memory is buffer 0.
// The box starts on no multiple of 1024, to show that a swizzle follows the address.
struct Box {
    u8 padding[256];
    u16 elements[2048];
    ptx::Mbarrier loaded;
};

extern "C" __global__ void box_load(const __grid_constant__ Params params) {
    Box& shared = ptx::shared_memory<Box>();
    const auto [x, y, z, len] = params.numbers;
    if (threadIdx.x == 0) {
        ptx::mbarrier_init(shared.loaded, 1);
        ptx::mbarrier_init_fence();
        ptx::mbarrier_arrive_expecting(shared.loaded, 2 * len);
        ptx::tma_load(shared.elements, params.map, {x, y, z}, shared.loaded);
    }
    __syncthreads();
    ptx::mbarrier_wait(shared.loaded, 0);
    for (int i = threadIdx.x; i < len; i += blockDim.x) params.buffer<u16>(0)[i] = shared.elements[i];
}

extern "C" __global__ void box_store(const __grid_constant__ Params params) {
    Box& shared = ptx::shared_memory<Box>();
    const auto [x, y, z, len] = params.numbers;
    for (int i = threadIdx.x; i < len; i += blockDim.x) shared.elements[i] = params.buffer<u16>(0)[i];
    ptx::async_proxy_fence();
    __syncthreads();
    if (threadIdx.x == 0) {
        ptx::tma_store(params.map, {x, y, z}, shared.elements);
        ptx::tma_store_commit();
        ptx::tma_store_wait<0>();
    }
    __syncthreads();
    for (int i = threadIdx.x; i < len; i += blockDim.x) shared.elements[i] = 0;
}

// In a cluster of two. Each block loads 32 vectors of buffer 0, and sends them to the other in reverse order, which
// copies them back. Then each stores half of what it was sent, and half of what came back, in buffer 1.
struct Relay {
    Vector<u32, 4> own[32], other[32], returned[32];
    ptx::Mbarrier loaded, received, back;
};

extern "C" __global__ void relay(const __grid_constant__ Params params) {
    Relay& shared = ptx::shared_memory<Relay>();
    const u32 lane = threadIdx.x, rank = ptx::cluster_rank(), bytes = sizeof(shared.own);
    if (lane == 0) {
        ptx::mbarrier_init(shared.loaded, 1);
        ptx::mbarrier_init(shared.received, 1);
        ptx::mbarrier_init(shared.back, 1);
        ptx::mbarrier_init_fence();
        ptx::bulk_load(shared.own, params.buffer<u8>(0) + rank * bytes, bytes, shared.loaded);
        ptx::mbarrier_arrive_expecting(shared.loaded, bytes);
        ptx::mbarrier_arrive_expecting(shared.received, bytes);
    }
    __syncwarp();
    ptx::cluster_arrive();
    ptx::cluster_wait();
    ptx::mbarrier_wait(shared.loaded, 0);
    ptx::cluster_send(shared.other[31 - lane], shared.own[lane], shared.received, rank ^ 1);
    ptx::mbarrier_wait(shared.received, 0);
    if (lane == 0) {
        ptx::async_proxy_fence();
        ptx::cluster_mbarrier_arrive_expecting(shared.back, bytes, rank ^ 1);
        ptx::cluster_copy(shared.returned, shared.other, bytes, shared.back, rank ^ 1);
        ptx::mbarrier_wait(shared.back, 0);
        const u8& second_half = ptx::at_shared_address<u8>(ptx::shared_address(shared.returned) + bytes / 2);
        ptx::bulk_store(params.buffer<u8>(1) + rank * bytes, shared.other, bytes / 2);
        ptx::bulk_store(params.buffer<u8>(1) + rank * bytes + bytes / 2, &second_half, bytes / 2);
        ptx::tma_store_commit();
        ptx::tma_store_wait<0>();
    }
    __syncwarp();
    ptx::cluster_arrive();
    ptx::cluster_wait();
}
