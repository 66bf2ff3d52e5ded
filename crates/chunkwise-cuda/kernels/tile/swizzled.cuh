// A tile of 16-bit values in shared memory, laid out as TMA's 128-byte swizzle leaves it and as
// wgmma reads it.
//
// It consists of subtiles of 64 columns. In a subtile each row is 128 bytes, whose 16-byte vectors are permuted by the
// row's number modulo 8, so that a column of vectors has no bank conflict.
#pragma once
#include "ptx/shared.cuh"
#include "ptx/warp.cuh"
#include "ptx/wgmma.cuh"

constexpr int kSubtileColumns = 64;

template <class T, int kRows, int kColumns>
struct alignas(1024) SwizzledTile {
    static_assert(sizeof(T) == 2 && kRows % 8 == 0 && kColumns % kSubtileColumns == 0);
    using Value = T;
    template <ptx::Major kMajor>
    static constexpr int kLen = kMajor == ptx::Major::kInner ? kColumns : kRows;
    static constexpr int kSubtiles = kColumns / kSubtileColumns;
    static constexpr u32 kSubtileBytes = kRows * 128;

    T subtile[kSubtiles][kRows][kSubtileColumns];

    __device__ T* at(u32 row, u32 column) {
        return &subtile[column / kSubtileColumns][row][(column % kSubtileColumns) ^ (row % 8 * 8)];
    }

    // Names the wgmma operand whose first element is at `row`, a multiple of 8, and `column`. With
    // kInner the summed axis runs along the columns, from a multiple of 16; with kOuter it runs
    // down the rows, and `column` starts a subtile.
    template <ptx::Major kMajor>
    __device__ u64 descriptor(u32 row, u32 column) const {
        constexpr u32 kLeadingBytes = kMajor == ptx::Major::kOuter ? kSubtileBytes : 16;
        constexpr u32 kEightRowsBytes = 1024;
        constexpr u32 kSwizzle128 = 1u << 30;
        const u32 offset = column / kSubtileColumns * kSubtileBytes + row * 128 + column % kSubtileColumns * 2;
        // Unless `start` is hidden from the optimiser, it widens the addition to 64 bits.
        const u32 start = ptx::opaque(ptx::shared_address(this) / 16 % (1 << 14));
        const u32 low = start + offset / 16 + (kLeadingBytes / 16 << 16);
        return u64(kSwizzle128 | kEightRowsBytes / 16) << 32 | low;
    }
};
