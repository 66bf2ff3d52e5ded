// Copies rows between tensors [B, T, heads, columns, updates] of any types and strides:
//
//     target = dt * (sum of the source's parts) + skip * addend
//
// Each of the three terms is optional. Padding gets 0.
//
// Grid: any. A block takes tokens in turn, and a thread 8 columns at a time.
#include "attention/rewrite/tokens.cuh"
#include "common/launch.cuh"
#include "common/packed.cuh"

constexpr int kRun = 8;

// Its host mirror is in `src/attention/rewrite/rows.rs`.
struct Params {
    Problem problem;
    Tensor<5> source, addend, target;
    i64 positions;
    i64 part_stride;
    int parts;  // with none, only padding is written
    int heads, columns, updates;
    int kept_update;  // the others get 0; negative for all
    bool scales;
    bool aligned;  // whether every row is made of aligned runs
    bool copies;   // whether they are, and move unchanged between tensors of one 16-bit type

    __device__ bool keeps(int update) const { return kept_update < 0 || update == kept_update; }
};
static_assert(sizeof(Params) == kParamBytes);

// Calls `use(values, address)` with a run's elements of `tensor`: all at once if they are aligned, else one by one.
template <class Whole, class Single>
__device__ inline void with_run(const Params& p, const Tensor<5>& tensor, i64 offset, int len, Whole whole,
                                Single single) {
    tensor.visit(offset, [&](auto* first) {
        constexpr int kLen = 16 / sizeof(*first);
#pragma unroll
        for (int i = 0; p.aligned && i < kRun; i += kLen) whole(first + i, i);
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
            if (!p.aligned && i < len) single(first + i * tensor.stride[3], i);
        }
    });
}

template <class T>
__device__ inline void add_vector(const T* first, float* sums) {
    const auto vector = Packed<T, kVecLen<T>>::load(first);
#pragma unroll
    for (int i = 0; i < kVecLen<T>; ++i) sums[i] += vector[i];
}

template <class T>
__device__ inline void store_vector(T* first, const float* values) {
    float own[kVecLen<T>];
#pragma unroll
    for (int i = 0; i < kVecLen<T>; ++i) own[i] = values[i];
    Packed<T, kVecLen<T>>::rounded(own).store(first, true);
}

__device__ inline void add_run(const Params& p, const Tensor<5>& tensor, i64 offset, int len, float (&sums)[kRun]) {
    with_run(
        p, tensor, offset, len, [&](auto* first, int i) { add_vector(first, sums + i); },
        [&](auto* element, int i) { sums[i] += ptx::to_float(*element); });
}

// A token's rows for a `copies` call. Each thread has several loads in flight.
__device__ inline void copy_token(const Params& p, const Token& token, bool is_padding) {
    using Run = Packed<bf16, kRun>;
    constexpr int kInFlight = 4;
    const u32 runs = p.columns / kRun, count = p.heads * runs;
    const bf16* source = p.source.at<bf16>(p.source.offset(token.row, token.index));
    bf16* target = p.target.at<bf16>(p.target.offset(token.row, token.index));
#pragma unroll 1
    for (u32 first = threadIdx.x; first < count; first += kInFlight * kThreads) {
        i64 from[kInFlight], to[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
            const u32 index = first + i * kThreads, head = index / runs, column = index % runs * kRun;
            from[i] = head * p.source.stride[2] + column, to[i] = head * p.target.stride[2] + column;
        }
#pragma unroll 1
        for (int update = 0; update < p.updates; ++update) {
            Run values[kInFlight] = {};
#pragma unroll
            for (int i = 0; i < kInFlight; ++i) {
                if (first + i * kThreads < count && !is_padding && p.keeps(update))
                    values[i] = Run::load(source + update * p.source.stride[4] + from[i]);
            }
#pragma unroll
            for (int i = 0; i < kInFlight; ++i)
                values[i].store(target + update * p.target.stride[4] + to[i], first + i * kThreads < count);
        }
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, 4) attention_rewrite_rows(const __grid_constant__ Params p) {
    follow_earlier_kernels();
    const Gates& gates = p.problem.gates;
    const u32 runs = ceil_div(p.columns, kRun);
    for (i64 position = blockIdx.x; position < p.positions; position += gridDim.x) {
        const Token token(p.problem, position);
        const bool is_padding = token.is_padding(p.problem);
        if (p.parts == 0 && !is_padding) continue;
        if (p.copies) {
            copy_token(p, token, is_padding);
            continue;
        }
        for (u32 index = threadIdx.x; index < p.heads * runs; index += kThreads) {
            const int head = index / runs, column = index % runs * kRun, len = p.columns - column;
            for (int update = 0; update < p.updates; ++update) {
                const auto offset = [&](const Tensor<5>& x) {
                    return x.offset(token.row, token.index, head, column, update);
                };
                float sums[kRun] = {};
                if (!is_padding && p.keeps(update)) {
                    for (int part = 0; part < p.parts; ++part)
                        add_run(p, p.source, offset(p.source) + part * p.part_stride, len, sums);
                    if (p.scales) {
                        const float dt = gates.value_scale(token.raw_decay(gates, head, 0), gates.constants(head, 0));
#pragma unroll
                        for (float& sum : sums) sum *= dt;
                    }
                    if (p.addend.present()) {
                        float added[kRun] = {};
                        add_run(p, p.addend, offset(p.addend), len, added);
#pragma unroll
                        for (int i = 0; i < kRun; ++i)
                            sums[i] =
                                fmaf(added[i], gates.skip.load(gates.skip.offset(head, column + smaller(i, len - 1))),
                                     sums[i]);
                    }
                }
                with_run(
                    p, p.target, offset(p.target), len, [&](auto* first, int i) { store_vector(first, sums + i); },
                    [&](auto* element, int i) { store_rounded(element, sums[i]); });
            }
        }
    }
}
