// Lists the work of the scans and of the sweep, from the lengths on the device. One block of the first kernel does
// this. The next kernels have a block for each entry and head, and the GPU starts those in order as SMs become free.
//
// Long sequences come first, so that short work fills the end. A sequence with more than its share of the GPU's time is
// cut for the sweep, into pieces that shrink as in guided self-scheduling. A forward scan then stores a checkpoint for
// each piece to start from. If there is no such sequence, one wave of sweeps is cut into heads and tails, as
// `attention/common/tasks.cuh` explains. All SMs then end together, however many are free. No cut changes a bit.
//
// Where a few scans would leave most SMs idle, they are split too. Such a part starts from zeros, far enough back for
// its head's decay to forget the difference, or else at the sequence's end. `scan/layout.cuh` finds that place.
#pragma once
#include "attention/backward/problem.cuh"

// The fewest chunks of a piece of the sweep and of a part of a scan. A block's start takes about one chunk's time.
constexpr int kMinSweepPiece = 4, kMinScanPart = 16;
// Up to this many chunks for each SM, equal pieces that all run at once save more starts than shrinking ones save
// waiting.
constexpr int kMaxSingleWave = 40;
// Sweeps are handed off if the longest tail has that many chunks, and if they fill that share of the GPU. NCCL takes up
// to 16 of an H100's 132 SMs.
constexpr int kMinRamp = 12;
constexpr float kMinHandOffLoad = 0.875f;

template <int kBlockThreads>
class Scheduling {
public:
    // The whole block calls these two, on an object in shared memory. This one makes the choice of `Fusing::kChosen`.
    // Fusing pays if the sequences are whole, even enough for each to have one block for each head, and long enough.
    __device__ bool choose_fusing(const Params& params) {
        if (threadIdx.x == 0) total_ = longest_ = sequences_ = cut_count_ = 0;
        __syncthreads();
        for_each_piece(params, [&](const Piece& piece) {
            atomicAdd(&total_, piece.count());
            atomicMax(&longest_, u32(piece.count()));
            if (piece.count() > 0) atomicAdd(&sequences_, 1);
            if (piece.has_earlier || piece.has_later) atomicAdd(&cut_count_, 1);
        });
        const bool pays =
            cut_count_ == 0 && !is_too_long(params, longest_) && total_ >= params.lists.min_fused_chunks * sequences_;
        if (threadIdx.x == 0) *params.lists.is_fused = pays;
        __syncthreads();
        return pays;
    }

    __device__ void run(const Params& params) {
        const Lists& lists = params.lists;
        if (threadIdx.x == 0) total_ = long_count_ = scans_ = sweeps_ = 0;
        for (u32 i = threadIdx.x; i < lists.scan_count; i += kBlockThreads) lists.scans[i] = {Work::kNone};
        for (u32 i = threadIdx.x; i < lists.sweep_count; i += kBlockThreads) lists.sweeps[i] = {Work::kNone};
        for (u32 i = threadIdx.x; lists.sweep_count > 0 && i < params.slots; i += kBlockThreads)
            lists.checkpoint_after[i] = -1;
        for (u32 i = threadIdx.x; i <= params.place_of(lists.max_checkpoints, 0); i += kBlockThreads)
            lists.counter[i] = 0;
        __syncthreads();
        if (params.marks) {
            const Piece piece = params.piece_of(params.sequence_in(params.slots));
            if (threadIdx.x == 0 && piece.exists) lists.scans[0] = {piece.sequence, 0, piece.count(), kForward};
            return;
        }
        for_each_sequence(params, [&](Entry entry) { atomicAdd(&total_, entry.count); });
        for_each_sequence(params, [&](Entry entry) {
            // Only offsets that overlap, and so overflow the total, can give more.
            if (is_long(entry)) found_[smaller<u32>(atomicAdd(&long_count_, 1), kBlockThreads - 1)] = entry;
        });
        sort();
        if (threadIdx.x == 0) list_long_sequences(params);
        __syncthreads();
        for_each_sequence(params, [&](Entry entry) {
            if (is_long(entry)) return;
            add_scan(params, entry.sequence, entry.count, 1, kReverse);
            if (lists.sweep_count == 0) add_scan(params, entry.sequence, entry.count, 1, kForward);
            if (lists.sweep_count > 0 && entry.count > 0) add_sweep(params, {entry.sequence, 0, entry.count, -1});
        });
    }

private:
    struct Entry {
        u32 sequence;
        int count;  // of its chunks in this stretch
    };

    // So there are fewer long sequences than threads.
    __device__ bool is_long(Entry entry) const { return u64(entry.count) * kBlockThreads > total_; }

    __device__ int long_count() const { return smaller<u32>(long_count_, kBlockThreads); }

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

    template <class Use>
    __device__ static void for_each_sequence(const Params& params, Use use) {
        for_each_piece(params, [&](const Piece& piece) { use(Entry{u32(piece.sequence), piece.count()}); });
    }

    __device__ void sort() {
        if (threadIdx.x < long_count()) {
            const Entry own = found_[threadIdx.x];
            int rank = 0;
#pragma unroll 1
            for (int i = 0; i < long_count(); ++i) {
                const Entry other = found_[i];
                rank += other.count > own.count || (other.count == own.count && other.sequence < own.sequence);
            }
            sorted_[rank] = own;
        }
        __syncthreads();
    }

    // Offsets that overlap can give more entries than the lists have room for. Those are dropped.
    __device__ void add_scan(const Params& params, u32 sequence, int count, int parts, Direction direction) {
        const int each = ceil_div<u32>(count, parts);
#pragma unroll 1
        for (int begin = 0; begin == 0 || begin < count; begin += larger(each, 1)) {
            const u32 index = atomicAdd(&scans_, 1);
            if (index < params.lists.scan_count)
                params.lists.scans[index] = {sequence, begin, smaller(begin + each, count), short(direction)};
        }
    }

    __device__ void add_sweep(const Params& params, Work work) {
        const u32 index = atomicAdd(&sweeps_, 1);
        if (index < params.lists.sweep_count) params.lists.sweeps[index] = work;
    }

    // Whether a sequence has more than its share of the sweep's time, and enough to be cut.
    __device__ bool is_too_long(const Params& params, int count) const {
        return count > params.lists.max_share * total_ && count >= 2 * kMinSweepPiece;
    }

    // Lists the long sequences that the sweep takes whole, and sets `found_[i].count` to the chunks of the others.
    // Returns the chunks that are not listed yet.
    __device__ float list_whole_sweeps(const Params& params) {
        float listed = 0.0f;
        int cut = 0;
#pragma unroll 1
        for (int i = 0; i < long_count(); ++i) {
            const int count = sorted_[i].count;
            const bool cuts = !is_fused_ && is_too_long(params, count) && cut < params.lists.max_cut_sequences;
            found_[i].count = cuts ? count : 0;
            cut += cuts;
            if (!cuts) listed += count;
        }
        const int handed = cut == 0 ? list_heads(params) : 0;
        int tails = 0;
#pragma unroll 1
        for (int i = cut + handed; i < long_count() || tails < handed;) {
            // Tails go among the whole sweeps by their lengths.
            if (tails < handed && (i == long_count() || tail_length(params, tails + 0.5f) > sorted_[i].count)) {
                add_portion(params, tails++, Work::Portion::kTail);
            } else {
                add_sweep(params, {sorted_[i].sequence, 0, sorted_[i].count, -1}), ++i;
            }
        }
        return total_ - listed;
    }

    // Lists the heads of the longest sequences, and returns how many. The tails must even out the first sweeps that are
    // not cut, so the longest tail is as long as those.
    __device__ int list_heads(const Params& params) {
        const Lists& lists = params.lists;
        if (long_count() < kMinHandOffLoad * lists.sequences_at_once) return 0;
        const int count = smaller(smaller<int>(lists.sequences_at_once + 0.99f, lists.max_checkpoints), long_count());
        ramp_ = sorted_[smaller(count, long_count() - 1)].count;
        if (ramp_ < kMinRamp) return 0;
#pragma unroll 1
        for (int i = 0; i < count; ++i) add_portion(params, i, Work::Portion::kHead);
        return count;
    }

    // For a head that lies `rank` sequences into the list.
    __device__ int tail_length(const Params& params, float rank) const {
        return int(ramp_ * (1.0f - rank / params.lists.sequences_at_once));
    }

    __device__ void add_portion(const Params& params, int rank, Work::Portion portion) {
        const auto [sequence, count] = sorted_[rank];
        add_sweep(params, {sequence, count - tail_length(params, rank), count - tail_length(params, rank + 1),
                           short(rank), portion});
    }

    // Lists the pieces of the sequences that are cut. It leaves in `found_[i].count` how far a forward scan has to go.
    __device__ void list_pieces(const Params& params, float remaining) {
        const Lists& lists = params.lists;
        const float share = 1.0f / (lists.sequences_at_once + 0.5f);
        const float wave = total_ / float(u32(fmaxf(lists.sequences_at_once, 1.0f)));
        const bool in_one_wave = remaining == total_ && wave <= kMaxSingleWave;
        u32 checkpoints = 0;
#pragma unroll 1
        for (int i = 0; i < long_count(); ++i) {
            const int count = found_[i].count;
            const u32 sequence = sorted_[i].sequence, first_slot = count > 0 ? params.piece_of(sequence).first_slot : 0;
#pragma unroll 1
            for (int begin = 0, end; begin < count; begin = end) {
                const int checkpoint = begin > 0 ? int(checkpoints++) : -1;
                const int equal = ceil_div<u32>(count, larger(int(count / wave + 0.25f), 1));
                end = begin + larger(in_one_wave ? equal : int(remaining * share), kMinSweepPiece);
                if (end + kMinSweepPiece / 2 > count || checkpoints == lists.max_checkpoints) end = count;
                if (begin > 0) lists.checkpoint_after[first_slot + begin - 1] = checkpoint;
                add_sweep(params, {sequence, begin, end, short(checkpoint)});
                remaining -= end - begin;
                found_[i].count = begin;
            }
        }
    }

    __device__ void list_long_sequences(const Params& params) {
        const Lists& lists = params.lists;
        is_fused_ = params.is_fused();
        if (lists.sweep_count > 0) list_pieces(params, list_whole_sweeps(params));
        const float per_chunk = is_fused_ ? 0.0f : fminf(lists.scans_at_once / total_, 1.0f / kMinScanPart);
#pragma unroll 1
        for (int i = 0; i < long_count(); ++i) {
            const Entry entry = sorted_[i];
            const int parts = larger(int(entry.count * per_chunk), 1);
            const int forward = lists.sweep_count > 0 ? found_[i].count : entry.count;
            add_scan(params, entry.sequence, entry.count, parts, kReverse);
            if (forward > 0) add_scan(params, entry.sequence, forward, parts, kForward);
        }
    }

    Entry found_[kBlockThreads], sorted_[kBlockThreads];
    int ramp_;  // the chunks of the longest tail
    u32 total_, long_count_, scans_, sweeps_;
    // For `choose_fusing`: the chunks of the longest sequence, and the sequences that have chunks or are not whole.
    u32 longest_, sequences_, cut_count_;
    bool is_fused_;
};
