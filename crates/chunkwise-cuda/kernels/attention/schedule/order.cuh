// Lists the tasks that compute outputs: the longest first, with the heads of the cut ones in front, and their tails
// among the others by length. It is a counting sort into buckets of similar lengths. The order within a bucket may
// differ from run to run, which changes no bit.
#pragma once
#include "attention/schedule/split.cuh"

// It lives in shared memory. One block runs it.
class Order {
public:
    // All threads call it, before a barrier.
    __device__ void clear() {
        if (threadIdx.x < kBuckets) tasks_[threadIdx.x] = tails_[threadIdx.x] = longest_[threadIdx.x] = 0;
    }

    __device__ void list(const Params& params, const Split& split) {
        u32 cuts = 0;
#pragma unroll 1
        for (int pass = 0; pass < 2; ++pass) {
            for_each_task(params, split, [&](Task task) {
                const u32 bucket = bucket_of(task.steps()), rank = atomicAdd(&tasks_[bucket], 1);
                if (pass == 0) return void(atomicMax(&longest_[bucket], task.steps()));
                if (rank >= cuts) return void(params.tasks[rank + tails_[bucket]] = task);
                task.cut = u16(rank), task.portion = Portion::kHead;
                params.tasks[rank] = task;
                task.portion = Portion::kTail;
                params.tasks[tail_places_[rank]] = task;
            });
            if (pass == 1) return;
            __syncthreads();
            if (threadIdx.x < kWarpSize) find_places(params);
            __syncthreads();
            cuts = cuts_;
        }
    }

private:
    // Four for each power of two, numbered from the longest tasks on.
    static constexpr int kBuckets = 4 * kWarpSize;
    static_assert(kBuckets <= kThreads);

    __device__ static u32 bucket_of(u32 steps) {
        return kBuckets - 1 - ((__float_as_uint(float(steps + 1)) - __float_as_uint(1.0f)) >> 21);
    }

    template <class Use>
    __device__ static void for_each_task(const Params& params, const Split& split, Use use) {
        const Problem& problem = params.problem;
        for_each_sequence(problem, [&](u32 n, const Span& span) {
            if (!split.is_split(problem, n, span)) use(Task::of(problem, n, span));
        });
        split.for_each(params, [&](const Candidate& candidate, const SplitSequence& record, u32) {
#pragma unroll 1
            for (u32 i = threadIdx.x; i < split.segments_of(candidate); i += kThreads)
                use(split.segment(problem, candidate, record, i));
        });
    }

    // Replaces each bucket's count by the sum of the earlier ones, and returns the sum of all. One warp runs it.
    __device__ static u32 accumulate(u32 (&counts)[kBuckets + 1]) {
        u32* own = counts + 4 * lane_index();
        const u32 sum = own[0] + own[1] + own[2] + own[3], through = prefix_sum(sum);
        u32 before = through - sum;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 count = own[i];
            own[i] = before, before += count;
        }
        if (lane_index() == kWarpSize - 1) counts[kBuckets] = through;
        __syncwarp();
        return counts[kBuckets];
    }

    // Chooses the ramp, and finds where the buckets and the tails go. One warp runs it.
    __device__ void find_places(const Params& params) {
        const u32 count = accumulate(tasks_), tickets = count * params.streams, lane = lane_index();
        const bool all_fit = tickets <= params.sm_count;
        Ramp ramp = {0, smaller(tickets, params.sm_count)};
        u32 cuts = ceil_div(ramp.tickets, params.streams);
        // The tails must even out the first tasks that are not cut, so the ramp is as high as those are long.
        const u32 first_whole = smaller(cuts, count - 1);
#pragma unroll 1
        for (u32 bucket = lane; bucket < kBuckets; bucket += kWarpSize) {
            if (tasks_[bucket] <= first_whole && first_whole < tasks_[bucket + 1]) ramp.height = longest_[bucket];
        }
        ramp.height = __reduce_max_sync(kFullWarp, ramp.height);
        const Costs& costs = params.costs;
        const bool pays = all_fit ? tickets >= costs.spare_tickets && ramp.height >= costs.min_spare_cut
                                  : ramp.height >= costs.min_cut;
        if (!params.may_cut || !pays) cuts = 0;
#pragma unroll 1
        for (u32 cut = lane; cut < cuts; cut += kWarpSize) {
            const u32 bucket = bucket_of(ramp.tail(cut * params.streams + params.streams / 2));
            atomicAdd(&tails_[bucket], 1);
            tail_places_[cut] = tasks_[bucket + 1] + cut;
        }
        __syncwarp();
        accumulate(tails_);
        if (lane > 0) return;
        cuts_ = cuts;
        params.lists->outputs = {count + cuts, cuts > 0 || !all_fit, costs.halves(tickets, params.sm_count), ramp, 0};
    }

    u32 tasks_[kBuckets + 1];  // counts, and then the next rank in each bucket
    u32 tails_[kBuckets + 1];  // counts, and then those in earlier buckets
    u32 longest_[kBuckets];
    u32 tail_places_[kMaxSms];
    u32 cuts_;
};
