// A tile of 16-bit values in shared memory, laid out as TMA's 128-byte swizzle leaves it and as
// wgmma reads it.
//
// It is a run of panels of 64 columns. In a panel each row is 128 bytes, whose 16-byte pieces are
// permuted by the row's number modulo 8, so that a column of pieces meets no bank twice.
#pragma once
#include "ptx/shared.cuh"
#include "ptx/warp.cuh"
#include "ptx/wgmma.cuh"

constexpr int kPanelColumns = 64;

template <class T, int kRows, int kColumns>
struct alignas(1024) SwizzledTile {
    static_assert(sizeof(T) == 2 && kRows % 8 == 0 && kColumns % kPanelColumns == 0);
    static constexpr int kPanels = kColumns / kPanelColumns;
    static constexpr u32 kPanelBytes = kRows * 128;

    T panel[kPanels][kRows][kPanelColumns];

    __device__ T* at(u32 row, u32 column) {
        return &panel[column / kPanelColumns][row][(column % kPanelColumns) ^ (row % 8 * 8)];
    }

    // Names the wgmma operand whose first element is at `row`, a multiple of 8, and `column`. With
    // kInner the summed axis runs along the columns, from a multiple of 16; with kOuter it runs
    // down the rows, and `column` starts a panel.
    template <ptx::Major kMajor>
    __device__ u64 descriptor(u32 row, u32 column) const {
        constexpr u32 kLeadingBytes = kMajor == ptx::Major::kOuter ? kPanelBytes : 16;
        constexpr u32 kEightRowsBytes = 1024;
        constexpr u32 kSwizzle128 = 1u << 30;
        const u32 offset = column / kPanelColumns * kPanelBytes + row * 128 + column % kPanelColumns * 2;
        // Unless the start is opaque, the compiler widens the addition to 64 bits.
        const u32 start = ptx::opaque(ptx::shared_address(this) / 16 % (1 << 14));
        const u32 low = start + offset / 16 + (kLeadingBytes / 16 << 16);
        return u64(kSwizzle128 | kEightRowsBytes / 16) << 32 | low;
    }
};
