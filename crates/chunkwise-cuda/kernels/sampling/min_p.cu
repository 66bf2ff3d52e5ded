// Min-p renormalisation: the maximum, the cut, the sum of what reaches it, and the quotients.
//
// Grid: a `Team` of blocks for each row. Few tokens survive in a model's distribution, so most warps
// skip the second pass, and write their zeros without waiting for the sum.
#include "sampling/cuts.cuh"

struct Params {
    Split split;
    RowValues<float> min_p;
    Tensor<2> out;
    bool out_like_input;  // dense, and of the input's type
    CutParams cuts;
};
static_assert(sizeof(Params) == kParamBytes);

constexpr float kMinDivisor = 1e-20f;

// Sums are taken in integers, in a unit that the maximum sets.
struct Units {
    static constexpr bool kLogits = false;

    float maximum;
    float scale;

    __device__ Units(float maximum, int fraction_bits) : maximum(maximum) {
        const int exponent = int(__float_as_uint(maximum) >> 23 & 0xff) - 127;
        scale = power_of_two(smaller(fraction_bits - exponent, 127));
    }

    __device__ u64 full_weight(float p) const { return __float2ull_rz(p * scale); }

    __device__ float value_near(float weight) const { return weight * ptx::reciprocal(scale); }
};

template <class T, class Result>
__device__ PackedRun mapped(const PackedRun& vec, Result result) {
    const auto of = [&](int i) { return result(vec[i]); };
    PackedRun results;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        if constexpr (kSame<T, f32>)
            results.words[i] = __float_as_uint(of(i));
        else
            results.words[i] = ptx::pack<T>(of(2 * i), of(2 * i + 1));
    }
    return results;
}

// Stores `result(p)` for each p of this warp's vectors. With `kCuts` that is 0 outside the groups in `marks`.
template <class Result>
__device__ void store(const Params& params, const Part& part, u32 marks, Result result) {
    const Tensor<2>& out = params.out;
    const i64 row_offset = out.offset(part.row);
    Element* row = out.at<Element>(row_offset);
    Run wide = {part.own.end, part.own.end};
    if (params.out_like_input && u64(row) / sizeof(Element) % kVecLen == part.lead) {
        wide.begin = clamped(part.whole.begin, part.own.begin, part.own.end);
        wide.end = clamped(part.whole.end, wide.begin, part.own.end);
    }
    PackedRun* target = reinterpret_cast<PackedRun*>(row + part.first);
    if constexpr (kCuts) {
#pragma unroll 2
        for (u32 index = part.own.begin + lane_index(); index < wide.end; index += kWarpSize) {
            if (index >= wide.begin && !part.is_marked(marks, index)) target[index] = {};
        }
        part.filter(marks, [&](u32 index, const PackedRun& vec) {
            if (index >= wide.begin && index < wide.end) target[index] = mapped<Element>(vec, result);
            return false;
        });
    } else {
        part.for_each(wide, [&](u32 index, const PackedRun& vec) { target[index] = mapped<Element>(vec, result); });
    }
    // The row's ends, or all of it if its vectors do not line up with the output's, go element by element.
    const u32 lane = lane_index(), position = lane % kVecLen, skipped = wide.end - wide.begin;
#pragma unroll 1
    for (u32 i = part.own.begin + lane / kVecLen; i < part.own.end - skipped; i += kWarpSize / kVecLen) {
        const u32 vec = i < wide.begin ? i : i + skipped;
        const i64 token = part.token(vec, position);
        if (part.in_row(token)) out.store(row_offset + token * out.stride[1], result(part.at(vec, position)));
    }
}

extern "C" __global__ void __launch_bounds__(kMaxThreads, kCuts ? kCutBlocksPerSm : 0)
    min_p_rows(const __grid_constant__ Params params) {
    const Part part(params.split);
    Team team(params.split, part);
    part.start_loading();
    Histogram histogram(params.split, team);
    const Cuts cuts(params.cuts, params.split, part.row);
    // Nothing reaches a cut of NaN.
    const float min_p = cuts.in_range() ? ptx::max_or_nan(params.min_p.at(part.row), 0.0f) : __uint_as_float(~0u);
    const float own_maximum = part.thread_maximum();
    float maximum = own_maximum, bound = cuts.warp_bound(part, own_maximum);
    if (!team.reduce_maximum(maximum, bound)) return;

    const Units weights(maximum, params.split.fraction_bits);
    const float scale = weights.scale;
    float cut = min_p * maximum;
    if (kCuts && cut <= maximum && maximum > 0.0f && maximum < infinity()) {
        Search<Units> search(part, team, histogram, weights, own_maximum);
        float least = next_above(0.0f);
        if (cuts.top_k > 0) least = search.top_k(larger(least, bound), cuts.top_k, 0).least;
        if (cuts.top_p < 1.0f) least = search.top_p(least, cuts.top_p, params.split.vocab, cuts.top_k > 0);
        cut = larger(cut, least);
    }
    u64 units = 0;
    u32 marks = 0;
    if (own_maximum >= cut) {
        const auto add = [&](u32, const PackedRun& vec) {
#pragma unroll
            for (int i = 0; i < kVecLen; ++i) units += __float2ull_rz(vec[i] >= cut ? vec[i] * scale : 0.0f);
            return true;
        };
        if constexpr (kCuts)
            marks = part.filter(part.mark_from(cut), add);
        else
            part.for_each(part.own, add);
    }
    units = warp_sum(team.across_warps(warp_sum(units)));
    if (!team.send_sum(units)) return;

    if (!__any_sync(kFullWarp, own_maximum >= cut)) {
        store(params, part, 0, [](float) { return 0.0f; });
        if (threadIdx.x < kWarpSize) team.receive_sums(units);
        return;
    }
    const float sum = __fdiv_rn(__ull2float_rn(warp_sum(team.receive_sums(units))), scale);
    const float divisor = maximum == infinity() ? maximum : larger(sum, kMinDivisor);
    const float reciprocal = __fdiv_rn(1.0f, divisor);
    store(params, part, marks, [&](float p) {
        // One step of refinement, so that a lone survivor is exactly 1.
        const float rough = p * reciprocal;
        return p >= cut ? __fmaf_rn(__fmaf_rn(-rough, divisor, p), reciprocal, rough) : 0.0f;
    });
}
