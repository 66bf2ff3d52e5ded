// Splitting long sequences over time, where there are too few heads to fill the GPU.
//
// A segment maps its starting state by S -> M S + N. N is its final state when it starts from zeros, and M is its final
// state when it starts from the identity with v = 0. So a chunked kernel computes both as one state with K more
// columns, the summary [N | M], for all segments in parallel. A call is four launches:
//
//   1. `plan.cu` lists the segments. It runs on the device, so that a graph can be replayed with other offsets.
//   2. The chunked kernel, with no output, summarises each segment that has a successor, a slice of
//      the columns at a time. A sequence's first segment starts from the true state, and needs no M.
//   3. `link.cu` goes through each sequence's summaries, and puts each segment's start in place of its N.
//   4. The chunked kernel runs all segments from those starts.
//
// The first launch also leaves out of its list the sequences that the decoding kernel takes. A call that needs only
// this filter skips launches 2 and 3.
#pragma once
#include "attention/common/problem.cuh"
#include "config.cuh"

// A sequence that was split. Its segments have consecutive slots among the summaries.
struct SplitSequence {
    i64 sequence;
    int first_slot;
    int segments;
};

struct Counts {
    i64 summarised, all, split_sequences;
};

// Its host mirror is in `src/attention/split.rs`.
struct Params {
    Problem problem;
    Counts* counts;
    Segment* summarised;
    Segment* all;
    SplitSequence* split_sequences;
    float* summaries;  // [slots, HV, V + K, padded K]
    u32* flags;        // `HandOffs::ready`
    i64 flag_count;
    i64 streams;  // per sequence
    i64 sm_count;
    float cost;  // the time of a split call, in units of one segment's
    int slice_columns;
};
static_assert(sizeof(Params) == kParamBytes);
static_assert(sizeof(Counts) == 24 && sizeof(Segment) == 48 && sizeof(SplitSequence) == 16, "the host reserves these");
