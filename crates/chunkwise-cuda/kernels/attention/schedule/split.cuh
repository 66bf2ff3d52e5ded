// Chooses how sequences are split over time. Every block of `plan.cu` makes the same choice, from the lengths alone, so
// no token's value can change another's bits through it.
#pragma once
#include "attention/schedule/layout.cuh"
#include "tile/block.cuh"

constexpr int kWarps = kThreads / kWarpSize;
// A candidate for splitting has more than half an SM's share of the work, so this many can exist.
constexpr int kMaxCandidates = 2 * kMaxSms;
// The estimates assume that the slowest head of a typical layer needs this many steps to forget.
constexpr u32 kTypicalMemory = 48;
// A split must be estimated to gain this factor. With less, it loses on heads that hardly decay: by 20% on an H100, for
// 48 heads and 8192 tokens.
constexpr float kMinGain = 1.15f;

// The sum of one value and the maximum of another over the block. All threads call it, and each call needs a struct of
// its own.
struct Reduction {
    u64 sums[kWarps];
    u32 maxima[kWarps];

    __device__ void run(u64& sum, u32& maximum) {
        sum = prefix_sum(sum), maximum = __reduce_max_sync(kFullWarp, maximum);
        if (lane_index() == kWarpSize - 1)
            sums[threadIdx.x / kWarpSize] = sum, maxima[threadIdx.x / kWarpSize] = maximum;
        __syncthreads();
        sum = 0;
#pragma unroll
        for (int warp = 0; warp < kWarps; ++warp) sum += sums[warp], maximum = larger(maximum, maxima[warp]);
    }
};

// Calls `use(sequence, span)` for this thread's share of the sequences that the call's chunked kernel takes.
template <class Use>
__device__ inline void for_each_sequence(const Problem& problem, Use use) {
#pragma unroll 1
    for (u32 n = threadIdx.x; n < problem.sequences.count; n += kThreads) {
        const Span span = problem.sequences.span(n);
        if (problem.takes(n, span.len)) use(n, span);
    }
}

// Divides `count` steps into `parts` runs, whose lengths differ by at most 1.
__device__ inline u32 start_of_part(u32 count, u32 parts, u32 part) {
    return part * (count / parts) + smaller(part, count % parts);
}

struct Candidate {
    u32 sequence;
    int token, len;

    __device__ u32 steps() const { return ceil_div<u32>(len, kStep); }

    // A task over its steps from `begin` to `end`.
    __device__ Task task(u32 begin, u32 end, int slot, u8 from, u8 to) const {
        return {sequence,        token, len, int(begin * kStep), smaller(int(end * kStep), len), slot, 0,
                Portion::kWhole, from,  to};
    }
};

// It lives in shared memory.
class Split {
public:
    // All threads call it, after `clear` and a barrier.
    __device__ void choose(const Params& params) {
        const Problem& problem = params.problem;
        // The sum has the steps in its lower bits, and the number of sequences, as far as it matters, in its upper
        // ones.
        u64 total = 0;
        u32 longest = 0, own = 0;
        for_each_sequence(problem, [&](u32, const Span& span) {
            total += steps_of(span), ++own, longest = larger(longest, steps_of(span));
        });
        total += u64(smaller(own, 2u)) << kCountShift;
        reductions_[0].run(total, longest);
        const u32 sequences = total >> kCountShift;
        total %= u64(1) << kCountShift;
        const float share = float(total) * params.streams / params.sm_count;
        if (longest <= larger<float>(share, params.costs.min_segment) + params.costs.overhead) return;
        const u32 threshold = larger(u32(share / 2) + 1, params.costs.min_segment);
        list_candidates(params, threshold);

        // Each thread tries one number of segments for the longest sequence, and one of pieces for a segment. A key has
        // the time in its upper bits, and the thread in the others.
        const u32 stride = ceil_div(params.sm_count, params.streams * (kThreads / 4));
        const u32 segment = ceil_div<u32>(longest, larger(threadIdx.x / 4 * stride, 1u)), pieces = 1 << threadIdx.x % 4;
        const bool allowed = segment >= threshold && segment >= pieces * params.costs.min_segment;
        const u32 key =
            allowed ? ~(__float_as_uint(estimate(params, share, sequences, segment, pieces)) / kThreads * kThreads +
                        threadIdx.x)
                    : 0;
        u32 best = key;
        reductions_[1].run(total, best);
        if (allowed && key == best) segment_ = segment, pieces_per_segment_ = pieces;
        __syncthreads();
    }

    __device__ void clear() { count_ = 0, segment_ = ~0u, pieces_per_segment_ = 1; }

    __device__ bool is_split(const Problem& problem, u32 sequence, const Span& span) const {
        return steps_of(span) > segment_ && !problem.states.is_padding(sequence);
    }

    __device__ u32 segments_of(const Candidate& candidate) const { return (candidate.steps() - 1) / segment_ + 1; }

    // Calls `use(candidate, its record, its number)` for each split sequence, and returns the number of pieces.
    template <class Use>
    __device__ u32 for_each(const Params& params, Use use) const {
        u32 slot = 0, number = 0;
#pragma unroll 1
        for (u32 i = 0; i < count_; ++i) {
            const int pieces = (segments_of(candidates_[i]) - 1) * pieces_per_segment_;
            if (pieces == 0) continue;
            const SplitSequence record = {candidates_[i].sequence, int(slot), pieces, int(params.slots - 1 - number)};
            use(candidates_[i], record, number++);
            slot += pieces;
        }
        return slot;
    }

    // For that many split sequences, with that many pieces in all.
    __device__ Ramp ramp_of_summaries(const Params& params, u32 sequences, u32 pieces) const {
        const u32 steps = ceil_div(segment_, pieces_per_segment_);
        const bool cuts = pieces > 0 && cuts_summaries(params, summary_tickets(params, sequences, pieces), steps);
        return {steps, cuts ? params.sm_count : 0};
    }

    // The task that computes the outputs of a segment.
    __device__ Task segment(const Problem& problem, const Candidate& of, const SplitSequence& record, u32 index) const {
        const u32 count = segments_of(of);
        const int slot = index == 0 ? record.start_slot : record.first_slot + index * pieces_per_segment_ - 1;
        return of.task(start_of_part(of.steps(), count, index), start_of_part(of.steps(), count, index + 1), slot,
                       index > 0 || problem.states.pooled ? Link::kSummary : Link::kSequence, Link::kSequence);
    }

    // The task that summarises a piece.
    __device__ Task piece(const Candidate& of, const SplitSequence& record, u32 index) const {
        const u32 count = segments_of(of), segment = index / pieces_per_segment_, part = index % pieces_per_segment_;
        const u32 first = start_of_part(of.steps(), count, segment);
        const u32 steps = start_of_part(of.steps(), count, segment + 1) - first;
        return of.task(first + start_of_part(steps, pieces_per_segment_, part),
                       first + start_of_part(steps, pieces_per_segment_, part + 1), record.first_slot + index,
                       index == 0 ? Link::kSequence : Link::kIdentity, Link::kSummary);
    }

private:
    static constexpr int kCountShift = 52;

    // Those that have work if no head has a shortcut.
    __device__ static u32 summary_tickets(const Params& params, u32 sequences, u32 pieces) {
        return sequences * params.streams + (pieces - sequences) * params.summary_streams;
    }

    // Whether summaries of that many steps are cut. A hand-off carries only the state, and so not a diagonal M.
    __device__ static bool cuts_summaries(const Params& params, u32 tickets, u32 steps) {
        return params.may_cut && params.problem.gates.beta.present() && tickets > params.sm_count &&
               steps >= params.costs.min_summary_cut;
    }

    // Lists the sequences of more than `threshold` steps, in their own order.
    __device__ void list_candidates(const Params& params, u32 threshold) {
        for_each_sequence(params.problem, [&](u32 n, const Span& span) {
            if (steps_of(span) <= threshold || params.problem.states.is_padding(n)) return;
            unordered_[atomicAdd(&count_, 1)] = {n, int(span.start), int(span.len)};
        });
        __syncthreads();
#pragma unroll 1
        for (u32 i = threadIdx.x; i < count_; i += kThreads) {
            u32 rank = 0;
#pragma unroll 1
            for (u32 other = 0; other < count_; ++other) rank += unordered_[other].sequence < unordered_[i].sequence;
            candidates_[rank] = unordered_[i];
        }
        __syncthreads();
    }

    // The time of the call in steps, with segments of at most `segment` steps. `share` is an SM's share of the outputs,
    // and `all` counts the sequences.
    __device__ float estimate(const Params& params, float share, u32 all, u32 segment, u32 pieces_per_segment) const {
        u32 pieces = 0, sequences = 0, chain = 0;
#pragma unroll 1
        for (u32 i = 0; i < count_; ++i) {
            const u32 own = (candidates_[i].steps() - 1) / segment * pieces_per_segment;
            pieces += own, sequences += own > 0, chain = larger(chain, own);
        }
        const Costs& costs = params.costs;
        const bool halves = costs.halves(u64(all + pieces / pieces_per_segment) * params.streams, params.sm_count);
        const float outputs = halves ? segment * costs.half : share > segment ? share + 1 : segment;
        if (pieces == 0) return outputs;
        if (pieces + sequences > params.slots) return __uint_as_float(0x7f000000);
        const u32 tickets = summary_tickets(params, sequences, pieces), steps = ceil_div(segment, pieces_per_segment);
        const float even = float(tickets) * steps / params.sm_count;
        float summaries =
            cuts_summaries(params, tickets, steps) ? even + 1 : ceil_div(tickets, params.sm_count) * steps;
        // The decays are not known here. This is the mean of a call with no shortcut and of a typical one, in which
        // shortcuts leave a third of the work.
        if (params.may_skip && !params.per_channel)
            summaries = (summaries + larger<float>(even / 3, smaller(steps, kTypicalMemory))) / 2;
        return kMinGain * (summaries * costs.summary + (chain - 1) * costs.link + outputs + costs.overhead);
    }

    Reduction reductions_[2];
    Candidate unordered_[kMaxCandidates], candidates_[kMaxCandidates];
    u32 count_;
    u32 segment_;  // the most steps in a segment
    u32 pieces_per_segment_;
};
