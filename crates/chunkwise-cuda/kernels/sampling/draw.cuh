// A draw by the inverse of the cumulative distribution, and top-p by rejection.
#pragma once
#include "sampling/cuts.cuh"
#include "sampling/weigher.cuh"

// Lane i has the weight of the block's warp i, and that of the row's part i. The parts of a `Shortlist` are its warps.
struct Sums {
    u64 of_warps, of_parts;
};

// One thread has the token and its logit.
struct Draw {
    i64 token = -1;
    float logit = 0;
};

// A row as its team holds it.
struct TeamRow {
    const Part& part;
    Team& team;
    float own_maximum;

    // With `kCuts`.
    __device__ Sums sums(const Weigher& weigher) const {
        const u32 marks = weigher.may_weigh(own_maximum) ? part.mark_from(weigher.least) : 0;
        const u64 own = part.sum_marked(marks, [&](const PackedRun& vec) { return weigher.weight(vec); });
        const u64 of_warps = team.across_warps(warp_sum(own)), sum = warp_sum(of_warps);
        team.send_sum(sum);
        return {of_warps, team.receive_sums(sum)};
    }

    __device__ u32 largest(u32 key) const {
        return team.reduce_all(key, [](u64 x) { return u64(warp_max(x)); });
    }

    // The block that holds the target narrows it down: to a warp's vectors, and so on to one token. Without `kCuts` it
    // finds the `sums` itself.
    __device__ Draw draw(const Weigher& weigher, Sums sums, u64 random) const {
        // One rolled loop serves every level, because with a single row most of the time is instruction fetch.
        Run run = part.all;
        u64 target = 0;
        u32 vec;
#pragma unroll 1
        for (bool whole_part = true;; whole_part = false) {
            const bool by_warps = whole_part || run.end - run.begin > kWarpSize;
            if (!by_warps && threadIdx.x >= kWarpSize) return {};
            u64 weights = sums.of_warps;
            if (!kCuts || !whole_part) {
                weights = 0;
                if (!whole_part || weigher.may_weigh(own_maximum)) {
                    part.for_each<1>(run.of_warp(threadIdx.x / kWarpSize), [&](u32, const PackedRun& vec) {
                        if (weigher.may_weigh(Part::maximum(vec))) weights += weigher.weight(vec);
                    });
                }
                if (by_warps) weights = team.across_warps(warp_sum(weights));
            }
            if (whole_part) {
                if constexpr (!kCuts) {
                    const u64 sum = warp_sum(weights);
                    if (!team.send_sum(sum)) return {};
                    sums.of_parts = team.receive_sums(sum);
                    if (sum == 0) return {};
                }
                target = __umul64hi(random, warp_sum(sums.of_parts));
                if (locate(sums.of_parts, target) != part.rank) return {};
            }
            const u32 found = locate(weights, target);
            vec = run.begin + found;
            if (!by_warps) break;
            run = run.of_warp(found);
        }
        const i64 token = part.token(vec, threadIdx.x);
        const float logit = threadIdx.x < kVecLen && part.in_row(token) ? part.at(vec, threadIdx.x) : -infinity();
        return {locate(weigher.weight(logit), target) == threadIdx.x ? token : -1, logit};
    }
};

// Gives one thread the token, and the others -1. `Row` is a `TeamRow` or a `Shortlist`.
//
// Top-p keeps a token if all larger ones together weigh less than `top_p` of the total. So one sum accepts or rejects a
// drawn token, with no search for the cut. A rejected token rules out all that are no larger, and the next attempt
// draws from the rest, whose sums the test has just computed. Each kept token has the same weight in every attempt, so
// the result has exactly the truncated distribution.
//
// `random` lies in shared memory, where `renew(attempt)` puts the next number.
template <class Row, class Renew>
__device__ i64 draw_within_top_p(const Row& row, Weigher weigher, float top_k_cut, float top_p, const u64& random,
                                 Renew renew) {
    const float min_p = weigher.min_p, least = larger(weigher.least, top_k_cut);
    // Top-p applies before min-p. So with both, the first iteration only computes the total weight without min-p.
    bool draws = top_p == 1.0f || min_p == 0.0f;
    weigher.min_p = draws ? min_p : 0, weigher.least = draws ? least : top_k_cut;
    u64 need = 0, dropped = 0;
    Draw drawn;
#pragma unroll 1
    for (u32 attempts = 0;; draws = true) {
        const Sums sums = row.sums(weigher);
        const u64 total = warp_sum(sums.of_parts);
        if (attempts > 0 && total < need) return drawn.token;
        if (need == 0) need = share_of(total, top_p), dropped = total - need;
        if (!draws) {
            weigher.min_p = min_p, weigher.least = least;
            continue;
        }
        drawn = row.draw(weigher, sums, random);
        if (top_p == 1.0f) return drawn.token;
        const float logit = value_of(row.largest(drawn.token >= 0 ? key_of(drawn.logit) : 0));
        // In a peaked row the token's own weight is often enough to accept it.
        if (weigher.weight(logit) > dropped) return drawn.token;
        weigher.least = next_above(logit);
        renew(++attempts);
    }
}
