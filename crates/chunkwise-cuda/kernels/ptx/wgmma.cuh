// A warpgroup's asynchronous tensor-core product (sm_90a): d (+)= a b, for a 64 x 16 and b 16 x N.
//
// Warp w holds rows 16 w to 16 w + 15 of d, and of a when that is in registers, both laid out as in
// `ptx/mma.cuh`: d[4 j] to d[4 j + 3] are columns 8 j to 8 j + 7.
#pragma once
#include "common/types.cuh"

namespace ptx {

// Which axis of an operand in shared memory is contiguous: the summed one, or the other.
enum class Major { kInner, kOuter };

// Orders earlier writes to accumulators and operands in registers before the products that follow.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Closes a group of products.
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until all but the newest kPending groups are done.
template <int kPending>
__device__ inline void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving accesses to these registers across a fence or a wait.
template <int N>
__device__ inline void pin(float (&registers)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int N>
__device__ inline void pin(u32 (&registers)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

#define CW_LIST8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define CW_LIST16 CW_LIST8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define CW_LIST32 \
    CW_LIST16     \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define CW_LIST64                                                                      \
    CW_LIST32                                                                          \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define CW_LIST80 CW_LIST64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define CW_LIST128                                                                                 \
    CW_LIST80                                                                                      \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"             \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define CW_BIND4(I) "+f"(d[I]), "+f"(d[I + 1]), "+f"(d[I + 2]), "+f"(d[I + 3])
#define CW_BIND8(I) CW_BIND4(I), CW_BIND4(I + 4)
#define CW_BIND16(I) CW_BIND8(I), CW_BIND8(I + 8)
#define CW_BIND32(I) CW_BIND16(I), CW_BIND16(I + 16)
#define CW_BIND64(I) CW_BIND32(I), CW_BIND32(I + 32)
#define CW_BIND80(I) CW_BIND64(I), CW_BIND16(I + 64)
#define CW_BIND128(I) CW_BIND64(I), CW_BIND64(I + 64)

// Expands FORM for each type and width: the width, its accumulators, and the operand numbers that follow them.
#define CW_EACH_TYPE(FORM, N, COUNT, ...)                                                 \
    if constexpr (kCount == COUNT && kSame<T, bf16>) FORM("bf16", N, COUNT, __VA_ARGS__); \
    if constexpr (kCount == COUNT && kSame<T, f16>) FORM("f16", N, COUNT, __VA_ARGS__)
#define CW_EACH_SHAPE(FORM)                                                                                        \
    static_assert(sizeof(T) == 2 &&                                                                                \
                  (kCount == 8 || kCount == 16 || kCount == 32 || kCount == 64 || kCount == 80 || kCount == 128)); \
    CW_EACH_TYPE(FORM, 16, 8, 8, 9, 10, 11, 12, 13, 14);                                                           \
    CW_EACH_TYPE(FORM, 32, 16, 16, 17, 18, 19, 20, 21, 22);                                                        \
    CW_EACH_TYPE(FORM, 64, 32, 32, 33, 34, 35, 36, 37, 38);                                                        \
    CW_EACH_TYPE(FORM, 128, 64, 64, 65, 66, 67, 68, 69, 70);                                                       \
    CW_EACH_TYPE(FORM, 160, 80, 80, 81, 82, 83, 84, 85, 86);                                                       \
    CW_EACH_TYPE(FORM, 256, 128, 128, 129, 130, 131, 132, 133, 134)

// Both operands in shared memory, named by descriptors. N is 2 kCount.
template <class T, Major kMajorA, Major kMajorB, int kCount>
__device__ inline void wgmma(float (&d)[kCount], u64 a, u64 b, bool accumulate) {
#define CW_FORM(TYPE, N, COUNT, A, B, KEEP, MAJOR_A, MAJOR_B, ...)                                   \
    asm volatile("{\n.reg .pred keep;\nsetp.ne.b32 keep, %" #KEEP                                    \
                 ", 0;\n"                                                                            \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" CW_LIST##COUNT \
                 "}, "                                                                               \
                 "%" #A ", %" #B ", keep, 1, 1, %" #MAJOR_A ", %" #MAJOR_B ";\n}"                    \
                 : CW_BIND##COUNT(0)                                                                 \
                 : "l"(a), "l"(b), "r"(int(accumulate)), "n"(int(kMajorA)), "n"(int(kMajorB)))
    CW_EACH_SHAPE(CW_FORM);
#undef CW_FORM
}

// The left operand in registers, which must stay unchanged until the product is done.
template <class T, Major kMajorB, int kCount>
__device__ inline void wgmma(float (&d)[kCount], const u32 (&a)[4], u64 b, bool accumulate) {
#define CW_FORM(TYPE, N, COUNT, A0, A1, A2, A3, B, KEEP, MAJOR_B)                                    \
    asm volatile("{\n.reg .pred keep;\nsetp.ne.b32 keep, %" #KEEP                                    \
                 ", 0;\n"                                                                            \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" CW_LIST##COUNT \
                 "}, "                                                                               \
                 "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", keep, 1, 1, %" #MAJOR_B ";\n}"  \
                 : CW_BIND##COUNT(0)                                                                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)), "n"(int(kMajorB)))
    CW_EACH_SHAPE(CW_FORM);
#undef CW_FORM
}

}  // namespace ptx
