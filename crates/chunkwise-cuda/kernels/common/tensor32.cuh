// Tensors and sizes for kernels so short that address arithmetic is a measurable part of their time. Coordinates and
// strides have 32 bits, so each axis costs one instruction. The host mirrors are in `src/tensor32.rs`.
#pragma once
#include "common/tensor.cuh"

// The raw words of an index whose load may still be in flight.
struct FetchedIndex {
    i32 low, high;  // `high` repeats `low` unless the index is wide
    bool wide;

    // The index, or ~0 if it is negative or has more than 32 bits.
    __device__ u32 or_null() const { return wide && high != 0 ? ~0u : low; }

    __device__ u32 clamped_to(u32 most) const { return high < 0 ? 0 : smaller(or_null(), most); }
};

template <int kRank>
struct Tensor32 {
    u8* data;
    u32 stride_bytes[kRank];
    u32 upper_half;  // the byte offset of the upper half of an f32 or an i64; else 0
    DType dtype;

    __device__ bool present() const { return dtype != DType::kAbsent; }

    // Missing trailing coordinates are 0.
    template <class... Index>
    __device__ u8* address(Index... index) const {
        static_assert(sizeof...(Index) <= kRank);
        u8* sum = data;
        int axis = 0;
        ((sum += u64(u32(index)) * stride_bytes[axis++]), ...);
        return sum;
    }

    // For callers who know the type.
    template <class T, class... Index>
    __device__ T& element(Index... index) const {
        return *reinterpret_cast<T*>(address(index...));
    }

    // As `Tensor::fetch`.
    template <class... Index>
    __device__ Fetched fetch(Index... index) const {
        const u8* source = address(index...);
        return {*reinterpret_cast<const u16*>(source), *reinterpret_cast<const u16*>(source + upper_half)};
    }

    __device__ float decode(Fetched bits) const { return Tensor<1>{nullptr, {}, dtype}.decode(bits); }

    template <class... Index>
    __device__ void store(float value, Index... index) const {
        Tensor<1>{address(index...), {}, dtype}.store(0, value);
    }

    // An entry of a table, or `otherwise` if there is none.
    template <class... Index>
    __device__ FetchedIndex fetch_index(i32 otherwise, Index... index) const {
        FetchedIndex bits = {otherwise, otherwise, upper_half != 0};
        const u8* source = address(index...);
        if (present()) {
            bits.low = *reinterpret_cast<const i32*>(source);
            bits.high = *reinterpret_cast<const i32*>(source + upper_half);
        }
        return bits;
    }
};

// Divides numbers below 2^31 by multiplying.
struct Divisor {
    u32 value;
    u32 multiplier;
    u32 shift;

    __device__ u32 quotient(u32 n) const { return u64(n) * multiplier >> shift; }

    // Returns the remainder, and leaves the quotient in `n`.
    __device__ u32 split_off(u32& n) const {
        const u32 whole = n;
        n = quotient(n);
        return whole - n * value;
    }
};
