// A warpgroup's products of panels: on `wgmma` with kWgmma, and else on `mma.sync`. Both leave warp w with the w-th
// row of blocks, so kernels are written once. Products between `begin_products` and `finish_products` may be in flight.
#pragma once
#include "attention/backward/panel.cuh"

using ptx::Major;

__device__ inline int warp_in_group() { return thread_index() / kWarpSize % kPanelBlocks; }

__device__ inline int group_index() { return thread_index() / kWarpgroupSize; }

// A warp's rows of a panel, as a left operand.
struct PanelOperand {
    Operand blocks[kPanelBlocks];

    // Rounds `value(block, i)`.
    template <class Value>
    __device__ static PanelOperand of(Value value) {
        PanelOperand rows;
#pragma unroll
        for (int block = 0; block < kPanelBlocks; ++block) {
            rows.blocks[block] = Operand::of([&](int i) { return value(block, i); });
            if constexpr (kWgmma) ptx::pin(rows.blocks[block].pairs);
        }
        return rows;
    }

    // With kInner the rows are the panel's own, and with kOuter they are its columns.
    template <Major kMajor>
    __device__ static Operand load_block(Panel& panel, int block) {
        const int own = kBlock * warp_in_group();
        return kMajor == Major::kInner ? Operand::load(panel, own, kBlock * block)
                                       : Operand::load_transposed(panel, kBlock * block, own);
    }

    template <Major kMajor>
    __device__ static PanelOperand load(Panel& panel) {
        PanelOperand rows;
#pragma unroll
        for (int block = 0; block < kPanelBlocks; ++block) rows.blocks[block] = load_block<kMajor>(panel, block);
        return rows;
    }

    template <Major kMajor>
    __device__ void store(Panel& panel) const {
        const int own = kBlock * warp_in_group();
#pragma unroll
        for (int block = 0; block < kPanelBlocks; ++block) {
            if constexpr (kMajor == Major::kInner) {
                blocks[block].store(panel, own, kBlock * block);
            } else {
                blocks[block].store_transposed(panel, kBlock * block, own);
            }
        }
    }
};

// The block of a panel that starts at `summed` along its kMajor axis, and at `other` along the other one.
template <Major kMajor>
__device__ inline RightOperand load_right(Panel& panel, int summed, int other) {
    return RightOperand::of(kMajor == Major::kInner ? Operand::load(panel, other, summed)
                                                    : Operand::load_transposed(panel, summed, other));
}

struct Unset {};

// A warp's rows of a panel of f32 sums. A `Major` names the axis of an operand that is summed along.
struct PanelSums {
    float values[8 * kPanelBlocks];

    __device__ PanelSums() : values{} {}

    // For sums whose first product does not accumulate.
    __device__ explicit PanelSums(Unset) {}

    __device__ float& operator()(int block, int i) { return values[8 * block + i]; }

    __device__ PanelOperand rounded() const {
        return PanelOperand::of([&](int block, int i) { return values[8 * block + i]; });
    }

    // What is lost in `high`, which is `rounded()`.
    __device__ PanelOperand low_part(const PanelOperand& high) const {
        return PanelOperand::of([&](int block, int i) { return values[8 * block + i] - high.blocks[block].at(i); });
    }

    // Calls `use(value, block, i)` for each value.
    template <class Use>
    __device__ void for_each(Use use) {
#pragma unroll
        for (int i = 0; i < 8 * kPanelBlocks; ++i) use(values[i], i / 8, i % 8);
    }

    template <Major kRight>
    __device__ void add(const PanelOperand& left, Panel& right, bool accumulate = true) {
        if (!kWgmma && !accumulate) *this = {};
#pragma unroll
        for (int step = 0; step < kPanelBlocks; ++step) {
            if constexpr (kWgmma) {
                ptx::wgmma<bf16, kRight>(values, left.blocks[step].pairs, descriptor<kRight>(right, step),
                                         accumulate || step > 0);
            } else {
                add_step<kRight>(left.blocks[step], right, step);
            }
        }
    }

    template <Major kLeft, Major kRight>
    __device__ void add(Panel& left, Panel& right, bool accumulate = true) {
        if (!kWgmma && !accumulate) *this = {};
#pragma unroll(kWgmma ? kPanelBlocks : 1)
        for (int step = 0; step < kPanelBlocks; ++step) {
            if constexpr (kWgmma) {
                ptx::wgmma<bf16, kLeft, kRight>(values, descriptor<kLeft>(left, step), descriptor<kRight>(right, step),
                                                accumulate || step > 0);
            } else {
                add_step<kRight>(PanelOperand::load_block<kLeft>(left, step), right, step);
            }
        }
    }

    __device__ void pin() {
        if constexpr (kWgmma) ptx::pin(values);
    }

private:
    template <Major kMajor>
    __device__ static u64 descriptor(const Panel& panel, int step) {
        const int summed = kBlock * step;
        return panel.descriptor<kMajor>(kMajor == Major::kInner ? 0 : summed, kMajor == Major::kInner ? summed : 0);
    }

    template <Major kRight>
    __device__ void add_step(const Operand& left, Panel& right, int step) {
#pragma unroll
        for (int block = 0; block < kPanelBlocks; ++block) {
            add_product(values + 8 * block, left, load_right<kRight>(right, kBlock * step, kBlock * block).pairs);
        }
    }
};

// Takes the sums that the products will add to.
template <class... Sums>
__device__ inline void begin_products(Sums&... sums) {
    (sums.pin(), ...);
    if constexpr (kWgmma) ptx::wgmma_fence();
}

// Closes a group of products.
__device__ inline void commit_products() {
    if constexpr (kWgmma) ptx::wgmma_commit();
}

// Waits for all groups but the newest kPending, and takes the sums that are then complete.
template <int kPending = 0, class... Sums>
__device__ inline void finish_products(Sums&... sums) {
    if constexpr (kWgmma) ptx::wgmma_wait<kPending>();
    (sums.pin(), ...);
}

// A barrier of the whole block, after which products may read what its threads have stored or seen arrive.
__device__ inline void publish_panels() {
    if constexpr (kWgmma) ptx::async_proxy_fence();
    __syncthreads();
}
