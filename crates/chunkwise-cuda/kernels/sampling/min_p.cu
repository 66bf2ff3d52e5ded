// Min-p renormalisation: the maximum, the sum of what reaches the cut, and the quotients.
//
// Grid: a `Team` of blocks for each row. Few tokens survive in a model's distribution, so most warps
// skip the second pass, and write their zeros without waiting for the sum.
#include "sampling/team.cuh"

struct Params {
    Split split;
    RowValues<float> min_p;
    Tensor<2> out;
    bool out_like_input;  // dense, and of the input's type
};
static_assert(sizeof(Params) == kParamBytes);

constexpr float kLeastDivisor = 1e-20f;

using Words = Vector<u32, 4>;

template <class T, class Result>
__device__ Words mapped(const Vector<T, kPieceLen>& piece, Result result) {
    const auto of = [&](int i) { return result(ptx::to_float(piece.at[i])); };
    Words words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        if constexpr (kSame<T, f32>)
            words.at[i] = __float_as_uint(of(i));
        else
            words.at[i] = ptx::pack<T>(of(2 * i), of(2 * i + 1));
    }
    return words;
}

// Stores `result(p)` for each p of this warp's pieces.
template <class Result>
__device__ void store(const Params& params, const Part& part, Result result) {
    const Tensor<2>& out = params.out;
    const i64 row_offset = out.offset(part.row);
    Element* row = out.at<Element>(row_offset);
    Run wide = {part.own.end, part.own.end};
    if (params.out_like_input && u64(row) / sizeof(Element) % kPieceLen == part.lead) {
        wide.begin = clamped(part.whole.begin, part.own.begin, part.own.end);
        wide.end = clamped(part.whole.end, wide.begin, part.own.end);
    }
    Words* target = reinterpret_cast<Words*>(row + part.first);
    part.for_each(wide, [&](u32 index, const Piece& piece) { target[index] = mapped(piece, result); });
    // The row's ends, or all of it if its pieces do not line up with the output's, go element by element.
    const u32 lane = threadIdx.x % kWarpSize, position = lane % kPieceLen, skipped = wide.end - wide.begin;
#pragma unroll 1
    for (u32 i = part.own.begin + lane / kPieceLen; i < part.own.end - skipped; i += kWarpSize / kPieceLen) {
        const u32 piece = i < wide.begin ? i : i + skipped;
        const i64 token = part.token(piece, position);
        if (part.in_row(token)) out.store(row_offset + token * out.stride[1], result(part.at(piece, position)));
    }
}

extern "C" __global__ void __launch_bounds__(kMaxThreads) min_p_rows(const __grid_constant__ Params params) {
    const Part part(params.split);
    Team team(params.split, part);
    part.start_loading();
    const float min_p = ptx::max_or_nan(params.min_p.at(part.row), 0.0f);
    const float own_maximum = part.thread_maximum();
    float maximum = own_maximum;
    if (!team.reduce_maximum(maximum)) return;

    // The sum is taken in integers, in a unit that the maximum sets.
    const float cut = min_p * maximum;
    const int exponent = int(__float_as_uint(maximum) >> 23 & 0xff) - 127;
    const float scale = power_of_two(smaller(params.split.fraction_bits - exponent, 127));
    u64 units = 0;
    if (own_maximum >= cut) {
        part.for_each(part.own, [&](u32, const Piece& piece) {
#pragma unroll
            for (int i = 0; i < kPieceLen; ++i) {
                const float p = ptx::to_float(piece.at[i]);
                units += __float2ull_rz(p >= cut ? p * scale : 0.0f);
            }
        });
    }
    units = warp_sum(team.across_warps(warp_sum(units)));
    if (!team.send_sum(units)) return;

    if (!__any_sync(kFullWarp, own_maximum >= cut)) {
        store(params, part, [](float) { return 0.0f; });
        if (threadIdx.x < kWarpSize) team.receive_sums(units);
        return;
    }
    const float sum = __fdiv_rn(__ull2float_rn(warp_sum(team.receive_sums(units))), scale);
    const float divisor = maximum == infinity() ? maximum : larger(sum, kLeastDivisor);
    const float reciprocal = __fdiv_rn(1.0f, divisor);
    store(params, part, [&](float p) {
        // One step of refinement, so that a lone survivor is exactly 1.
        const float rough = p * reciprocal;
        return p >= cut ? __fmaf_rn(__fmaf_rn(-rough, divisor, p), reciprocal, rough) : 0.0f;
    });
}
