// What every kernel of linear attention's backward pass is given. Its host mirror is in
// `src/attention/backward/params.rs`.
//
// For a chunk that takes state S to S', with D(j, i) the decay of the tokens after j through i, and
// with the norms and the scale folded into q and k:
//
//     A[i][j] =  q[i].(D(j, i) k[j]) beta[j]   for j <= i
//     N[i][j] = -k[i].(D(j, i) k[j]) beta[j]   for j < i,     T = (I - N)^-1
//     W  = T (v - (D(start, .) k) S)                          S' = D S + (D(., last) k beta)^T W
//     dv = T^T (A^T do + (D(., last) k beta) dS')             dS = D dS' + (D(start, .) q)^T do - (D(start, .) k)^T dv
//
// A forward and a reverse scan store W, dv, and each chunk's S and dS'. Given those, chunks are independent:
//
//     dq[i] =  D(start, i) S do[i] + sum over j < i of (do[i].W[j]) D(j, i) k[j] beta[j]
//     dp[i] = -D(start, i) S dv[i] - sum over j < i of (dv[i].W[j]) D(j, i) k[j] beta[j]
//     dw[j] =  D(j, last) dS' W[j] + sum over i > j of D(j, i) ((do[i].W[j]) q[i] - (dv[i].W[j]) k[i])
//
// Then dk = dp + beta dw and dbeta = k.dw, and in each channel the log-decay's gradient is
//
//     dg[t] = dg[t + 1] + (q dq + k dp - beta k dw)[t]
//
// which runs backwards from the last token. A token's pair with itself, (do[i].W[i]) q[i].k[i], has no decay. It is
// added to dq, dk and dbeta separately. Otherwise its two equal terms in dg would cancel, and under strong decay their
// rounding error would exceed the rest.
//
// Without the delta rule, beta = 1, T = I, and the terms in which k reads the state are left out.
//
// Each pass has a folder, and `common/` has what several of them use. They run in this order:
//
//   1. `prepare/` computes A, T and the per-token factors of every chunk, and lists the work of the next two passes.
//      For f16 inputs, its `units.cu` then chooses the scales of the operands.
//   2. `scan/` runs the two scans.
//   3. `gradients/` computes dq, dk and the partial sums of the other gradients, for every chunk.
//   4. `finish/` adds up the partial sums.
//
// On Hopper, `sweep/` can replace the forward scan and pass 3, and `fused_scan/` then pass 1 and the reverse scan.
// `tf32/` replaces passes 1 to 3 where 16-bit operands are too coarse.
//
// With several updates a token, each update counts as a token here. Only q, do and dq keep a row for each real token,
// in the kernels that have the option kUpdates.
//
// A "slot" is a chunk's index in scratch memory, and a "place" is the index of a (slot, value head) pair.
//
// A call with many tokens is cut into "stretches" of slots, which use the same scratch memory in turn. At most one
// sequence crosses each cut. First a forward scan of each stretch "marks" the state at the cut after it. Then all four
// passes run on each stretch, from the last to the first. The cuts change no bit.
#pragma once
#include "attention/common/problem.cuh"
#include "attention/common/ramp.cuh"
#include "config.cuh"
#include "ptx/tma.cuh"
#include "tile/lanes.cuh"

// The contribution of some of a head's channels to the gradients that are sums over channels, for one chunk.
struct alignas(16) PartialSums {
    float beta[kChunkLen];
    float decay[kChunkLen];  // per head: a token's gradient is the sum from that token on, plus all of `whole`
    float whole[4];          // with a decay per channel: the gradients of a_log and of the bias, and nothing more
};

// The kernels compute beta dbeta and divide it by beta, so a beta below this needs a way of its own.
constexpr float kMinBeta = 0x1p-40f;

struct Record;
struct GlobalTile;

// The two scans, by their direction in time.
enum Direction { kForward, kReverse };

struct Scan {
    Tensor<4> first_state, last_state;  // either may be absent
    Tensor<4> entering, leaving;        // the states at the stretch's cuts, in the order of this scan, or absent
    Tensor<4> values, results;          // v and W, or do and dv; W is v itself without the delta rule
    void* states;                       // transposed, for each slot and head: the value before that chunk
    void* low_parts;                    // their rounding errors, where `refine.cu` runs
};

struct Chunk {
    int row, token;
    int inputs;  // tokens that exist: 0 in a slot that no sequence uses
    u32 slot;

    // Its position in a tensor in scratch memory, which has a row for each slot.
    __device__ Chunk in_scratch() const { return {int(slot), 0, inputs, slot}; }
};

// Some consecutive chunks of one sequence.
struct alignas(16) Piece {
    u32 sequence;
    int row, start, tokens;
    u32 first_slot;
    bool exists;
    bool has_earlier, has_later;  // whether the sequence has chunks before these, and after them

    __device__ int count() const { return ceil_div<u32>(tokens, kChunkLen); }

    __device__ Chunk operator[](int index) const {
        const int before = kChunkLen * index;
        return {row, start + before, smaller(tokens - before, kChunkLen), first_slot + index};
    }

    // Its chunks from `begin` up to `end`.
    __device__ Piece part(int begin, int end) const {
        return {
            sequence,           row,    start + kChunkLen * begin, smaller(tokens, kChunkLen * end) - kChunkLen * begin,
            first_slot + begin, exists, has_earlier || begin > 0,  has_later || end < count()};
    }
};

// An entry of a list of work: the chunks from `begin` up to `end` of a sequence's piece in this stretch.
struct alignas(16) Work {
    static constexpr u32 kNone = ~0u;

    u32 sequence;  // or kNone
    int begin, end;
    int tag;       // a scan's `Direction`, or the checkpoint that a sweep starts from, or -1
    int last_cut;  // for a forward scan that only makes the checkpoint at `end`: the sequence's last such `end`, or
                   // else 0
    // For a sweep that is cut in two:
    Portion portion;
    u16 hand_off;  // its number among those, which is also the checkpoint that takes the state at the cut
    Ramp ramp;
};
static_assert(sizeof(Work) == 32, "the host reserves these");

// Whether `fused_scan/` replaces the first pass and the scans. The device chooses from the lengths.
enum class Fusing : u32 { kNever, kAlways, kChosen };

// The lists that `prepare/schedule.cuh` makes.
struct Lists {
    Work *scans, *sweeps;
    int* checkpoint_after;  // for each slot: the checkpoint that takes the forward scan's state after it, or -1
    float* checkpoints;     // for each checkpoint and head, a state in the layout of the registers
    u32* counter;           // of the sweep's tickets, followed by a flag for each hand-off and head
    bool* is_fused;         // the choice for `Fusing::kChosen`
    Fusing fusing;
    u32 scan_count, sweep_count;
    u32 max_hand_offs, max_checkpoints;  // the first checkpoints are for the hand-offs
    u32 min_fused_chunks;                // of the mean sequence
    float max_share;                     // of all chunks, above which a sequence is cut for the sweep
    u32 spare_sweeps;                    // the fewest that are cut in case other streams take some SMs
    float sequences_at_once;             // how many sequences' sweeps fill the GPU
    float scans_at_once;                 // the same for both scans, or 0 where they must not be split
};

// The tensors that are read a chunk at a time.
enum class Source { kQ, kK, kGate, kV, kDOut, kWritten, kDv, kCount };

struct Params {
    ptx::TensorMap maps[int(Source::kCount)];
    ptx::TensorMap state_tiles, state_rows;  // of all stored states, with boxes of a tile and of its row of blocks
    Problem problem;
    Scan scans[2];
    Tensor<4> d_keys[2];     // dq and dk, or with `splits_keys` each value head's share of them; either may be absent
    Tensor<4> d_channels;    // of a decay per channel, or absent
    Tensor<4> wide_keys[2];  // q and k in f32, where `prepare.cu` rounds them into those of `problem`
    Tensor<4> d_values;      // for f16, where the reverse scan's results are scaled: dv itself, or absent
    Lists lists;
    Record* records;        // for each slot and head
    GlobalTile* decayed;    // for each slot and head: the tiles of a `Decayed`
    PartialSums* partials;  // for each slot and head, `partials_per_head`
    float* bias_sums;       // [slots, HV + 1, K] or null: each chunk's gradient of a bias per channel
    u32 earlier_slots;      // in the stretches before this one
    u32 slots;              // in this one
    int partials_per_head;
    int heads_per_task;  // value heads whose dq and dk are summed on chip
    u32 by_slot;         // a bit for each `Source` that lies in scratch memory
    bool per_channel;
    bool projects;     // whether the norms' gradients are taken on chip
    bool mapped;       // whether there are `maps`
    bool marks;        // whether only the state at the stretch's end is wanted
    bool chooses;      // whether this launch of `prepare.cu` makes the choice of `Fusing::kChosen`
    bool splits_keys;  // whether `d_keys` are in scratch memory, from where `keys.cu` finishes them

    __device__ bool delta_rule() const { return problem.gates.beta.present(); }

    __device__ bool is_fused() const {
        return lists.fusing == Fusing::kChosen ? *lists.is_fused : lists.fusing == Fusing::kAlways;
    }

    // A chunk's position in one of the tensors that are read.
    __device__ Chunk within(Source source, const Chunk& chunk) const {
        return by_slot >> int(source) & 1 ? chunk.in_scratch() : chunk;
    }

    __device__ u32 place_of(u32 slot, int head) const { return slot * problem.value_heads + head; }

    __device__ float* bias_sums_of(u32 slot, int head) const {
        return bias_sums + i64(place_of(slot, head) + slot) * problem.key_dim;
    }

    __device__ u32* hand_off_flag(int checkpoint, int head) const {
        return lists.counter + 1 + place_of(checkpoint, head);
    }

    // The states that a scan of a piece starts from, and ends in. Either may be absent.
    __device__ const Tensor<4>& first_state(Direction direction, const Piece& piece) const {
        const Scan& scan = scans[direction];
        return (direction == kForward ? piece.has_earlier : piece.has_later) ? scan.entering : scan.first_state;
    }

    __device__ const Tensor<4>& last_state(Direction direction, const Piece& piece) const {
        const Scan& scan = scans[direction];
        return (direction == kForward ? piece.has_later : piece.has_earlier) ? scan.leaving : scan.last_state;
    }

    // A sequence's chunks in this stretch. An empty sequence belongs to the stretch that has its slot.
    __device__ Piece piece_of(u32 sequence) const {
        const Span span = problem.sequences.span(sequence);
        const int first = first_slot(sequence) - earlier_slots, count = ceil_div<u32>(span.len, kChunkLen);
        const int begin = clamped(-first, 0, count), end = clamped(int(slots) - first, begin, count);
        const bool exists = marks ? begin < end && end < count : begin < end || u32(first) < larger(slots, 1u);
        const Piece whole = {sequence, int(span.row), int(span.start), int(span.len), u32(first), true};
        return exists ? whole.part(begin, end) : Piece{};
    }

    // The sequence to which a slot belongs, if it is in use.
    __device__ u32 sequence_in(u32 slot) const {
        const Sequences& sequences = problem.sequences;
        if (!sequences.packed()) return (earlier_slots + slot) / ceil_div<u32>(u32(sequences.tokens), kChunkLen);
        u32 sequence = 0;
#pragma unroll 1
        for (u32 end = u32(sequences.count); end - sequence > 1;) {
            const u32 middle = (sequence + end) / 2;
            (first_slot(middle) <= earlier_slots + slot ? sequence : end) = middle;
        }
        return sequence;
    }

    __device__ Chunk chunk_in(u32 slot) const {
        const Piece piece = piece_of(sequence_in(slot));
        const u32 index = slot - piece.first_slot;
        return index < u32(piece.count()) ? piece[index] : Chunk{0, 0, 0, slot};
    }

private:
    // Counted from the call's first slot. A packed sequence's is computed from its own offset alone, with no prefix
    // sum. The price is one slot for each sequence that may stay empty.
    __device__ u32 first_slot(u32 sequence) const {
        const Sequences& sequences = problem.sequences;
        if (sequences.packed()) return u32(sequences.boundary(sequence)) / kChunkLen + sequence;
        return sequence * ceil_div<u32>(u32(sequences.tokens), kChunkLen);
    }
};
