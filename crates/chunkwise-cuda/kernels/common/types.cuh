// Scalar types and small helpers. NVRTC ships no headers, so these stand in for the standard ones.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
using f32 = float;

struct bf16 {
    u16 bits;
};

struct f16 {
    u16 bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

constexpr int kWarpSize = 32;
constexpr int kWarpgroupSize = 128;
constexpr u32 kFullWarp = 0xffffffffu;
constexpr float kLog2E = 1.44269504088896341f;
constexpr float kLn2 = 0.693147180559945309f;

// N values that one access moves: 16 bytes at most, and a power of two.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
    T at[N];
};

// 16 bytes of any type.
using Vec128 = Vector<u32, 4>;

template <class T>
__device__ constexpr T smaller(T a, T b) {
    return b < a ? b : a;
}

template <class T>
__device__ constexpr T larger(T a, T b) {
    return a < b ? b : a;
}

template <class T>
__device__ constexpr T clamped(T x, T low, T high) {
    return smaller(larger(x, low), high);
}

template <class T>
__device__ constexpr T ceil_div(T a, T b) {
    return (a + b - 1) / b;
}
