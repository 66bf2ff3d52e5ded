// A head's gradients under a decay per head, which is a factor on rows and on pairs of tokens.
//
// Rows and columns take a pair's gradient from the same rounded matrix, so its two terms in the decay's gradient
// cancel as exactly as f32 can.
#pragma once
#include "attention/backward/layout.cuh"

// For each of a lane's two tokens, the sum of `sums` times the panel, over the lane's channels.
__device__ inline Vector<float, 2> row_dots(PanelSums& sums, const PanelOperand& panel) {
    Vector<float, 2> dots = {};
    sums.for_each([&](float sum, int block, int i) {
        dots.at[i / 2 % 2] = fmaf(sum, panel.blocks[block].at(i), dots.at[i / 2 % 2]);
    });
    return dots;
}

// The scores and overlaps are stored, but not yet published.
__device__ inline void add_head(const Params& params, Shared& shared, const Task& task, int head, KeySums& sums,
                                KeyGradients& gradients) {
    TokenNotes& notes = shared.notes;
    KeyTiles& tiles = shared.keys;
    Panel &q = tiles.q[group_index()], &k = tiles.k[group_index()];
    const int top = kBlock * warp_in_group() + row_in_block(0), last_token = task.chunk.inputs - 1;
    const float last = notes.log2_decay[kChunkLen - 1];
    float q_read[2], k_read[2], carry[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int token = top + 8 * half;
        const float through = notes.log2_decay[token], decay = ptx::exp2(through);
        q_read[half] = params.problem.scale * notes.q_norm[token] * decay;
        k_read[half] = read_factor(params, notes.k_norm[token]) * decay;
        carry[half] = notes.write[token] * ptx::exp2(last - through);
    }
    sums.queries.for_each([&](float& sum, int, int i) { sum *= q_read[i / 2 % 2]; });
    sums.reads.for_each([&](float& sum, int, int i) { sum *= k_read[i / 2 % 2]; });
    sums.writes.for_each([&](float& sum, int, int i) { sum *= carry[i / 2 % 2]; });

    // The last token's decay scales the state, and what each earlier token carries into it.
    const Vector<float, 2> carried = row_dots(sums.writes, PanelOperand::load<Major::kInner>(k));
    float whole = on_diagonal() ? ptx::exp2(last) * (diagonal_of(sums.states, 0) + diagonal_of(sums.states, 1)) : 0.0f;
#pragma unroll
    for (int half = 0; half < 2; ++half) whole += top + 8 * half < last_token ? carried.at[half] : 0.0f;

    publish_panels();
    begin_products(sums.queries, sums.reads, sums.writes);
    sums.queries.add<Major::kInner, Major::kOuter>(tiles.scores, k);
    sums.reads.add<Major::kInner, Major::kOuter>(tiles.overlaps, k);
    sums.writes.add<Major::kOuter, Major::kOuter>(tiles.scores, q);
    sums.writes.add<Major::kOuter, Major::kOuter>(tiles.overlaps, k);
    commit_products();
    Share& share = params.shares[params.place_of(task.slot, head) * params.shares_per_head + task.own_panel()];
    whole = sum_lanes(whole);
    if (lane_index() == 0) share.whole[warp_in_group()] = whole;
    finish_products(sums.queries, sums.reads, sums.writes);

    const Vector<float, 2> queried = row_dots(sums.queries, PanelOperand::load<Major::kInner>(q));
    const PanelOperand keys = PanelOperand::load<Major::kInner>(k);
    const Vector<float, 2> read = row_dots(sums.reads, keys), written = row_dots(sums.writes, keys);
    gradients.q.for_each([&](float& total, int block, int i) { total += sums.queries(block, i); });
    gradients.k.for_each(
        [&](float& total, int block, int i) { total += sums.reads(block, i) + sums.writes(block, i); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int token = top + 8 * half;
        const float as_row = sum_lanes<1, 4>(queried.at[half] + read.at[half]),
                    as_column = sum_lanes<1, 4>(written.at[half]);
        if (lane_index() % 4 != half) continue;
        share.decay[token] = token < last_token ? as_row - as_column : as_row;
        share.beta[token] = beta_share(shared, token, as_column, task.own_panel() == 0);
    }
}
