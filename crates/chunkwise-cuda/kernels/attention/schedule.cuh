// Which chunks a block of a persistent kernel works on. It is decided on the device, so that a
// graph can be replayed with other offsets.
//
// A stream is a slice of one value head's columns. Streams that read the same q and k go to a team
// of neighbouring blocks, which keep pace and so share those reads through L2. A unit is one
// team's streams over one sequence.
//
// With more units than teams, the chunks of all units are laid end to end and each team takes an
// equal run, no shorter than the longest unit. So a unit is cut at most once, and its f32 state is
// handed over at the cut, which changes no bit. A team takes its units last to first: the part that
// it hands on is then done long before the next team, which takes the rest last, asks for it.
#pragma once
#include "attention/problem.cuh"
#include "config.cuh"

// Its twin is in `src/attention/division.rs`.
struct Division {
    u32 slices;     // streams per value head
    u32 team_size;  // blocks
    u32 units;      // per sequence
    bool cuts;      // whether there are more units than teams
};

// Where a chunk's state comes from, or goes to.
enum class Link : u8 { kRegisters, kSequence, kOtherBlock };

// What the work on a chunk depends on, in one load.
struct alignas(8) Extent {
    u8 inputs;   // tokens that count
    u8 outputs;  // tokens whose output is stored: more than `inputs` in a pool's padding
    Link from, to;
    bool exists;  // false after the block's last chunk
};

struct alignas(16) Chunk {
    int row, token, head, key_head;
    Extent extent;
    int column;
    i64 sequence;
    GateConstants gate;
};

// A place in a block's run of chunks. It lives in shared memory, and one thread moves it.
class Cursor {
public:
    // Goes to the run's first chunk. A whole warp calls this, with `acts` true in one thread.
    __device__ void start(const Problem& problem, const Division& division, bool acts) {
        const u32 team = blockIdx.x / division.team_size;
        const Run run = division.cuts ? find_run(problem, division, team) : Run{team / division.units, 0, 0, 1};
        if (!acts) return;
        unit_.extent.exists = run.begin < run.end;
        if (!unit_.extent.exists) return;
        i64 position = run.position;
        for (i64 n = run.sequence;; ++n) {
            enter_sequence(problem, n);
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
    }

    __device__ void skip(const Problem& problem, const Division& division, int count) {
        index_ += count;
#pragma unroll 1
        while (unit_.extent.exists && index_ >= stop_) {
            unit_.extent.exists = before_ > 0;
            if (!unit_.extent.exists) return;
            if (number_ == 0) {
                enter_sequence(problem, unit_.sequence - 1);
                number_ = division.units;
            }
            --number_;
            before_ -= chunks_;
            enter_unit(problem, division);
            index_ += first_ - stop_;
            stop_ = chunks_;
        }
    }

    __device__ Chunk chunk() const {
        if (!unit_.extent.exists) return {};
        Chunk chunk = unit_;
        const int done = index_ * kChunkLen;
        chunk.token += done;
        chunk.extent.inputs = u8(clamped(inputs_ - done, 0, kChunkLen));
        chunk.extent.outputs = u8(clamped(outputs_ - done, 0, kChunkLen));
        chunk.extent.from = index_ == 0 ? Link::kSequence : index_ == first_ ? Link::kOtherBlock : Link::kRegisters;
        chunk.extent.to = index_ + 1 == chunks_ ? Link::kSequence : index_ + 1 == stop_ ? Link::kOtherBlock : Link::kRegisters;
        return chunk;
    }

private:
    // A team's chunks, and a sequence at or before the one that holds the last of them.
    struct Run {
        i64 sequence;
        i64 position;  // of that sequence's first chunk
        i64 begin, end;
    };

    // An empty sequence has one chunk too, which passes its state through.
    __device__ static int chunks_of(const Span& span) { return larger(ceil_div<u32>(u32(span.len), kChunkLen), 1u); }

    __device__ static Run find_run(const Problem& problem, const Division& division, u32 team) {
        // Each lane counts the chunks of an equal share of the sequences.
        const Sequences& sequences = problem.sequences;
        const int lane = threadIdx.x % kWarpSize;
        const i64 per_lane = ceil_div<i64>(sequences.count, kWarpSize);
        i64 own = 0;
        int longest = 0;
#pragma unroll 1
        for (i64 n = lane * per_lane; n < smaller((lane + 1) * per_lane, sequences.count); ++n) {
            const int chunks = chunks_of(sequences.span(n));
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

    __device__ void enter_sequence(const Problem& problem, i64 sequence) {
        const Span span = problem.sequences.span(sequence);
        unit_.sequence = sequence;
        unit_.row = int(span.row);
        unit_.token = int(span.start);
        outputs_ = problem.out.present() ? int(span.len) : 0;
        inputs_ = problem.states.is_padding(sequence) ? 0 : int(span.len);
        chunks_ = chunks_of(span);
    }

    __device__ void enter_unit(const Problem& problem, const Division& division) {
        const u32 stream = number_ * division.team_size + blockIdx.x % division.team_size;
        const u32 head = stream / division.slices;
        unit_.head = head;
        unit_.key_head = head / u32(problem.group);
        unit_.column = stream % division.slices * kSliceColumns;
        unit_.gate = problem.gates.constants(head, 0);
        first_ = before_ < 0 ? int(-before_) : 0;
    }

    Chunk unit_;  // the unit's first chunk, but for its extent
    int inputs_, outputs_;  // of the whole unit
    i64 before_;        // chunks of the run that precede this unit; negative where the run starts inside it
    u32 number_;        // of the unit within its sequence
    int chunks_;        // of the unit
    int first_, stop_;  // those of them that are in the run
    int index_;
};
