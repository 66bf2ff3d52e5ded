// Top-k and top-p as thresholds, found by a radix select on the row that the cluster holds.
//
// A round makes a histogram of the remaining values, by count for top-k and by weight for top-p, and finds the bin in
// which the running sum reaches what is needed. The next round spreads that bin's values, from their least to their
// largest, until those two are equal. Each thread marks the vectors that still matter, so that later rounds read
// little. Guesses only choose the bins: the cuts are exact, and the same however a row is shared out.
#pragma once
#include "sampling/bins.cuh"

// The kernels with cuts get 64 registers, except on the GPUs with small SMs, where they would spill.
constexpr int kCutBlocksPerSm = kArch == 86 || kArch == 89 || kArch >= 120 ? 1 : 2;

// Its host mirror is in `src/sampling/mod.rs`.
struct CutParams {
    RowValues<i64> top_k;
    RowValues<float> top_p;
};

// The least weight that is `share` of `total`, and 1 or more.
__device__ inline u64 share_of(u64 total, float share) {
    const u64 fraction = __float2ull_rz(share * 0x1p64f);
    return larger(__umul64hi(fraction, total) + (fraction * total != 0), u64(1));
}

// One row's cuts. Without `kCuts` they are off.
struct Cuts {
    int top_k = 0;
    float top_p = 1;

    __device__ Cuts(const CutParams& params, const Split& split, i64 row) {
        if constexpr (kCuts) {
            const i64 given = params.top_k.at(row);
            top_k = given >= split.vocab ? 0 : larger(given, i64(-1)), top_p = params.top_p.at(row);
        }
    }

    __device__ bool in_range() const { return top_k >= 0 && top_p >= 0.0f && top_p <= 1.0f; }

    // This warp's `bound` for `Team::reduce_maximum`. After that reduction, at least `top_k` values reach the bound.
    // Each warp with a full run of vectors accounts for an equal part of `top_k`, using the maxima of its lanes.
    __device__ float warp_bound(const Part& part, float own_maximum) const {
        const u32 share = part.all.of_warp(0).end, warps = share >= kWarpSize ? part.all.end / share : 0;
        if (top_k <= 0 || u32(top_k) > warps * kWarpSize) return -infinity();
        if (threadIdx.x / kWarpSize >= warps) return infinity();
        u32 key = key_of(own_maximum), largest;
#pragma unroll 1
        for (u32 answered = 0; answered < u32(top_k);) {
            largest = warp_max(key);
            answered += warps * __popc(__ballot_sync(kFullWarp, key == largest));
            if (key == largest) key = 0;
        }
        return value_of(largest);
    }
};

// `Weights` has the row's finite `maximum`, and `kLogits`, which says whether the values are logits or probabilities.
// For top-p it also has a value's `full_weight`, and `value_near`, roughly its inverse. All threads of a row make each
// call.
template <class Weights>
class Search {
public:
    __device__ Search(const Part& part, Team& team, Histogram& histogram, const Weights& weights, float own_maximum)
        : part(part), team(team), histogram(histogram), weights(weights), own_maximum(own_maximum) {}

    // Finds the cut that keeps the `top_k` largest values and their ties, or `floor` if that is higher. If the first
    // round leaves a `count` of at most `few`, it ends there instead, with those values marked.
    __device__ RoundResult top_k(float floor, u32 top_k, u32 few) {
        return run<true>({floor, floor, weights.maximum}, top_k, 0, few);
    }

    // The cut that keeps the fewest of the values from `floor` up that hold `top_p` of their weight, and their ties.
    __device__ float top_p(float floor, float top_p, i64 vocab, bool follows_top_k) {
        const float low = follows_top_k ? floor : clamped(guess(top_p, vocab), floor, weights.maximum);
        return run<false>({floor, low, weights.maximum}, 0, top_p, 0).least;
    }

    // Calls `visit(value, token)` for this thread's marked values from `least` up.
    template <class Visit>
    __device__ void for_each_marked(float least, Visit visit) const {
        part.filter(marks, [&](u32 index, const PackedRun& vec) {
            // The lanes take their values at the same time, wherever in a vector they lie.
            u32 wanted = 0;
#pragma unroll
            for (int i = 0; i < kVecLen; ++i) wanted |= u32(vec[i] >= least) << i;
#pragma unroll 1
            for (; wanted != 0; wanted &= wanted - 1) {
                const int position = __ffs(wanted) - 1;
                float value = vec[0];
#pragma unroll
                for (int i = 1; i < kVecLen; ++i) value = i == position ? vec[i] : value;
                visit(value, u32(part.token(index, position)));
            }
            return false;
        });
    }

private:
    using Bins = ::Bins<Weights::kLogits>;

    struct Range {
        float floor, low, high;
    };

    const Part& part;
    Team& team;
    Histogram& histogram;
    const Weights& weights;
    const float own_maximum;
    u32 marks;

    // Returns a value that is probably below the cut of top-p. Values under it need no atomic, and they are most of a
    // peaked row.
    //
    // The threads' maxima give a lower bound of the total weight, and so of the weight that top-p drops. A value that
    // weighs less than that amount divided by `vocab` cannot reach the cut. In a flat row the minimum of a sample of
    // the values is higher, and is used instead.
    __device__ float guess(float top_p, i64 vocab) {
        constexpr int kDroppedBits = 23;  // so that the weights of a cluster's threads fit 32 bits
        float least = weights.maximum;
        part.for_each<1>({part.own.begin, smaller(part.own.begin + kWarpSize, part.own.end)},
                         [&](u32, const PackedRun& vec) {
#pragma unroll
                             for (int i = 0; i < kVecLen; ++i) {
                                 const float value = vec[i];
                                 if (value > -infinity()) least = smaller(least, value);
                             }
                         });
        const u64 survey = team.reduce_all(
            pair_of(weights.full_weight(own_maximum) >> kDroppedBits, ~key_of(least)),
            [](u64 pair) { return pair_of(__reduce_add_sync(kFullWarp, u32(pair >> 32)), warp_max(u32(pair))); });
        const float dropped = float(u32(survey >> 32)) * (1 << kDroppedBits) * (1 - top_p);
        return larger(value_of(~u32(survey)), weights.value_near(dropped * ptx::reciprocal(float(vocab))));
    }

    // A `need` of 0 stands for `share` of the first round's total.
    template <bool kCounts>
    __device__ RoundResult run(Range range, u64 need, float share, u32 few) {
        marks = own_maximum >= range.floor ? part.mark_from(range.floor) : 0;
#pragma unroll 1
        for (;; few = 0) {
            const Bins bins(range.floor, range.low, range.high);
            u32 spread;
            if constexpr (kCounts)
                spread = add_counts(bins);
            else
                spread = add_weights(bins);
            histogram.reduce<kCounts>();
            if (threadIdx.x < kWarpSize) find_bin<kCounts>(bins, need, share);
            __syncthreads();
            RoundResult result = histogram.shared.result;
            if (!result.is_rest) marks = spread;
            if (kCounts && result.count <= few) return result;
            result.count = ~0u;
            if (result.is_cut) return result;
            range = narrow(result), need = result.need;
            result.least = range.low;
            if (range.low == range.high) return result;
        }
    }

    // These two return the marks of the vectors with a value that is spread over the bins.
    __device__ u32 add_counts(const Bins& bins) const {
        return part.filter(marks, [&](u32, const PackedRun& vec) {
            bool any = false;
#pragma unroll
            for (int i = 0; i < kVecLen; ++i) {
                const float value = vec[i];
                if (!bins.holds(value)) continue;
                histogram.count(value > bins.low ? bins.bin_of_spread(value) : kRestBin);
                any |= value > bins.low;
            }
            return any;
        });
    }

    // The last bin gets the weight of all values, which is summed in registers, and `find_bin` takes the others from
    // it.
    __device__ u32 add_weights(const Bins& bins) const {
        u64 total = 0;
        const u32 spread_marks = part.filter(marks, [&](u32, const PackedRun& vec) {
            constexpr int kBatch = 4;
            bool any = false;
#pragma unroll
            for (int first = 0; first < kVecLen; first += kBatch) {
                float value[kBatch];
                u32 bin[kBatch];
                u64 weight[kBatch];
                bool in_batch = false;
#pragma unroll
                for (int i = 0; i < kBatch; ++i) {
                    value[i] = vec[first + i];
                    if (!bins.holds(value[i])) value[i] = -infinity();
                    total += weight[i] = weights.full_weight(value[i]);
                    in_batch |= value[i] > bins.low;
                }
                if (!in_batch) continue;
#pragma unroll
                for (int i = 0; i < kBatch; ++i) {
                    const u32 own = bins.bin_of_spread(value[i]);
                    bin[i] = value[i] > bins.low ? own : Histogram::spare_bin();
                }
                histogram.add(bin, weight);
                any = true;
            }
            return any;
        });
        total = warp_sum(total);
        if (lane_index() == 0) histogram.add({kRestBin}, {total});
        return spread_marks;
    }

    // One warp finds the bin in which the totals reach `need`. If they fall short, all is kept.
    template <bool kCounts>
    __device__ void find_bin(const Bins& bins, u64 need, float share) const {
        constexpr u32 kPerLane = kBins / kWarpSize;
        const auto amount = [](u64 total) { return kCounts ? u32(total) : total; };
        const u64* totals = histogram.shared.totals;
        const u32 lane = lane_index();
        u64 of_lane = 0;
#pragma unroll
        for (u32 i = 0; i < kPerLane; ++i) of_lane += totals[lane * kPerLane + i];
        u64 reached = warp_sum(of_lane);
        const u64 twice = kCounts ? 0 : reached - totals[kRestBin];
        reached -= twice, of_lane -= lane == kWarpSize - 1 ? twice : 0;
        u64 target = (need != 0 ? need : share_of(reached, share)) - 1;
        u32 bin = kRestBin;
        bool is_cut = true;
        if (target < amount(reached)) {
            const u32 group = locate(amount(of_lane), target);
            const u32 own_bin = group * kPerLane + lane;
            const u64 of_bin = lane < kPerLane ? totals[own_bin] - (own_bin == kRestBin ? twice : 0) : 0;
            const u32 member = locate(amount(of_bin), target);
            bin = group * kPerLane + member;
            is_cut = kCounts && target + 1 == amount(totals[bin]);
            if constexpr (kCounts) reached = warp_sum((lane < group ? of_lane : 0) + (lane <= member ? of_bin : 0));
        }
        const float edge = bins.least_of_first(bin + (lane == 0)), end = __shfl_sync(kFullWarp, edge, 1);
        if (lane == 0) {
            histogram.shared.result = {edge,           end, target + 1, u32(reached), u32(reached >> 32), is_cut,
                                       bin == kRestBin};
        }
    }

    // The least and the largest value of the bin that a round chose. Only its vectors stay marked.
    __device__ Range narrow(const RoundResult& result) {
        float least = infinity(), largest = -infinity();
        marks = part.filter(marks, [&](u32, const PackedRun& vec) {
            bool any = false;
#pragma unroll
            for (int i = 0; i < kVecLen; ++i) {
                const float value = vec[i];
                if (value >= result.least && value < result.end) {
                    least = fminf(least, value), largest = fmaxf(largest, value), any = true;
                }
            }
            return any;
        });
        const u64 keys =
            team.reduce_all(pair_of(key_of(largest), ~key_of(least)), [](u64 pair) { return warp_maxima(pair); });
        least = value_of(~u32(keys));
        return {least, least, value_of(keys >> 32)};
    }
};
