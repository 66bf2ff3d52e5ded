// Copies rows between tensors [B, T, heads, columns, updates] of any types and strides:
//
//     target = dt * (sum of the source's parts) + skip * addend
//
// Each of the three terms is optional. Padding gets 0.
//
// Grid: any. A block takes tokens in turn, and a thread 8 columns at a time.
#include "attention/rewrite/tokens.cuh"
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

extern "C" __global__ void __launch_bounds__(kThreads) attention_rewrite_rows(const __grid_constant__ Params p) {
    const Gates& gates = p.problem.gates;
    const u32 runs = ceil_div(p.columns, kRun);
    for (i64 position = blockIdx.x; position < p.positions; position += gridDim.x) {
        const Token token(p.problem, position);
        const bool is_padding = token.is_padding(p.problem);
        if (p.parts == 0 && !is_padding) continue;
        for (u32 index = threadIdx.x; index < p.heads * runs; index += kThreads) {
            const int head = index / runs, column = index % runs * kRun, len = p.columns - column;
            for (int update = 0; update < p.updates; ++update) {
                const auto offset = [&](const Tensor<5>& x) {
                    return x.offset(token.row, token.index, head, column, update);
                };
                float sums[kRun] = {};
                if (!is_padding && (p.kept_update < 0 || update == p.kept_update)) {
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
