#include "tile/swizzled.cuh"

using ptx::Major;

constexpr Major kMajorA = Major(kOuterA), kMajorB = Major(kOuterB);

// Where a thread's accumulator `i` lies in a matrix of that many columns. Each warpgroup has 64 rows.
template <class Value>
__device__ Value* place(Value* matrix, int columns, int i) {
    Value* first = matrix + (threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) * columns + threadIdx.x % 4 * 2;
    return first + (i / 2 % 2 * 8 * columns + i / 4 * 8 + i % 2);
}

__device__ void store(float* out, const float (&d)[kN / 2]) {
#pragma unroll
    for (int i = 0; i < kN / 2; ++i) *place(out, kN, i) = d[i];
}

struct Tiles {
    SwizzledTile<T, 128, 128> a, a_transposed;
    SwizzledTile<T, kN, 128> b_transposed;
    SwizzledTile<T, 128, ceil_div(kN, 64) * 64> b;
};

// Sums over 128 in two groups, of which the first is waited for while the second still has the accumulators.
__device__ void multiply(Tiles& shared, const T* left, float* out) {
    const int first_row = threadIdx.x / kWarpgroupSize * 64;
    float d[kN / 2];
    u32 a[8][4];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
        a[i / 4][i % 4] = *reinterpret_cast<const u32*>(place(left, 128, 2 * i));
    }
#pragma unroll
    for (float& sum : d) sum = 1e9f;
#pragma unroll
    for (auto& pairs : a) {
        if constexpr (kRegisters) ptx::pin(pairs);
    }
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

// Buffer 2 is the product of buffer 0, 128 x 128, and buffer 1, 128 x kN.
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
    multiply(shared, a, params.buffer<float>(2));
}
