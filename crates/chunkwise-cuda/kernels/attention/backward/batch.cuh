// Copies into shared memory that are waited for together. All of a block's threads make the same calls.
//
// With kWgmma the warps take turns at issuing bulk copies, which cost them no time however busy the memory is.
// `cp.async` does the rest: all on other GPUs, and on Hopper what is small or must be filled with zeros.
#pragma once
#include "attention/backward/panel.cuh"

// Counts the bulk copies of one batch after another.
struct Arrival {
    ptx::Mbarrier barrier;

    // By one thread, before a barrier of the block.
    __device__ void init() {
        if constexpr (kWgmma) {
            ptx::mbarrier_init(barrier, kWarps);
            ptx::mbarrier_init_fence();
        }
    }

    // For the batch of this number. Its other copies need a `cp_async_wait` and a barrier.
    __device__ void wait(u32 number) {
        if constexpr (kWgmma) ptx::mbarrier_wait(barrier, number % 2);
    }
};

class Batch {
public:
    __device__ Batch(const Params& params, Arrival& arrival)
        : params_(params), barrier_(arrival.barrier), warps_before_(kWgmma ? warp_index() : 0) {}

    // kCount panels of a chunk of one head, from panel `first` on.
    template <Source kSource, int kCount>
    __device__ void add(Panel* panels, const Chunk& chunk, int head, int first, int element_bytes = 2) {
        const bool is_own = takes_turn();
        if (kWgmma && params_.mapped && chunk.inputs == kChunkLen) {
            return in_bulk(is_own, kCount, [&] {
#pragma unroll
                for (int i = 0; i < kCount; ++i) {
                    const int at[] = {(first + i) * (2 * kPanelColumns / element_bytes), chunk.token, head, chunk.row};
                    ptx::tma_load(panels + i, params_.maps[int(kSource)], at, barrier_);
                }
            });
        }
        const int columns = kSource < Source::kV ? params_.problem.key_dim : params_.problem.value_dim;
        const Rows rows(tensor<kSource>(), chunk, head, columns, element_bytes);
#pragma unroll
        for (int i = 0; i < kCount; ++i) rows.request(panels[i], first + i);
    }

    __device__ void add(GatePanel& gate, const Chunk& chunk, int head, int index) {
        if (GatePanel::is_wide(params_)) {
            add<Source::kGate, 2>(gate.halves, chunk, head, 2 * index, 4);
        } else {
            add<Source::kGate, 1>(gate.halves, chunk, head, index);
        }
    }

    // kCount panels, of which those past the first `existing`, one at least, become zeros.
    template <int kCount>
    __device__ void add(Panel* panels, const KeptPanel* kept, int existing) {
        if constexpr (kWgmma) {
            const int count = smaller(existing, kCount);
            in_bulk(takes_turn(), count, [&] { ptx::bulk_load(panels, kept, count * sizeof(Panel), barrier_); });
        }
#pragma unroll
        for (int i = kWgmma ? 1 : 0; i < kCount; ++i) {
            if (!kWgmma || i >= existing) kept[i].request(panels[i], !kWgmma && i < existing);
        }
    }

    // With kWgmma, asks L2 for kCount times 64 columns.
    template <Source kSource, int kCount>
    __device__ void prefetch(const Chunk& chunk, int head, int first) {
        if (!kWgmma || !params_.mapped) return;
        in_bulk(takes_turn(), 0, [&] {
            const int width =
                kSource == Source::kGate && GatePanel::is_wide(params_) ? kPanelColumns / 2 : kPanelColumns;
#pragma unroll 1
            for (int column = kPanelColumns * first; column < kPanelColumns * (first + kCount); column += width) {
                ptx::tma_prefetch(params_.maps[int(kSource)], {column, chunk.token, head, chunk.row});
            }
        });
    }

    __device__ void close() {
        ptx::cp_async_commit();
        if constexpr (kWgmma) {
            if (ptx::elect_one()) ptx::mbarrier_arrive_expecting(barrier_, bytes_);
        }
    }

private:
    template <Source kSource>
    __device__ const Tensor<4>& tensor() const {
        if constexpr (kSource == Source::kQ) return params_.problem.q;
        if constexpr (kSource == Source::kK) return params_.problem.k;
        if constexpr (kSource == Source::kGate) return params_.problem.gates.log_decay;
        const Scan& scan = params_.scans[kSource == Source::kV || kSource == Source::kWritten ? kForward : kReverse];
        return kSource < Source::kWritten ? scan.values : scan.results;
    }

    __device__ bool takes_turn() { return warps_before_-- % kWarps == 0; }

    // Calls `issue()` in one lane, if it is this warp's turn.
    template <class Issue>
    __device__ void in_bulk(bool is_own, int panels, Issue issue) {
        if (!is_own) return;
        bytes_ += panels * sizeof(Panel);
        if (ptx::elect_one()) issue();
    }

    const Params& params_;
    ptx::Mbarrier& barrier_;
    u32 warps_before_;  // until it is this warp's turn
    u32 bytes_ = 0;
};
