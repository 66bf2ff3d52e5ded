#include "tile/swizzled.cuh"

using ptx::Major;

// The row and column of a thread's accumulator `i`, with a warpgroup for each 64 rows.
__device__ int row_of(int i) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
__device__ int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

__device__ void store(float* out, const float (&d)[kN / 2]) {
#pragma unroll
    for (int i = 0; i < kN / 2; ++i) out[row_of(i) * kN + column_of(i)] = d[i];
}

struct Tiles {
    SwizzledTile<T, 128, 128> a, a_transposed;
    SwizzledTile<T, kN, 128> b_transposed;
    SwizzledTile<T, 128, ceil_div(kN, 64) * 64> b;
};

// Sums over 128 in two groups. The first has been waited for when the accumulators are still in use.
template <bool kRegisters, Major kMajorA, Major kMajorB>
__device__ void multiply(Tiles& shared, const T* left, float* out) {
    const int first_row = threadIdx.x / kWarpgroupSize * 64;
    float d[kN / 2];
    u32 a[8][4];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
        a[i / 4][i % 4] = *reinterpret_cast<const u32*>(left + row_of(2 * i) * 128 + column_of(2 * i));
    }
#pragma unroll
    for (float& sum : d) sum = 1e9f;
#pragma unroll
    for (auto& pairs : a) ptx::pin(pairs);
    ptx::pin(d);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < 128; k += 16) {
        const u64 b = kMajorB == Major::kInner ? shared.b_transposed.descriptor<Major::kInner>(0, k)
                                               : shared.b.descriptor<Major::kOuter>(k, 0);
        if constexpr (kRegisters) {
            ptx::wgmma<T, kMajorB>(d, a[k / 16], b, k > 0);
        } else if constexpr (kMajorA == Major::kInner) {
            ptx::wgmma<T, kMajorA, kMajorB>(d, shared.a.descriptor<kMajorA>(first_row, k), b, k > 0);
        } else {
            ptx::wgmma<T, kMajorA, kMajorB>(d, shared.a_transposed.descriptor<kMajorA>(k, first_row), b, k > 0);
        }
        if (k % 64 == 48) ptx::wgmma_commit();
    }
    ptx::wgmma_wait<1>();
    ptx::wgmma_wait<0>();
    ptx::pin(d);
    store(out, d);
}

// Buffer 2 is six times the product of buffer 0, 128 x 128, and buffer 1, 128 x kN.
extern "C" __global__ void __launch_bounds__(256, 1) tiles(const __grid_constant__ Params params) {
    Tiles& shared = ptx::shared_memory<Tiles>();
    const T *a = params.buffer<T>(0), *b = params.buffer<T>(1);
    for (int i = threadIdx.x; i < 128 * 128; i += 256) {
        *shared.a.at(i / 128, i % 128) = *shared.a_transposed.at(i % 128, i / 128) = a[i];
    }
    for (int i = threadIdx.x; i < 128 * kN; i += 256) {
        *shared.b.at(i / kN, i % kN) = *shared.b_transposed.at(i % kN, i / kN) = b[i];
    }
    ptx::async_proxy_fence();
    __syncthreads();
    float* out = params.buffer<float>(2);
    multiply<false, Major::kInner, Major::kInner>(shared, a, out);
    multiply<false, Major::kInner, Major::kOuter>(shared, a, out + 128 * kN);
    multiply<false, Major::kOuter, Major::kInner>(shared, a, out + 2 * 128 * kN);
    multiply<false, Major::kOuter, Major::kOuter>(shared, a, out + 3 * 128 * kN);
    multiply<true, Major::kInner, Major::kInner>(shared, a, out + 4 * 128 * kN);
    multiply<true, Major::kInner, Major::kOuter>(shared, a, out + 5 * 128 * kN);
}

// Buffer 0 is an image of shared memory, and numbers[0 and 1] a descriptor but for its start. Buffer 1
// becomes 1 + x x^T and 2 + 2 x x^T for the 64 x 16 matrix x that it names, from two groups in flight.
template <Major kMajor>
__device__ void square(const Params& params, u64 descriptor) {
    float once[kN / 2], twice[kN / 2];
#pragma unroll
    for (int i = 0; i < kN / 2; ++i) once[i] = 1, twice[i] = 2;
    ptx::pin(once);
    ptx::pin(twice);
    ptx::wgmma_fence();
    ptx::wgmma<T, kMajor, kMajor>(once, descriptor, descriptor, true);
    ptx::wgmma_commit();
    ptx::wgmma<T, kMajor, kMajor>(twice, descriptor, descriptor, true);
    ptx::wgmma<T, kMajor, kMajor>(twice, descriptor, descriptor, true);
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    ptx::pin(once);
    store(params.buffer<float>(1), once);
    ptx::wgmma_wait<0>();
    ptx::pin(twice);
    store(params.buffer<float>(1) + 64 * kN, twice);
}

extern "C" __global__ void __launch_bounds__(128, 1) described(const __grid_constant__ Params params) {
    uint4* shared = ptx::shared_memory<uint4[1024]>();
    for (int i = threadIdx.x; i < 1024; i += 128) shared[i] = params.buffer<uint4>(0)[i];
    ptx::async_proxy_fence();
    __syncthreads();
    const u64 descriptor = u64(params.numbers[1]) << 32 | params.numbers[0] | ptx::shared_address(shared) / 16;
    if (params.numbers[2])
        square<Major::kOuter>(params, descriptor);
    else
        square<Major::kInner>(params, descriptor);
}
