// Sampling by the inverse of the cumulative distribution.
//
// Grid: a `Team` of blocks for each row. They find the maximum and each block's sum of weights. The
// block that holds the target then narrows it down: to a warp's pieces, and so on to one token.
//
// A token's weight is an integer, made by IEEE operations alone, which the CPU's kernel repeats one
// for one. `docs/sampling.md` has the definition, which must never change.
#include "sampling/philox.cuh"
#include "sampling/team.cuh"

struct Params {
    Split split;
    RowValues<float> temperature, min_p;
    RowValues<u64> seed, offset;
    Tensor<1> out;
    bool shared_seed;
};
static_assert(sizeof(Params) == kParamBytes);

struct Weigher {
    float scale;  // from a difference of logits to the binary logarithm of a ratio of probabilities
    float min_p;
    float unit;   // the weight of the likeliest token
    float reach;  // no logit further below the maximum has any weight
    float maximum;

    __device__ Weigher(float temperature, float min_p, int fraction_bits)
        : min_p(min_p), unit(power_of_two(fraction_bits)) {
        constexpr float kLeastNormal = 0x1p-126f, kLargest = 0x1.fffffep127f;
        scale = temperature == 0.0f ? kLargest : clamped(__fdiv_rn(kLog2E, temperature), kLeastNormal, kLargest);
        // The margin is far wider than any rounding, so this bound decides nothing that the weights would not.
        reach = temperature == 0.0f ? 0.0f : __fdiv_rn(0.01f - larger(ptx::log2(min_p), -40.0f), scale);
    }

    __device__ bool may_weigh(float logit) const { return logit >= maximum - reach; }

    __device__ u64 weight(float logit) const {
        constexpr float kRounder = 3 << 22;  // adding it rounds to an integer, and leaves that in the low bits
        const float exponent = larger(__fmul_rn(__fadd_rn(logit, -maximum), scale), -64.0f);
        const float rounded = __fadd_rn(exponent, kRounder);
        const float fraction = __fadd_rn(exponent, -__fadd_rn(rounded, -kRounder));
        float power = __fmaf_rn(0.0013264727f, fraction, 0.009671513f);
        power = __fmaf_rn(power, fraction, 0.055507336f);
        power = __fmaf_rn(power, fraction, 0.24022242f);
        power = __fmaf_rn(power, fraction, 0.693147f);
        power = __fmaf_rn(power, fraction, 1.0f);
        const float ratio = __uint_as_float(__float_as_uint(power) + (__float_as_uint(rounded) << 23));
        return __float2ull_rz(may_weigh(logit) && ratio >= min_p ? ratio * unit : 0.0f);
    }

    // This lane's share of the weight of `run`.
    __device__ u64 weight(const Part& part, Run run) const {
        u64 sum = 0;
        part.for_each<1>(run, [&](u32, const Piece& piece) {
            if (!may_weigh(Part::maximum(piece))) return;
#pragma unroll
            for (int i = 0; i < kPieceLen; ++i) sum += weight(ptx::to_float(piece.at[i]));
        });
        return sum;
    }
};

// The first lane where the running sum of `weight` exceeds `target`, which loses all before that lane.
__device__ u32 locate(u64 weight, u64& target) {
    const u32 lane = threadIdx.x % kWarpSize, candidates = __ballot_sync(kFullWarp, weight != 0);
    if ((candidates & (candidates - 1)) == 0) return __ffs(candidates) - 1;
    u64 running = weight;
#pragma unroll 1
    for (u32 distance = 1; distance < kWarpSize; distance *= 2) {
        const u64 earlier = __shfl_up_sync(kFullWarp, running, distance);
        if (lane >= distance) running += earlier;
    }
    const u32 found = __ffs(__ballot_sync(kFullWarp, running > target)) - 1;
    target -= __shfl_sync(kFullWarp, running - weight, found);
    return found;
}

__device__ void store_id(const Tensor<1>& out, i64 row, i64 id) {
    if (out.dtype == DType::kI32)
        *out.at<i32>(out.offset(row)) = i32(id);
    else
        *out.at<i64>(out.offset(row)) = id;
}

// On Hopper, long rows are planned as three full blocks on each multiprocessor.
extern "C" __global__ void __launch_bounds__(kMaxThreads, kArch == 90 ? 3 : 2)
    sample_rows(const __grid_constant__ Params params) {
    const Part part(params.split);
    Team team(params.split, part);
    part.start_loading();
    const float temperature = params.temperature.at(part.row), min_p = params.min_p.at(part.row);
    const u64 stream = params.shared_seed ? part.row : 0;
    const u64 random =
        temperature == 0.0f ? 0 : random_bits(params.seed.at(part.row), params.offset.at(part.row), stream);
    Weigher weigher(temperature, min_p, params.split.fraction_bits);
    const float own_maximum = weigher.maximum = part.thread_maximum();
    if (!team.reduce_maximum(weigher.maximum)) return;

    const bool in_range = temperature >= 0.0f && temperature < infinity() && min_p >= 0.0f && min_p <= 1.0f;
    if (!(in_range && weigher.maximum > -infinity() && weigher.maximum < infinity())) {
        if (part.rank == 0 && threadIdx.x == 0) store_id(params.out, part.row, -1);
        return;
    }

    // One loop serves every level, because a lone row's time goes mostly to fetching instructions.
    Run run = part.all;
    u64 target = 0;
    u32 piece;
#pragma unroll 1
    for (bool whole_part = true;; whole_part = false) {
        const bool by_warps = whole_part || run.end - run.begin > kWarpSize;
        if (!by_warps && threadIdx.x >= kWarpSize) return;
        u64 weights = 0;
        if (!whole_part || weigher.may_weigh(own_maximum))
            weights = weigher.weight(part, run.of_warp(threadIdx.x / kWarpSize));
        if (by_warps) weights = team.across_warps(warp_sum(weights));
        if (whole_part) {
            const u64 sum = warp_sum(weights);
            if (!team.send_sum(sum)) return;
            const u64 of_parts = team.receive_sums(sum);
            if (sum == 0) return;
            target = __umul64hi(random, warp_sum(of_parts));
            if (locate(of_parts, target) != part.rank) return;
        }
        const u32 found = locate(weights, target);
        piece = run.begin + found;
        if (!by_warps) break;
        run = run.of_warp(found);
    }
    const bool candidate = threadIdx.x < kPieceLen && part.in_row(part.token(piece, threadIdx.x));
    const u32 position = locate(candidate ? weigher.weight(part.at(piece, threadIdx.x)) : 0, target);
    if (threadIdx.x == 0) store_id(params.out, part.row, part.token(piece, position));
}
