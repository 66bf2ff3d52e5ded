// The scheduler of a persistent kernel's block: it draws tickets, and walks through their chunks. `tasks.cuh` explains
// the tickets.
//
// Where a pool asks for a state from inside a chunk, a checkpoint pass runs first: a shortened copy of that chunk,
// which has no output and after which the state is restored. So such stores change no bit of the output.
#pragma once
#include "attention/common/tasks.cuh"
#include "config.cuh"
#include "ptx/barrier.cuh"
#include "tile/block.cuh"

// The fields that decide a chunk's control flow, packed so that one load reads them.
struct alignas(8) Extent {
    u8 inputs;     // tokens that count
    u8 outputs;    // tokens whose output is stored: more than `inputs` in a pool's padding
    u8 from, to;   // each a `Link`
    bool exists;   // false after the block's last chunk
    bool is_half;  // whether the block has only kSliceColumns / 2 columns
};

// The fields that differ between the chunks of a ticket.
struct alignas(16) Progress {
    int token;
    int stop;  // the tokens of the sequence up to the chunk's end
    Extent extent;
};

struct Chunk : Progress {
    int row, head, key_head, column;
    GateConstants gate;
    u32 sequence;
    int len;       // of the sequence
    int slot;      // of `Schedule::summaries`
    u32 hand_off;  // the index into `Schedule::handed`
};
static_assert(sizeof(Chunk) == 64);

// It lives in shared memory. kProducers warps take the block's chunks from it round-robin.
// Where kBlocks neighbouring blocks share a ticket, each walks through it itself, and there must be no
// `Schedule::list`. kFirstLegPercent is the first leg's share of a relay's tokens, or 0 if the kernel runs no relays.
template <int kProducers, int kBlocks = 1, int kFirstLegPercent = 0>
class Scheduler {
public:
    // One thread calls this, before a barrier of the block.
    __device__ void init() {
        if constexpr (kProducers > 1) {
            for (ptx::Mbarrier& turn : turns_) ptx::mbarrier_init(turn, 1);
            ptx::mbarrier_arrive(turns_[0]);
        }
        draws_ = 0, chunk_.stop = end_ = plain_end_ = 0, chunk_.extent = {0, 0, 0, 0, true};
    }

    // Writes the block's chunk number `turn * kProducers + producer`. A whole warp calls it, and its first lane does
    // the work. The wait and the loop of draws are the whole warp's, or the compiler would stop treating it as
    // converged.
    __device__ void next(const Problem& problem, const Schedule& schedule, int producer, u32 turn, Chunk& chunk) {
        if constexpr (kProducers > 1) ptx::mbarrier_wait(turns_[producer], turn % 2);
        // The usual case is a whole chunk after another, with nothing due at its end. Then a lane copies each vector.
        const u32 lane = lane_index();
        const bool is_usual = chunk_.stop + kChunkLen < plain_end_;
        Vec128 words = reinterpret_cast<Vec128*>(&chunk_)[lane % 4];
        __syncwarp();
        if (is_usual) {
            if (lane == 0) {
                words.at[0] += kChunkLen, words.at[1] += kChunkLen;
                words.at[2] &= 0xffff;  // `from` and `to`
                reinterpret_cast<Vec128&>(chunk_) = words;
            }
            if (lane < 4) reinterpret_cast<Vec128*>(&chunk)[lane] = words;
        } else {
            const Extent last = chunk_.extent;
            const bool draws = last.exists && !(last.to & Link::kCheckpoint) && chunk_.stop == end_;
            __syncwarp();
            const bool exists = draws ? draw(problem, schedule) : last.exists;
            if (is_first_lane()) {
                if (exists) {
                    advance(problem, draws, last.to & Link::kCheckpoint);
                } else {
                    chunk_.extent = {};
                }
                chunk = chunk_;
            }
        }
        __syncwarp();
        if (kProducers > 1 && is_first_lane())
            ptx::mbarrier_arrive(turns_[producer + 1 == kProducers ? 0 : producer + 1]);
    }

private:
    enum class Drawn : u32 { kNone, kEmpty, kWork };

    static constexpr int kNever = 0x7fffffff;
    static constexpr bool kMayRelay = kFirstLegPercent > 0;

    __device__ static bool is_first_lane() { return lane_index() == 0; }

    // Goes to a new ticket's first chunk, or to the same chunk again after a checkpoint pass, or else to the next one.
    __device__ void advance(const Problem& problem, bool is_first, bool repeats) {
        const int begin = is_first ? begin_ : repeats ? chunk_.token - first_token_ : chunk_.stop;
        const u8 from = is_first ? from_ : Link::kRegisters;
        // The stores up to this token have been made.
        const int stored = !is_first ? chunk_.stop : begin_ == 0 ? -1 : begin_;
        if (__builtin_expect(stored >= next_store_, false)) find_next_store(problem.states, stored);
        const int whole = smaller(begin + kChunkLen, end_), stop = smaller(whole, next_store_);
        const u8 checkpoint = stop < whole ? Link::kCheckpoint : 0, tokens = u8(stop - begin);
        const u8 to = (stop == next_store_ ? Link::kSequence : 0) | (stop == end_ ? to_ : 0);
        chunk_.token = first_token_ + begin;
        chunk_.stop = stop;
        const bool leads_in = kMayRelay && begin < first_output_;
        plain_end_ = to | checkpoint ? 0 : leads_in ? first_output_ : smaller(end_, next_store_);
        chunk_.extent = {is_padding_ ? u8(0) : tokens,
                         checkpoint || leads_in || !problem.out.present() ? u8(0) : tokens,
                         u8(from | checkpoint),
                         u8(to | checkpoint),
                         true,
                         is_half_};
    }

    __device__ void find_next_store(const States<4>& states, int stored) {
        int next = chunk_.len;
#pragma unroll 1
        for (i64 store = 0; store < states.stores; ++store) {
            const int after = int(states.store_after(chunk_.sequence, store, chunk_.len));
            if (after > stored) next = smaller(next, after);
        }
        next_store_ = next;
    }

    // Draws tickets until one has work, and enters it. Returns false when none is left.
    __device__ bool draw(const Problem& problem, const Schedule& schedule) {
        Drawn drawn = Drawn::kEmpty;
#pragma unroll 1
        while (drawn == Drawn::kEmpty) {
            if (is_first_lane()) drawn = draw_once(problem, schedule);
            drawn = Drawn(__shfl_sync(kFullWarp, u32(drawn), 0));
        }
        return drawn == Drawn::kWork;
    }

    __device__ Drawn draw_once(const Problem& problem, const Schedule& schedule) {
        const u32 heads = schedule.value_heads.value;
        u32 ticket = blockIdx.x / kBlocks, tasks = u32(problem.sequences.count), cuts = 0, slice;
        bool is_drawn = false, halves = schedule.halves;
        if (schedule.list) {
            // The draw does not wait to learn whether it is needed.
            const u32 number = atomicAdd(&schedule.list->counter, 1);
            tasks = schedule.list->count, is_drawn = schedule.list->is_drawn, halves = schedule.list->halves;
            if (schedule.skipped) cuts = schedule.list->ramp.tickets;
            if (is_drawn) ticket = number;
        }
        const bool is_second_leg = kMayRelay && (ticket & schedule.relays);
        if constexpr (kMayRelay) ticket >>= schedule.relays;
        is_half_ = halves || schedule.state_columns <= kSliceColumns / 2;
        chunk_.column = (ticket & halves) * (kSliceColumns / 2), ticket >>= halves;
        const u32 tickets = tasks * heads * schedule.state_slices;
        if ((draws_++ > 0 && !is_drawn) || ticket >= tickets + cuts) return Drawn::kNone;
        // The tails of summaries are not listed. They follow the last ticket, in the order of their heads.
        Portion portion = ticket < cuts ? Portion::kHead : Portion::kWhole;
        if (ticket >= tickets) portion = Portion::kTail, ticket -= tickets;
        chunk_.hand_off = ticket;
        if (schedule.skipped) {
            // The slices of M come last, since many turn out to have no work.
            slice = ticket / (tasks * heads), ticket %= tasks * heads;
        } else {
            slice = schedule.slices.split_off(ticket);
        }
        const u32 head = schedule.value_heads.split_off(ticket);
        // Pieces are taken backwards, because the first one has no M.
        if (schedule.skipped) ticket = tasks - 1 - ticket;
        if (!enter(problem, schedule, ticket, head, slice, portion)) return Drawn::kEmpty;
        return !kMayRelay || keep_leg(problem.states, schedule.relays, is_second_leg) ? Drawn::kWork : Drawn::kEmpty;
    }

    // Reduces a whole sequence to this block's leg of it, and returns whether that has any work.
    __device__ bool keep_leg(const States<4>& states, bool relays, bool is_second) {
        const int cut = ceil_div<u64>(u64(end_ / kChunkLen) * kFirstLegPercent, 100) * kChunkLen;
        first_output_ = 0;
        if (!relays || cut == 0 || cut == end_) return !is_second;
        // The second leg could overwrite a pool's state before the first has read it.
        if (states.pooled && states.named_start(chunk_.sequence) != kNoSlot) return !is_second;
        (is_second ? first_output_ : end_) = cut;
        return true;
    }

    // Returns whether that stream of task `index` has any work.
    __device__ bool enter(const Problem& problem, const Schedule& schedule, u32 index, u32 head, u32 slice,
                          Portion portion) {
        const u32 heads = schedule.value_heads.value;
        const int skipped = schedule.skipped ? schedule.skipped[index * heads + head] : kExact;
        Task task = schedule.list ? schedule.tasks[index] : Task::of(problem, index, problem.sequences.span(index));
        chunk_.gate = problem.gates.constants(head, 0);
        if (!schedule.list && !problem.takes(index, task.len)) return false;
        if (slice >= schedule.slices.value && (skipped != kExact || task.from != Link::kIdentity)) return false;
        if (!schedule.skipped)
            portion = task.portion, chunk_.hand_off = (task.cut * heads + head) * schedule.slices.value + slice;
        if (skipped != kExact) {
            if (portion == Portion::kTail) return false;
            task.begin += skipped, task.from = Link::kIdentity;
        } else if (portion != Portion::kWhole) {
            const u32 steps = task.steps(), tail = smaller(schedule.list->ramp.tail(chunk_.hand_off), steps - 1);
            const int cut = task.begin + int(steps - tail) * kStep;
            if (portion == Portion::kTail) {
                if (tail == 0) return false;
                task.begin = cut, task.from = Link::kOtherBlock;
            } else if (tail > 0) {
                task.end = cut, task.to = Link::kOtherBlock;
            }
        }
        chunk_.row = problem.sequences.packed() ? 0 : task.sequence;
        chunk_.head = head, chunk_.key_head = schedule.group.quotient(head);
        chunk_.column += slice * kSliceColumns;
        chunk_.sequence = task.sequence, chunk_.len = task.len, chunk_.slot = task.slot;
        first_token_ = task.token, begin_ = task.begin, end_ = task.end;
        next_store_ = schedule.skipped ? kNever : problem.states.after.present() ? -1 : task.len;
        from_ = task.from, to_ = task.to & ~Link::kSequence, is_padding_ = task.is_padding;
        return true;
    }

    Chunk chunk_;                      // the latest
    ptx::Mbarrier turns_[kProducers];  // each producer -> the next one: the scheduler is free
    int first_token_;                  // of the sequence
    int begin_, end_;                  // of the ticket, within the sequence
    int next_store_;                   // after how many of the sequence's tokens the caller's next store is due
    int plain_end_;                    // the earlier of those two ends, or 0 if the latest chunk reached one
    int first_output_;                 // of the ticket, within the sequence
    u32 draws_;
    u8 from_, to_;  // the ticket's links
    bool is_padding_, is_half_;
};
