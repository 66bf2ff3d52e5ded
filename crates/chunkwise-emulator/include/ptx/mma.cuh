#pragma once
#include "ptx/shared.cuh"

namespace emulator {

// One lane's operands. Their host mirrors are in `src/machine/mma.rs`.
struct Mma {
    float d[4];
    u32 a[4];
    u32 b[2];
    bool is_bf16;
};

struct Matrices {
    const void* row;
    u32 m[4];
    bool transposed;
};

}  // namespace emulator

CW_HOOK(mma, void(emulator::Mma*))
CW_HOOK(load_matrices, void(emulator::Matrices*))
CW_HOOK(store_matrices, void(emulator::Matrices*))
CW_HOOK(transpose_matrix, void(u32*))

namespace ptx {

template <class T>
CW_INLINE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    emulator::Mma lane{{d[0], d[1], d[2], d[3]}, {a[0], a[1], a[2], a[3]}, {b0, b1}, kSame<T, bf16>};
    hook_mma(&lane);
    __builtin_memcpy(d, lane.d, sizeof d);
}

enum class Orientation { kAsStored, kTransposed };

template <Orientation kOrientation>
CW_INLINE void load_matrices(u32 (&m)[4], const void* row) {
    emulator::Matrices lane{row, {}, kOrientation == Orientation::kTransposed};
    hook_load_matrices(&lane);
    __builtin_memcpy(m, lane.m, sizeof m);
}

template <Orientation kOrientation>
CW_INLINE void store_matrices(void* row, const u32 (&m)[4]) {
    emulator::Matrices lane{row, {m[0], m[1], m[2], m[3]}, kOrientation == Orientation::kTransposed};
    hook_store_matrices(&lane);
}

CW_INLINE u32 transpose_matrix(u32 m) {
    hook_transpose_matrix(&m);
    return m;
}

}  // namespace ptx
