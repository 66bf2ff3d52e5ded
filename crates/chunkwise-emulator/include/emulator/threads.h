// CUDA's keywords, and the built-ins by which threads identify and synchronise with each other, as far as the kernels
// use them.
#pragma once
#include "emulator/instrument.h"

#define __device__
#define __global__ inline
#define __forceinline__ inline
#define __launch_bounds__(...)

namespace emulator {

// The host mirrors of these three are in `src/machine/` and `src/program.rs`.
enum class Coordinate : u32 { kThread, kBlock, kThreads, kBlocks, kRank };

struct Exchange {
    u64 values[32];  // all ones for a lane that took no part
    u64 own;
    u32 lanes;
};

struct LaunchBounds {
    u32 threads = 0;
    u32 blocks = 1;
};

struct Dim3 {
    u32 x, y, z;
};

}  // namespace emulator

CW_HOOK(coordinate, u32(emulator::Coordinate))
CW_HOOK(exchange, void(u32 lanes, emulator::Exchange*))
CW_HOOK(sync_warp, void(u32 lanes))
CW_HOOK(sync_block, void())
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
CW_INLINE T shuffle(u32 lanes, T value, u32 source) {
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

}  // namespace emulator

#define threadIdx (emulator::Dim3{emulator::coordinate(emulator::Coordinate::kThread), 0, 0})
#define blockIdx (emulator::Dim3{emulator::coordinate(emulator::Coordinate::kBlock), 0, 0})
#define blockDim (emulator::Dim3{emulator::coordinate(emulator::Coordinate::kThreads), 1, 1})
#define gridDim (emulator::Dim3{emulator::coordinate(emulator::Coordinate::kBlocks), 1, 1})

CW_INLINE void __syncwarp(u32 lanes = kFullWarp) { hook_sync_warp(lanes); }
CW_INLINE void __syncthreads() { hook_sync_block(); }

template <class T>
CW_INLINE T __shfl_sync(u32 lanes, T value, int source, int width = 32) {
    return emulator::shuffle(lanes, value, (emulator::lane() & -width) | (source & (width - 1)));
}

template <class T>
CW_INLINE T __shfl_xor_sync(u32 lanes, T value, int flips, int width = 32) {
    const u32 lane = emulator::lane(), source = lane ^ (flips & 31);
    return emulator::shuffle(lanes, value, source <= (lane | (width - 1)) ? source : lane);
}

template <class T>
CW_INLINE T __shfl_up_sync(u32 lanes, T value, u32 delta, int width = 32) {
    const u32 lane = emulator::lane();
    return emulator::shuffle(lanes, value, lane % width >= delta % 32 ? lane - delta % 32 : lane);
}

template <class T>
CW_INLINE T __shfl_down_sync(u32 lanes, T value, u32 delta, int width = 32) {
    const u32 lane = emulator::lane();
    return emulator::shuffle(lanes, value, lane % width + delta % 32 < u32(width) ? lane + delta % 32 : lane);
}

CW_INLINE u32 __ballot_sync(u32 lanes, int vote) {
    return emulator::fold(lanes, u32(vote != 0), 0u, [](u32 votes, u32 x, u32 lane) { return votes | x << lane; });
}

CW_INLINE int __any_sync(u32 lanes, int vote) { return __ballot_sync(lanes, vote) != 0; }
CW_INLINE int __all_sync(u32 lanes, int vote) { return __ballot_sync(lanes, !vote) == 0; }

CW_INLINE u32 __reduce_add_sync(u32 lanes, u32 value) {
    return emulator::fold(lanes, value, 0u, [](u32 sum, u32 x, u32) { return sum + x; });
}

CW_INLINE u32 __reduce_max_sync(u32 lanes, u32 value) {
    return emulator::fold(lanes, value, 0u, [](u32 most, u32 x, u32) { return larger(most, x); });
}

namespace emulator {

template <class Update>
CW_UNCHECKED __attribute__((noinline)) u32 atomic(u32* address, Update update) {
    hook_before_atomic.function(__builtin_return_address(0), address);
    hook_atomic.function(__builtin_return_address(0), address, sizeof *address);
    const u32 old = *address;
    *address = update(old);
    return old;
}

}  // namespace emulator

CW_INLINE u32 atomicAdd(u32* address, u32 value) {
    return emulator::atomic(address, [=](u32 old) { return old + value; });
}

CW_INLINE u32 atomicMax(u32* address, u32 value) {
    return emulator::atomic(address, [=](u32 old) { return larger(old, value); });
}

CW_INLINE u32 atomicExch(u32* address, u32 value) {
    return emulator::atomic(address, [=](u32) { return value; });
}

CW_INLINE u32 atomicCAS(u32* address, u32 expected, u32 value) {
    return emulator::atomic(address, [=](u32 old) { return old == expected ? value : old; });
}

// Global atomics count as fenced here, and the host reads nothing while a kernel runs.
CW_INLINE void __threadfence_system() {}
