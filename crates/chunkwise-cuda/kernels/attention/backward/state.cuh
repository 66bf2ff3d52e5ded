// A warpgroup's panel of the value columns of a state, or of its gradient, in registers. All is transposed, with value
// columns down the rows, so each product takes its left side from the registers of the last one.
#pragma once
#include "attention/backward/product.cuh"

struct State {
    PanelSums panels[kKeyPanels];

    __device__ void pin() {
#pragma unroll
        for (PanelSums& panel : panels) panel.pin();
    }

    // Starts adding `left x right`.
    __device__ void add(const PanelOperand& left, Panel* right) {
#pragma unroll
        for (int panel = 0; panel < kKeyPanels; ++panel) panels[panel].add<Major::kOuter>(left, right[panel]);
    }

    // Multiplies by `factor(block of channels, i)`.
    template <class Factor>
    __device__ void decay(Factor factor) {
#pragma unroll
        for (int panel = 0; panel < kKeyPanels; ++panel) {
            panels[panel].for_each(
                [&](float& value, int block, int i) { value *= factor(kPanelBlocks * panel + block, i); });
        }
    }

    // Calls `use(value, element)` for each value that the tensor has.
    template <class Use>
    __device__ void for_each(const Problem& problem, const Tensor<4>& tensor, i64 sequence, int head, int value_panel,
                             Use use) {
        if (!tensor.present()) return;
        const int column = kPanelColumns * value_panel + kBlock * warp_in_group();
        // Registers cannot be indexed, so they rotate. That keeps the code short.
#pragma unroll 1
        for (int first = 0; first < kKeyPanels * kPanelColumns; first += kPanelColumns) {
            const Window window = {tensor.offset(sequence, head, first, column), tensor.stride[3], tensor.stride[2],
                                   problem.value_dim - column, problem.key_dim - first};
            PanelSums panel = panels[0];
            window.for_each(tensor, panel.values, use);
#pragma unroll
            for (int i = 1; i < kKeyPanels; ++i) panels[i - 1] = panels[i];
            panels[kKeyPanels - 1] = panel;
        }
    }

    __device__ void load(const Problem& problem, const Tensor<4>& tensor, i64 sequence, int head, int value_panel) {
        for_each(problem, tensor, sequence, head, value_panel,
                 [](float& value, auto* element) { value = ptx::to_float(*element); });
    }

    __device__ void store(const Problem& problem, const Tensor<4>& tensor, i64 sequence, int head, int value_panel) {
        for_each(problem, tensor, sequence, head, value_panel,
                 [](float value, auto* element) { store_rounded(element, value); });
    }
};

// Turns the products of the state with the keys into v, less what the state held for each key.
__device__ inline void add_values(PanelSums& sums, const PanelOperand& values, const ScanFactors& factors) {
    sums.for_each([&](float& sum, int block, int i) {
        sum = fmaf(sum, factors.k_read.of_block(block)(i), values.blocks[block].at(i));
    });
}

__device__ inline PanelOperand weighted(PanelSums& sums, const TokenFactors& weights) {
    return PanelOperand::of([&](int block, int i) { return sums(block, i) * weights.of_block(block)(i); });
}

// Multiplies by T, summing along its kMajor axis. Its diagonal of ones is the sum that is already there, unrounded.
template <Major kMajor>
__device__ inline void solve(PanelSums& sums, Panel& t, Panel& t_low, bool overshoots) {
    const PanelOperand high = sums.rounded();
    if (overshoots) {
        // Errors hardly fade now, so add the low parts of both operands.
        const PanelOperand low = sums.low_part(high);
        begin_products(sums);
        sums.add<kMajor>(low, t);
        sums.add<kMajor>(high, t_low);
        commit_products();
        finish_products(sums);
    }
    begin_products(sums);
    sums.add<kMajor>(high, t);
    commit_products();
    finish_products(sums);
}
