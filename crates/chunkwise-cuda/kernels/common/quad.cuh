// Four neighbouring elements of a row, in a tensor whose type and layout are known at run time only.
#pragma once
#include "common/packed.cuh"
#include "config.cuh"

// The option kAligned says that the tensor's rows are dense, and made of whole runs of four that one access moves.
// Without it each element is moved alone.
struct Quad {
    float at[4];

    // Starts loading the elements from `column` on, of a row of `len` that starts at `offset`. What lies past the row's
    // end is 0. The values are valid only after `widen`, so other work can overlap the load's latency.
    __device__ static Quad fetch(const Tensor<4>& tensor, i64 offset, int column, int len) {
        Quad quad = {};
        if (column >= len) return quad;
        if (!kAligned) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                if (column + i < len) quad.at[i] = tensor.load(offset + (column + i) * tensor.stride[3]);
            }
        } else {
            // Every type takes the same two loads, for the reason that `Tensor::fetch` gives.
            const auto* pairs = static_cast<const Vector<float, 2>*>(tensor.address(offset + column));
            const Vector<float, 2> first = pairs[0], second = pairs[tensor.dtype == DType::kF32];
            quad = {{first.at[0], first.at[1], second.at[0], second.at[1]}};
        }
        return quad;
    }

    __device__ void widen(const Tensor<4>& tensor) {
        if (!kAligned || tensor.dtype == DType::kF32) return;
        const u32 first = __float_as_uint(at[0]), second = __float_as_uint(at[1]);
        if (tensor.dtype == DType::kBf16) {
            Packed<bf16, 4>{{first, second}}.widen(at);
        } else {
            Packed<f16, 4>{{first, second}}.widen(at);
        }
    }

    // The reverse of `fetch`.
    __device__ void store(const Tensor<4>& tensor, i64 offset, int column, int len) const {
        if (column >= len) return;
        if (!kAligned) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                if (column + i < len) tensor.store(offset + (column + i) * tensor.stride[3], at[i]);
            }
        } else if (tensor.dtype == DType::kF32) {
            Packed<f32, 4>::rounded(at).store(tensor.at<f32>(offset + column));
        } else if (tensor.dtype == DType::kBf16) {
            Packed<bf16, 4>::rounded(at).store(tensor.at<bf16>(offset + column));
        } else {
            Packed<f16, 4>::rounded(at).store(tensor.at<f16>(offset + column));
        }
    }

    // These two move four floats that start on 16 bytes.
    __device__ static Quad load(const float* first) { return of(*reinterpret_cast<const Vector<float, 4>*>(first)); }

    __device__ void store(float* first) const {
        *reinterpret_cast<Vector<float, 4>*>(first) = {{at[0], at[1], at[2], at[3]}};
    }

    __device__ Quad operator+(const Quad& other) const {
        return {{at[0] + other.at[0], at[1] + other.at[1], at[2] + other.at[2], at[3] + other.at[3]}};
    }

    __device__ Quad operator*(float factor) const {
        return {{at[0] * factor, at[1] * factor, at[2] * factor, at[3] * factor}};
    }

    __device__ Quad operator*(const Quad& other) const {
        return {{at[0] * other.at[0], at[1] * other.at[1], at[2] * other.at[2], at[3] * other.at[3]}};
    }

    // Adds a multiple of `other`.
    __device__ void add(const Quad& other, float factor) {
#pragma unroll
        for (int i = 0; i < 4; ++i) at[i] = fmaf(other.at[i], factor, at[i]);
    }

    // `sum` plus the dot product.
    __device__ float dot(const Quad& other, float sum) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) sum = fmaf(at[i], other.at[i], sum);
        return sum;
    }

private:
    __device__ static Quad of(Vector<float, 4> four) { return {{four.at[0], four.at[1], four.at[2], four.at[3]}}; }
};
