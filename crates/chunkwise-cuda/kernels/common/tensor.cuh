// A tensor whose type and strides are known at run time only. Its twin is in `src/params.rs`.
#pragma once
#include "common/types.cuh"
#include "ptx/convert.cuh"

enum class DType : i32 { kAbsent, kF32, kBf16, kF16, kI32, kI64 };

template <class T>
__device__ inline void store_rounded(T* target, float value) {
    *target = ptx::round_to<T>(value);
}

template <int kRank>
struct Tensor {
    void* data;
    i64 stride[kRank];  // in elements; 0 on an axis of size 1
    DType dtype;

    __device__ bool present() const { return dtype != DType::kAbsent; }

    // The offset of an element. Missing trailing coordinates are 0.
    template <class... Index>
    __device__ i64 offset(Index... index) const {
        static_assert(sizeof...(Index) <= kRank);
        i64 sum = 0;
        int axis = 0;
        ((sum += i64(index) * stride[axis++]), ...);
        return sum;
    }

    // For callers who know the type.
    template <class T>
    __device__ T* at(i64 offset) const {
        return static_cast<T*>(data) + offset;
    }

    // Calls `use` with `data` as a pointer to its floating type, so that a loop branches only once.
    template <class Use>
    __device__ void visit(Use use) const {
        if (dtype == DType::kF32) {
            use(at<float>(0));
        } else if (dtype == DType::kBf16) {
            use(at<bf16>(0));
        } else {
            use(at<f16>(0));
        }
    }

    // The two halves of `load`, for callers with work to do while the memory answers.
    __device__ u32 fetch(i64 offset) const { return dtype == DType::kF32 ? *at<u32>(offset) : *at<u16>(offset); }

    __device__ float decode(u32 bits) const {
        if (dtype == DType::kF32) return __uint_as_float(bits);
        return dtype == DType::kBf16 ? ptx::first_of<bf16>(bits) : ptx::first_of<f16>(bits);
    }

    __device__ float load(i64 offset) const { return decode(fetch(offset)); }

    __device__ void store(i64 offset, float value) const {
        if (dtype == DType::kF32) {
            *at<float>(offset) = value;
        } else {
            *at<u16>(offset) = dtype == DType::kBf16 ? ptx::round_to<bf16>(value).bits : ptx::round_to<f16>(value).bits;
        }
    }

    __device__ i64 load_index(i64 offset) const { return dtype == DType::kI32 ? *at<i32>(offset) : *at<i64>(offset); }
};
