// Wide accesses to global memory. The compiler sometimes splits a plain store into words, or branches around it.
#pragma once
#include "common/types.cuh"

namespace ptx {

// Whether stored data is read again soon. If not, it is the first to leave L2.
enum class Reuse { kSoon, kLate };

// Stores 1, 2 or 4 words in one access, if `wanted`. Only a barrier orders it with this thread's plain accesses.
template <int kWords, Reuse kReuse = Reuse::kSoon>
__device__ inline void store_global(void* target, const u32 (&words)[kWords], bool wanted) {
#define CW_STORE_AS(FORM, WORDS, ...)                                                             \
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %1, 0;\n@p st.global" FORM ".u32 [%0], " WORDS \
                 ";\n}" ::"l"(__cvta_generic_to_global(target)),                                  \
                 "r"(u32(wanted)), __VA_ARGS__)
#define CW_STORE(SHAPE, ...)                   \
    if constexpr (kReuse == Reuse::kLate) {    \
        CW_STORE_AS(".cs" SHAPE, __VA_ARGS__); \
    } else {                                   \
        CW_STORE_AS(SHAPE, __VA_ARGS__);       \
    }
    if constexpr (kWords == 1) {
        CW_STORE("", "%2", "r"(words[0]));
    } else if constexpr (kWords == 2) {
        CW_STORE(".v2", "{%2, %3}", "r"(words[0]), "r"(words[1]));
    } else {
        static_assert(kWords == 4);
        CW_STORE(".v4", "{%2, %3, %4, %5}", "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    }
#undef CW_STORE
#undef CW_STORE_AS
}

// Loads 16 bytes that nothing writes and that this SM will not read again. L2 fetches their
// neighbours too.
__device__ inline Vec128 load_once(const Vec128* source) {
    Vec128 words;
    asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
                 : "l"(__cvta_generic_to_global(source)));
    return words;
}

// Asks L2 for the line that holds an address.
__device__ inline void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

}  // namespace ptx
