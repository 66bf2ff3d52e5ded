// The scheduler of the persistent kernels: which chunks each block works on. It runs on the device, so that a CUDA
// graph can be replayed with other offsets.
//
// A "stream" is a slice of one value head's columns. Streams that read the same q and k go to a "team" of neighbouring
// blocks, which run at the same pace and so share those reads through L2. A "unit" is one team's streams over one
// segment, which is a whole sequence unless the call is split.
//
// With more units than teams, the work is divided as in stream-K: the chunks of all units are concatenated, and each
// team takes an equal run of them, no shorter than the longest unit. So a unit is cut at most once. At the cut its f32
// state is handed off to the next team through global memory, which changes no bit. A team runs its units from last to
// first. So it finishes the part that it hands off long before the next team needs that state, for the unit that it
// runs last.
//
// Where a pool asks for a state from inside a chunk, a checkpoint pass runs first: a shortened copy of that chunk,
// which has no output and after which the state is restored. So such stores change no bit of the output.
#pragma once
#include "attention/common/problem.cuh"
#include "config.cuh"

// Its host mirror is in `src/attention/division.rs`.
struct Division {
    u32 slices;     // streams per value head
    u32 team_size;  // blocks
    u32 units;      // per segment
    bool cuts;      // whether there are more units than teams
};

// Where the state comes from before a chunk, or goes to after it: `kRegisters` if it stays in registers, or else a bit
// set of the other values.
struct Link {
    static constexpr u8 kRegisters = 0, kSequence = 1, kOtherBlock = 2, kCheckpoint = 4;
};

// The fields that decide a chunk's control flow, packed so that one load reads them.
struct alignas(8) Extent {
    u8 inputs;    // tokens that count
    u8 outputs;   // tokens whose output is stored: more than `inputs` in a pool's padding
    u8 from, to;  // each a `Link`
    bool exists;  // false after the block's last chunk
};

struct alignas(16) Chunk {
    int row, token, head, key_head;
    Extent extent;
    int column;
    int next_store;  // the tokens of the segment that come before the next store
    i64 segment;
    GateConstants gate;
};

// A position in a block's run of chunks. One thread advances it in shared memory, or each lane advances its own copy.
class Cursor {
public:
    // Goes to the run's first chunk. A whole warp calls this, with `is_elected` true in one thread.
    __device__ void start(const Problem& problem, const Division& division, bool is_elected) {
        const u32 team = blockIdx.x / division.team_size;
        const Run run = division.cuts ? find_run(problem, division, team) : Run{team / division.units, 0, 0, 1};
        if (!is_elected) return;
        unit_.extent.exists = run.begin < run.end;
        if (!unit_.extent.exists) return;
        i64 position = run.position;
        for (i64 n = run.segment;; ++n) {
            enter_segment(problem, n);
            if (position + i64(chunks_) * division.units >= run.end) break;
            position += i64(chunks_) * division.units;
        }
        if (division.cuts) {
            number_ = u32(u64(run.end - 1 - position) / chunks_);
            position += i64(number_) * chunks_;
            before_ = position - run.begin;
            stop_ = int(run.end - position);
        } else {
            number_ = team % division.units;
            before_ = 0;
            stop_ = chunks_;
        }
        enter_unit(problem, division);
        index_ = first_;
        find_tokens(problem);
    }

    __device__ void skip(const Problem& problem, const Division& division, int count) {
        index_ += count;
#pragma unroll 1
        while (unit_.extent.exists && index_ >= stop_) {
            unit_.extent.exists = before_ > 0;
            if (!unit_.extent.exists) return;
            if (number_ == 0) {
                enter_segment(problem, unit_.segment - 1);
                number_ = division.units;
            }
            --number_;
            before_ -= chunks_;
            enter_unit(problem, division);
            index_ += first_ - stop_;
            stop_ = chunks_;
        }
        if (unit_.extent.exists) find_tokens(problem);
    }

    __device__ Chunk chunk() const {
        if (!unit_.extent.exists) return {};
        Chunk chunk = unit_;
        chunk.token += begin_;
        chunk.extent.inputs = u8(clamped(inputs_, begin_, end_) - begin_);
        chunk.extent.outputs = checkpoint_ ? 0 : u8(clamped(outputs_, begin_, end_) - begin_);
        chunk.extent.from = checkpoint_ | (index_ == 0 ? Link::kSequence : index_ == first_ ? Link::kOtherBlock : 0);
        const bool stores = end_ >= unit_.next_store, hands_off = index_ + 1 == stop_ && stop_ < chunks_;
        chunk.extent.to = checkpoint_ | (stores ? Link::kSequence : 0) | (hands_off ? Link::kOtherBlock : 0);
        return chunk;
    }

private:
    // A team's run of chunks, and a segment from which to search forwards for the last of them.
    struct Run {
        i64 segment;
        i64 position;  // of that segment's first chunk
        i64 begin, end;
    };

    // An empty sequence has one chunk too, which copies its state through. Each store from inside a chunk adds a
    // checkpoint pass. Several stores after the same token are each counted, and the surplus becomes empty chunks at
    // the end.
    __device__ static int chunks_of(const States<4>& states, const Segment& segment) {
        const i64 len = segment.span.len;
        int chunks = larger(ceil_div<u32>(u32(len), kChunkLen), 1u);
#pragma unroll 1
        for (i64 store = 0; states.after.present() && store < states.stores; ++store) {
            const i64 after = states.store_after(segment.sequence, store, len);
            chunks += after < len && (after == 0 || after % kChunkLen != 0);
        }
        return chunks;
    }

    __device__ static Run find_run(const Problem& problem, const Division& division, u32 team) {
        // Each lane counts the chunks of an equal share of the segments.
        const int lane = threadIdx.x % kWarpSize;
        const i64 count = problem.segment_count(), per_lane = ceil_div<i64>(count, kWarpSize);
        i64 own = 0;
        int longest = 0;
#pragma unroll 1
        for (i64 n = lane * per_lane; n < smaller((lane + 1) * per_lane, count); ++n) {
            const int chunks = chunks_of(problem.states, problem.segment(n));
            own += i64(chunks) * division.units;
            longest = larger(longest, chunks);
        }
        i64 through = own;
#pragma unroll 1
        for (int step = 1; step < kWarpSize; step *= 2) {
            const i64 earlier = __shfl_up_sync(kFullWarp, through, step);
            if (lane >= step) through += earlier;
            longest = larger(longest, __shfl_xor_sync(kFullWarp, longest, step));
        }
        const i64 total = __shfl_sync(kFullWarp, through, kWarpSize - 1);
        const i64 share = larger<i64>(ceil_div<u64>(total, gridDim.x / division.team_size), longest);
        const i64 begin = team * share, end = smaller(begin + share, total);
        const int owner = __popc(__ballot_sync(kFullWarp, through < end));
        return {owner * per_lane, __shfl_sync(kFullWarp, through - own, owner), begin, end};
    }

    __device__ void enter_segment(const Problem& problem, i64 index) {
        const Segment segment = problem.segment(index);
        unit_.segment = index;
        unit_.row = int(segment.span.row);
        unit_.token = int(segment.span.start);
        first_column_ = segment.first_column;
        len_ = int(segment.span.len);
        outputs_ = problem.out.present() ? len_ : 0;
        inputs_ = problem.states.is_padding(segment.sequence) ? 0 : len_;
        chunks_ = chunks_of(problem.states, segment);
    }

    __device__ void enter_unit(const Problem& problem, const Division& division) {
        const u32 stream = number_ * division.team_size + blockIdx.x % division.team_size;
        const u32 head = stream / division.slices;
        unit_.head = head;
        unit_.key_head = head / u32(problem.group);
        unit_.column = first_column_ + stream % division.slices * kSliceColumns;
        unit_.gate = problem.gates.constants(head, 0);
        first_ = before_ < 0 ? int(-before_) : 0;
        unit_.next_store = problem.states.after.present() ? -1 : len_;
        walked_ = end_ = checkpoint_ = 0;
    }

    __device__ void find_tokens(const Problem& problem) {
        const States<4>& states = problem.states;
        if (!states.after.present()) {
            begin_ = index_ * kChunkLen;
            end_ = begin_ + kChunkLen;
            return;
        }
        // A call with `after` is never split, so a segment is a whole sequence.
#pragma unroll 1
        for (; walked_ <= index_; ++walked_) {
            if (const int last = unit_.next_store; end_ >= last) {
                int next = len_;
#pragma unroll 1
                for (i64 store = 0; store < states.stores; ++store) {
                    const int after = int(states.store_after(problem.sequence_of(unit_.segment), store, len_));
                    if (after > last) next = smaller(next, after);
                }
                unit_.next_store = next;
            }
            if (!checkpoint_) begin_ = end_;
            const int whole = smaller(begin_ + kChunkLen, len_);
            end_ = smaller(whole, unit_.next_store);
            checkpoint_ = end_ < whole ? Link::kCheckpoint : 0;
        }
    }

    Chunk unit_;            // the unit's first chunk, except for its extent
    int inputs_, outputs_;  // of the whole unit
    i64 before_;            // chunks of the run that precede this unit; negative where the run starts inside it
    u32 number_;            // of the unit within its segment
    int chunks_;            // of the unit
    int first_, stop_;      // those of them that are in the run
    int index_;
    int len_, first_column_;  // of the segment
    int begin_, end_;         // the chunk's place in the segment
    int walked_;              // the chunks already located, in a call that may have checkpoint passes
    u8 checkpoint_;           // `Link::kCheckpoint` or 0
};
