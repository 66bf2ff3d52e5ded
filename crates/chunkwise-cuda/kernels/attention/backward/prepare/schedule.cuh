// Lists the work of the scans and of the sweep, from the lengths on the device. One block of the first kernel does
// this. The next kernels have a block for each entry and head, and the GPU starts those in order as SMs become free.
//
// Long sequences come first, so that short work fills the end. A sequence with more than its share of the GPU's time is
// cut for the sweep, into equal pieces. A forward scan then stores a checkpoint for each piece to start from. One wave
// of sweeps is also cut into heads and tails, as `attention/common/ramp.cuh` explains. All SMs then end together,
// however many are free. No cut changes a bit.
//
// Where a few scans would leave most SMs idle, they are split too. Such a part starts from zeros, far enough back for
// its head's decay to forget the difference, or else at the sequence's end. `scan/layout.cuh` finds that place. In
// the same way, a forward scan that only makes checkpoints leaves out the chunks that its head has forgotten by then.
#pragma once
#include "attention/backward/problem.cuh"

// The fewest chunks of a piece of the sweep and of a part of a scan. A block's start takes about one chunk's time.
constexpr int kMinSweepPiece = 4, kMinScanPart = 16;
// The fewest chunks of the longest tail. The second holds where the cuts serve only if some SMs are taken.
constexpr int kMinRamp = 6, kMinSpareRamp = 40;

// It lives in shared memory.
template <int kBlockThreads>
class Scheduling {
public:
    // The whole block calls this, in a launch that comes before the fused scan or belongs to it, or else in one that
    // comes before the other scans. It does nothing if those scans do not run.
    __device__ void run(const Params& params, bool is_for_fused) {
        measure(params);
        const bool is_fused = params.chooses ? fusing_pays(params) : params.is_fused();
        if (params.chooses && threadIdx.x == 0) *params.lists.is_fused = is_fused;
        if (is_fused != is_for_fused) return;
        clear(params);
        if (params.marks) {
            const Piece piece = params.piece_of(params.sequence_in(params.slots));
            if (threadIdx.x == 0 && piece.exists) params.lists.scans[0] = {piece.sequence, 0, piece.count(), kForward};
            return;
        }
        for_each_piece(params, [&](const Piece& piece) {
            // Only offsets that overlap, and so overflow the total, can give more.
            if (is_long(piece))
                found_[smaller<u32>(atomicAdd(&long_count_, 1), kBlockThreads - 1)] =
                    entry_of(params, piece, !is_fused);
        });
        sort();
        if (threadIdx.x == 0) list_long_scans(params, !is_fused);
        if (threadIdx.x == kWarpSize && has_sweep(params)) list_long_sweeps(params);
        __syncthreads();
        for_each_piece(params, [&](const Piece& piece) {
            if (is_long(piece)) return;
            add_scan(params, piece.sequence, piece.count(), 1, kReverse);
            if (!has_sweep(params)) add_scan(params, piece.sequence, piece.count(), 1, kForward);
            if (has_sweep(params) && piece.count() > 0) add_sweep(params, {piece.sequence, 0, piece.count(), -1});
        });
    }

private:
    // A long sequence.
    struct Entry {
        u32 sequence;
        int count;  // of its chunks in this stretch
        int each;   // the chunks of each of its sweeps but the last
        int first_checkpoint;

        __device__ int sweeps() const { return ceil_div<u32>(count, each); }

        __device__ Work sweep(int index) const {
            return {sequence, index * each, smaller(index * each + each, count),
                    index == 0 ? -1 : first_checkpoint + index - 1};
        }
    };

    // Walks through the sweeps of the long sequences, the longest first.
    struct Cursor {
        const Entry* entry;
        int index = 0;

        __device__ Work next() {
            const Work work = entry->sweep(index++);
            if (work.end == entry->count) ++entry, index = 0;
            return work;
        }
    };

    __device__ static bool has_sweep(const Params& params) { return params.lists.sweep_count > 0; }

    // Calls `use` for each sequence in the stretch, and ends with a barrier.
    template <class Use>
    __device__ static void for_each_piece(const Params& params, Use use) {
#pragma unroll 1
        for (u32 sequence = threadIdx.x; sequence < params.problem.sequences.count; sequence += kBlockThreads) {
            const Piece piece = params.piece_of(sequence);
            if (piece.exists) use(piece);
        }
        __syncthreads();
    }

    __device__ void measure(const Params& params) {
        if (threadIdx.x == 0) {
            total_ = longest_ = sequences_ = partial_ = long_count_ = scans_ = sweeps_ = 0;
            checkpoints_ = params.lists.max_hand_offs;
        }
        __syncthreads();
        for_each_piece(params, [&](const Piece& piece) {
            atomicAdd(&total_, piece.count());
            atomicMax(&longest_, u32(piece.count()));
            if (piece.count() > 0) atomicAdd(&sequences_, 1);
            if (piece.has_earlier || piece.has_later) atomicAdd(&partial_, 1);
        });
    }

    // It does if the sequences are whole, even enough for each to have one block for each head, and long enough.
    __device__ bool fusing_pays(const Params& params) const {
        return partial_ == 0 && pieces_of(params, longest_) == 1 &&
               total_ >= params.lists.min_fused_chunks * sequences_;
    }

    __device__ static void clear(const Params& params) {
        const Lists& lists = params.lists;
        for (u32 i = threadIdx.x; i < lists.scan_count; i += kBlockThreads) lists.scans[i].sequence = Work::kNone;
        for (u32 i = threadIdx.x; i < lists.sweep_count; i += kBlockThreads) lists.sweeps[i] = {Work::kNone};
        for (u32 i = threadIdx.x; has_sweep(params) && i < params.slots; i += kBlockThreads)
            lists.checkpoint_after[i] = -1;
        for (u32 i = threadIdx.x; i <= params.place_of(lists.max_hand_offs, 0); i += kBlockThreads)
            lists.counter[i] = 0;
        __syncthreads();
    }

    // So there are fewer long sequences than threads.
    __device__ bool is_long(const Piece& piece) const { return u64(piece.count()) * kBlockThreads > total_; }

    __device__ int long_count() const { return smaller<u32>(long_count_, kBlockThreads); }

    // Enough pieces for none to have too large a share of the chunks, and as many more as can run at once.
    __device__ int pieces_of(const Params& params, int count) const {
        const float share = float(count) / larger(total_, 1u);
        const int pieces = larger(int(share / params.lists.max_share) + 1, int(share * params.lists.sequences_at_once));
        return larger(smaller(pieces, count / kMinSweepPiece), 1);
    }

    // Chooses a sequence's pieces, and asks the forward scan for their checkpoints.
    __device__ Entry entry_of(const Params& params, const Piece& piece, bool may_cut) {
        const int count = piece.count(), pieces = may_cut && has_sweep(params) ? pieces_of(params, count) : 1;
        const int each = ceil_div<u32>(count, pieces), cuts = u32(count - 1) / each;
        const int first = atomicAdd(&checkpoints_, cuts);
        // Only offsets that overlap can ask for too many.
        if (first + cuts > params.lists.max_checkpoints) return {piece.sequence, count, count};
#pragma unroll 1
        for (int cut = 0; cut < cuts; ++cut)
            params.lists.checkpoint_after[piece.first_slot + (cut + 1) * each - 1] = first + cut;
        return {piece.sequence, count, each, first};
    }

    __device__ void sort() {
        if (threadIdx.x < long_count()) {
            const Entry own = found_[threadIdx.x];
            int rank = 0;
#pragma unroll 1
            for (int i = 0; i < long_count(); ++i) {
                const Entry& other = found_[i];
                rank += other.each > own.each || (other.each == own.each && other.sequence < own.sequence);
            }
            sorted_[rank] = own;
        }
        __syncthreads();
    }

    // Offsets that overlap can give more entries than the lists have room for. Those are dropped.
    __device__ void add_scan(const Params& params, Work work) {
        const u32 index = atomicAdd(&scans_, 1);
        if (index < params.lists.scan_count) params.lists.scans[index] = work;
    }

    __device__ void add_scan(const Params& params, u32 sequence, int count, int parts, Direction direction) {
        const int each = ceil_div<u32>(count, parts);
#pragma unroll 1
        for (int begin = 0; begin == 0 || begin < count; begin += larger(each, 1))
            add_scan(params, {sequence, begin, smaller(begin + each, count), direction});
    }

    __device__ void add_sweep(const Params& params, Work work) {
        const u32 index = atomicAdd(&sweeps_, 1);
        if (index < params.lists.sweep_count) params.lists.sweeps[index] = work;
    }

    // A reverse scan takes longer than a forward one, so a first pass lists those of the longest sequences.
    __device__ void list_long_scans(const Params& params, bool may_split) {
        const float per_chunk = may_split ? fminf(params.lists.scans_at_once / total_, 1.0f / kMinScanPart) : 0.0f;
#pragma unroll 1
        for (int i = 0; i < 2 * long_count(); ++i) {
            const Entry entry = sorted_[i % long_count()];
            const bool is_first_pass = i < long_count(), is_leading = 3 * u32(entry.count) >= 2 * longest_;
            const int parts = larger(int(entry.count * per_chunk), 1);
            const int forward = has_sweep(params) ? (entry.sweeps() - 1) * entry.each : entry.count;
            if (is_leading == is_first_pass) add_scan(params, entry.sequence, entry.count, parts, kReverse);
            if (is_first_pass || forward == 0) continue;
            if (has_sweep(params) && per_chunk > 0.0f && parts == 1) {
#pragma unroll 1
                for (int cut = forward; cut > 0; cut -= entry.each)
                    add_scan(params, {entry.sequence, cut - entry.each, cut, kForward, forward});
            } else {
                add_scan(params, entry.sequence, forward, parts, kForward);
            }
        }
    }

    // The chunks of the sweep of that rank, or 0 if the long sequences have too few.
    __device__ int length_at(int rank) const {
#pragma unroll 1
        for (int i = 0; i < long_count(); ++i) {
            rank -= sorted_[i].sweeps();
            if (rank < 0) return sorted_[i].each;
        }
        return 0;
    }

    // The chunks of the longest tail, or 0 for none. The tails must even out the first sweeps that are not cut.
    __device__ int ramp_height(const Lists& lists, int sweeps) const {
        const int uncut =
            sweeps > lists.sequences_at_once ? length_at(smaller<int>(lists.max_hand_offs, sweeps - 1)) : 0;
        if (uncut >= kMinRamp) return uncut;
        const int spare = length_at(lists.spare_sweeps - 1);
        return spare >= kMinSpareRamp ? spare : 0;
    }

    __device__ void list_long_sweeps(const Params& params) {
        const Lists& lists = params.lists;
        const int sweeps = long_count() + smaller(checkpoints_, lists.max_checkpoints) - lists.max_hand_offs;
        const u32 heads = params.problem.value_heads;
        const Ramp ramp = {u32(ramp_height(lists, sweeps)), u32(lists.sequences_at_once * heads + 0.5f)};
        const Entry* end = sorted_ + long_count();
        Cursor firsts = {sorted_}, tails = {sorted_};
        const auto add_portion = [&](Work work, Portion portion, u32 hand_off) {
            work.portion = portion, work.hand_off = hand_off, work.ramp = ramp;
            add_sweep(params, work);
        };
        u32 cuts = 0;
#pragma unroll 1
        for (; ramp.height > 0 && cuts < lists.max_hand_offs && firsts.entry < end; ++cuts)
            add_portion(firsts.next(), Portion::kHead, cuts);
#pragma unroll 1
        for (u32 cut = 0; cut < cuts || firsts.entry < end;) {
            // Tails go among the whole sweeps by their lengths.
            if (cut < cuts && (firsts.entry == end || ramp.tail(cut * heads + heads / 2) > firsts.entry->each)) {
                add_portion(tails.next(), Portion::kTail, cut++);
            } else {
                add_sweep(params, firsts.next());
            }
        }
    }

    Entry found_[kBlockThreads], sorted_[kBlockThreads];
    u32 total_, longest_;      // the chunks of all sequences, and of the longest
    u32 sequences_, partial_;  // those that have chunks, and those that are not whole
    u32 long_count_, checkpoints_, scans_, sweeps_;
};
