// A warp's tensor-core product, and the moves of its 8 x 8 matrices of 16-bit values.
// Of each such matrix, lane l holds the pair at row l / 4, columns 2 (l % 4) and the next.
#pragma once
#include "ptx/shared.cuh"

namespace ptx {

// d += a b, for a 16 x 16 and b 16 x 8. `a` holds the matrices top left, bottom left, top right,
// bottom right; b0 and b1 the transposes of b's top and bottom; `d` a pair of the top and of the bottom.
template <class T>
__device__ inline void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define CW_MMA(TYPE)                                           \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "  \
        "{%0, %1, %2, %3};"                                    \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (kSame<T, bf16>)
        CW_MMA("bf16");
    else
        CW_MMA("f16");
#undef CW_MMA
}

enum class Orientation { kAsStored, kTransposed };

// Loads four matrices. Lane l names the 16 bytes of row l % 8 of matrix l / 8.
template <Orientation kOrientation>
__device__ inline void load_matrices(u32 (&m)[4], const void* row) {
#define CW_LOAD(TRANS)                                                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                            \
                 : "r"(shared_address(row))                                                  \
                 : "memory")
    if constexpr (kOrientation == Orientation::kTransposed)
        CW_LOAD(".trans");
    else
        CW_LOAD("");
#undef CW_LOAD
}

// The reverse of `load_matrices` (sm_90 on).
template <Orientation kOrientation>
__device__ inline void store_matrices(void* row, const u32 (&m)[4]) {
#define CW_STORE(TRANS)                                                            \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" TRANS                             \
                 ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), \
                 "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])                        \
                 : "memory")
    if constexpr (kOrientation == Orientation::kTransposed)
        CW_STORE(".trans");
    else
        CW_STORE("");
#undef CW_STORE
}

__device__ inline u32 transpose_matrix(u32 m) {
    u32 transposed;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(m));
    return transposed;
}

}  // namespace ptx
