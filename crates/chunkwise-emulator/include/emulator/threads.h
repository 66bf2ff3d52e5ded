// CUDA's keywords, and the built-ins by which threads know and meet each other.
#pragma once
#include "emulator/instrument.h"

#define __host__
#define __device__
#define __global__ inline
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(BYTES) __attribute__((aligned(BYTES)))
#define __builtin_assume(CONDITION) ((CONDITION) ? void() : hook_trap("an assumption does not hold"))

namespace emulator {

// The twins of these three are in `src/machine/` and `src/program.rs`.
enum class Coordinate : u32 { kThread, kBlock, kThreads, kBlocks, kRank };

struct Exchange {
    u64 values[32];  // all ones for a lane that took no part
    u64 own;
    u32 lanes;
};

struct LaunchBounds {
    u32 threads = 0;
    u32 blocks = 1;
    u32 cluster = 0;
};

struct Dim3 {
    u32 x, y, z;
};

}  // namespace emulator

CW_HOOK(coordinate, u32(emulator::Coordinate))
CW_HOOK(exchange, void(u32 lanes, emulator::Exchange*))
CW_HOOK(sync_warp, void(u32 lanes))
CW_HOOK(sync_block, void(u32* vote))
CW_HOOK(before_atomic, void(const void* address))
CW_HOOK(atomic, void(const void* address, u64 bytes))

namespace emulator {

CW_UNCHECKED __attribute__((noinline, const)) inline u32 coordinate(Coordinate which) {
    return hook_coordinate.function(__builtin_return_address(0), which);
}

inline u32 lane() { return coordinate(Coordinate::kThread) % 32; }

CW_UNCHECKED __attribute__((noinline)) inline u64 shuffle_bits(u32 lanes, u64 value, u32 source) {
    Exchange exchange __attribute__((uninitialized));
    exchange.own = value;
    hook_exchange.function(__builtin_return_address(0), lanes, &exchange);
    return exchange.values[source];
}

template <class T>
CW_TWIN T shuffle(u32 lanes, T value, u32 source) {
    static_assert(sizeof(T) <= 8);
    u64 bits = 0;
    __builtin_memcpy(&bits, &value, sizeof(T));
    bits = shuffle_bits(lanes, bits, source);
    __builtin_memcpy(&value, &bits, sizeof(T));
    return value;
}

// Folds `step(result, value, lane)` over the lanes that take part.
template <class Result, class T, class Step>
CW_UNCHECKED __attribute__((noinline)) Result fold(u32 lanes, T value, Result result, Step step) {
    Exchange exchange __attribute__((uninitialized));
    exchange.own = u64(value);
    hook_exchange.function(__builtin_return_address(0), lanes, &exchange);
    for (u32 lane = 0; lane < 32; ++lane) {
        if (exchange.lanes >> lane & 1) result = step(result, T(exchange.values[lane]), lane);
    }
    return result;
}

template <class T, class Update>
CW_UNCHECKED __attribute__((noinline)) T atomic(T* address, Update update) {
    hook_before_atomic.function(__builtin_return_address(0), address);
    hook_atomic.function(__builtin_return_address(0), address, sizeof(T));
    const T old = *address;
    *address = update(old);
    return old;
}

template <class T>
struct Same {
    using Type = T;
};

}  // namespace emulator

#define threadIdx (emulator::Dim3{emulator::coordinate(emulator::Coordinate::kThread), 0, 0})
#define blockIdx (emulator::Dim3{emulator::coordinate(emulator::Coordinate::kBlock), 0, 0})
#define blockDim (emulator::Dim3{emulator::coordinate(emulator::Coordinate::kThreads), 1, 1})
#define gridDim (emulator::Dim3{emulator::coordinate(emulator::Coordinate::kBlocks), 1, 1})

CW_TWIN void __trap() { hook_trap("the kernel trapped"); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __nanosleep(u32) {}
CW_TWIN void __syncwarp(u32 lanes = kFullWarp) { hook_sync_warp(lanes); }

CW_TWIN int __syncthreads_count(int vote) {
    u32 count = vote != 0;
    hook_sync_block(&count);
    return count;
}

CW_TWIN void __syncthreads() { __syncthreads_count(0); }
CW_TWIN int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
CW_TWIN int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }

template <class T>
CW_TWIN T __shfl_sync(u32 lanes, T value, int source, int width = 32) {
    return emulator::shuffle(lanes, value, (emulator::lane() & -width) | (source & (width - 1)));
}

template <class T>
CW_TWIN T __shfl_xor_sync(u32 lanes, T value, int flips, int width = 32) {
    const u32 lane = emulator::lane(), source = lane ^ (flips & 31);
    return emulator::shuffle(lanes, value, source <= (lane | (width - 1)) ? source : lane);
}

template <class T>
CW_TWIN T __shfl_up_sync(u32 lanes, T value, u32 delta, int width = 32) {
    const u32 lane = emulator::lane();
    return emulator::shuffle(lanes, value, lane % width >= delta % 32 ? lane - delta % 32 : lane);
}

template <class T>
CW_TWIN T __shfl_down_sync(u32 lanes, T value, u32 delta, int width = 32) {
    const u32 lane = emulator::lane();
    return emulator::shuffle(lanes, value, lane % width + delta % 32 < u32(width) ? lane + delta % 32 : lane);
}

CW_TWIN u32 __ballot_sync(u32 lanes, int vote) {
    return emulator::fold(lanes, u32(vote != 0), 0u, [](u32 votes, u32 x, u32 lane) { return votes | x << lane; });
}

CW_TWIN int __any_sync(u32 lanes, int vote) { return __ballot_sync(lanes, vote) != 0; }
CW_TWIN int __all_sync(u32 lanes, int vote) { return __ballot_sync(lanes, !vote) == 0; }

template <class T>
CW_TWIN u32 __match_any_sync(u32 lanes, T value) {
    static_assert(T(1) / 2 == 0, "only integers are matched");
    return emulator::fold(lanes, value, 0u, [=](u32 same, T x, u32 lane) { return same | u32(x == value) << lane; });
}

#define CW_REDUCE(NAME, T, START, STEP)                                                    \
    CW_TWIN T __reduce_##NAME##_sync(u32 lanes, T value) {                                 \
        return emulator::fold(lanes, value, T(START), [](T a, T b, u32) { return STEP; }); \
    }
CW_REDUCE(add, u32, 0, a + b)
CW_REDUCE(add, i32, 0, a + b)
CW_REDUCE(min, u32, value, smaller(a, b))
CW_REDUCE(min, i32, value, smaller(a, b))
CW_REDUCE(max, u32, value, larger(a, b))
CW_REDUCE(max, i32, value, larger(a, b))
CW_REDUCE(and, u32, value, (a & b))
CW_REDUCE(or, u32, 0, a | b)
CW_REDUCE(xor, u32, 0, a ^ b)
#undef CW_REDUCE

#define CW_ATOMIC(NAME, UPDATE)                                                  \
    template <class T>                                                           \
    CW_TWIN T atomic##NAME(T* address, typename emulator::Same<T>::Type value) { \
        return emulator::atomic(address, [=](T old) -> T { return UPDATE; });    \
    }
CW_ATOMIC(Add, old + value)
CW_ATOMIC(Sub, old - value)
CW_ATOMIC(Min, smaller(old, value))
CW_ATOMIC(Max, larger(old, value))
CW_ATOMIC(And, (old & value))
CW_ATOMIC(Or, old | value)
CW_ATOMIC(Xor, old ^ value)
CW_ATOMIC(Exch, value)
CW_ATOMIC(Inc, old >= value ? 0 : old + 1)
#undef CW_ATOMIC

template <class T>
CW_TWIN T atomicCAS(T* address, typename emulator::Same<T>::Type expected, typename emulator::Same<T>::Type value) {
    return emulator::atomic(address, [=](T old) { return old == expected ? value : old; });
}
