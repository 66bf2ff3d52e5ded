// A state warp, the consumer: the part of a chunk's work that depends on the state after the previous chunk.
//
// All matrices here are transposed, with value columns down the rows. So each product takes its left operand from the
// previous one's accumulators, in registers. Its right operand comes from shared memory, and one load of it serves all
// of the warp's parts of the state.
//
// With f16 inputs the products with q and k are in f16, and each part of the state has a `StateUnit`. The small
// products stay in bf16, which needs no unit, and take the residual in two parts.
#pragma once
#include "attention/common/unit.cuh"
#include "attention/sm80/outputs.cuh"
#include "ptx/global.cuh"

class StateWarp {
public:
    __device__ StateWarp(const Params& params, int warp) : params_(params), warp_(warp) {}

    __device__ void run(Shared& shared) {
        const Problem& problem = params_.problem;
        problem.zero_padding(i64(blockIdx.x) * kStateWarps + warp_, i64(gridDim.x) * kStateWarps);
        for (u32 count = 0, ended = 0; ended < kPrepareWarps; ++count) {
            const int prepare_warp = count % kPrepareWarps;
            Stage& stage = shared.stages[count / kPrepareWarps % kDepth][prepare_warp];
            Prepared::wait(prepare_warp);
            const Extent extent = stage.chunk.extent;
            if (!extent.exists) {
                ++ended;
                continue;
            }
            if (extent.from != Link::kRegisters) {
#pragma unroll
                for (int part = 0; part < kParts; ++part) {
                    if constexpr (kScaled) units_[part].remove(state_[part].values);
                    state_[part].take(problem, params_.schedule, stage.chunk, first_part() + part);
                }
            }
            if (kMamba && extent.from != Link::kRegisters) read_skips(stage.chunk);
            step(stage, extent.outputs);
            if (!kDeltaRule && params_.schedule.skipped) multiply_decays(stage);
            if (extent.to != Link::kRegisters) {
#pragma unroll
                for (int part = 0; part < kParts; ++part) {
                    if constexpr (kScaled) units_[part].remove(state_[part].values);
                    state_[part].give(problem, params_.schedule, stage.chunk, first_part() + part);
                }
            }
            ptx::mbarrier_arrive(shared.meta[prepare_warp].released);
        }
    }

private:
    static constexpr bool kGathers = kUpdates > 1 && !kScaled;

    __device__ int first_part() const { return warp_ * kParts; }
    __device__ int column_of(int part) const { return kBlock * (first_part() + part); }

    __device__ void read_skips(const Chunk& chunk) {
        const Problem& problem = params_.problem;
        const Tensor<2>& skip = problem.gates.skip;
#pragma unroll
        for (int i = 0; i < 2 * kParts; ++i) {
            const int column =
                smaller(chunk.column + column_of(i / 2) + row_in_block(i % 2 * 2), problem.value_dim - 1);
            skips_[i / 2][i % 2] = skip.present() ? skip.load(skip.offset(chunk.head, column)) : 0.0f;
        }
    }

    template <class AnyStage>
    __device__ void multiply_decays(AnyStage& stage) {
        decays_.multiply(params_.problem, params_.schedule, stage.chunk, [&](int channel) {
            if constexpr (kPerChannel) return stage.total[channel];
            return stage.decay;
        });
    }

    // Computes `held` = k S and `out` = q S, and then applies the chunk's decay to S.
    template <class AnyStage>
    __device__ void read_state(AnyStage& stage, BlockSum (&held)[kParts], BlockSum (&out)[kParts],
                               GatheredOutputs& gathered) {
        const float head_decay = stage.decay;
#pragma unroll
        for (int block = 0; block < kKeyBlocks; ++block) {
            RightOperand k;
            if constexpr (kDeltaRule) k = key_block(stage.k, block).load_right();
            RightOperand q;
            if constexpr (!kGathers) q = key_block(stage.q, block).load_right();
            ColumnFactors<kKeyDim>::OfBlock decay = {{{head_decay, head_decay, head_decay, head_decay}}};
            if constexpr (kPerChannel) decay = stage.total.of_block(block);
#pragma unroll
            for (int part = 0; part < kParts; ++part) {
                float* values = state_[part].values + 8 * block;
                const Operand start = Operand::of<Input>([&](int i) { return values[i]; });
                if constexpr (kDeltaRule) held[part].add<Input>(start, k);
                if constexpr (kGathers) {
                    gathered.read(part, block, start);
                } else {
                    out[part].add<Input>(start, q);
                }
#pragma unroll
                for (int i = 0; i < 8; ++i) values[i] *= decay(i);
            }
        }
    }

    template <class AnyStage>
    __device__ void write_state(AnyStage& stage, const Operand (&written)[kParts]) {
#pragma unroll
        for (int block = 0; block < kKeyBlocks; ++block) {
            RightOperand k;
            if constexpr (kPerChannel) {
                k = stage.gate.template block<bf16>(block).load_right_transposed();
            } else {
                k = key_block(stage.k, block).load_right_transposed();
            }
#pragma unroll
            for (int part = 0; part < kParts; ++part)
                add_product<Input>(state_[part].values + 8 * block, written[part], k.pairs);
        }
    }

    __device__ void step(Stage& stage, int outputs) {
        BlockSum held[kParts], out[kParts];
#pragma unroll
        for (int part = 0; kScaled && part < kParts; ++part) units_[part].fit_state(state_[part].values);
        GatheredOutputs gathered(stage);
        read_state(stage, held, out, gathered);
        const auto k_read = stage.k_read.of_block(0), q_read = stage.q_read.of_block(0);
        const SplitOperand writes = stage.writes.inverse.load<ptx::Orientation::kAsStored>();
        const SplitOperand scores =
            kGathers ? SplitOperand{} : stage.scores.inverse.load<ptx::Orientation::kAsStored>();
        Operand written[kParts];
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
            const Operand v = stage.v.block(first_part() + part).load_transposed();
            const float unit = kScaled ? units_[part].get() : 1.0f;
            const SplitOperand residual = kDeltaRule || kScaled ? SplitOperand::of([&](int i) {
                return kDeltaRule ? fmaf(held[part](i), k_read(i) * unit, v.at<Input>(i)) : v.at<Input>(i);
            })
                                                                : SplitOperand{v};
            const auto add = [&](BlockSum& sum, const SplitOperand& matrix) {
                sum.add(residual.high, matrix.high);
                sum.add(residual.high, matrix.low);
                if constexpr (kScaled) sum.add(residual.low, matrix.high);
            };
            BlockSum sum;
            add(sum, writes);
            const float scale =
                kScaled ? units_[part].fit_writes(state_[part].values, largest_in_warp(sum.values), stage.decay) : 1.0f;
            written[part] = Operand::of<Input>([&](int i) { return sum(i) * scale; });
            if constexpr (kGathers) {
                gathered.add(part, residual.high);
            } else {
#pragma unroll
                for (int i = 0; i < 8; ++i) out[part].values[i] *= q_read(i) * unit;
#pragma unroll
                for (int i = 0; kMamba && i < 8; ++i) out[part].values[i] += skips_[part][i / 2 % 2] * v.at<Input>(i);
                add(out[part], scores);
            }
        }
        if constexpr (kGathers) {
            write_state(stage, written);
            gathered.store(params_.problem, column_of(0), outputs);
        } else {
            // The vectorised store is predicated instead of behind a branch, so that it overlaps the products that
            // follow.
            store_vecs(stage, out, params_.out_is_vectorized ? outputs : 0);
            write_state(stage, written);
            if (!params_.out_is_vectorized) store_elements(stage.chunk, out, outputs);
        }
    }

    // The vectorised epilogue. It transposes the output through the stage's v tile, so that each lane stores 16 bytes
    // of one token.
    __device__ void store_vecs(Stage& stage, const BlockSum (&out)[kParts], int outputs) const {
        const int lane = lane_index();
        const auto slot = [&](int owner, int part) {
            return stage.v.block(first_part() + part).at(owner % kBlock, owner / kBlock * 8);
        };
        __syncwarp();
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
            // A pair is one token's values of two columns that are 8 apart.
            const Operand own = Operand::of<Input>([&](int i) { return out[part](i / 2 % 2 + i % 2 * 2 + i / 4 * 4); });
            *reinterpret_cast<Vec128*>(slot(lane, part)) = {{own.pairs[0], own.pairs[1], own.pairs[2], own.pairs[3]}};
        }
        __syncwarp();
        const int token = lane % 4 * 4 + lane / 8 % 2 * 2 + lane / 16;
        const int column = column_of(0) + lane / 4 % 2 * 8, columns = params_.problem.value_dim - stage.chunk.column;
        const auto update = TokenUpdate<kUpdates>{u32(stage.chunk.token)}.ahead(token);
        Input* first = stage.out + (update.offset(params_.problem.out.stride[1]) + column);
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
            Vec128 vec;
            const int owner = lane / 8 * 8 + lane % 2 * 4 + lane % 8 / 2;
            ptx::load_matrices<ptx::Orientation::kTransposed>(vec.at, slot(owner, part));
            const bool exists = token < outputs && update.is_last() && column + kBlock * part < columns;
            ptx::store_global(first + kBlock * part, vec.at, exists);
        }
    }

    // The epilogue for any type and strides, element by element.
    __device__ void store_elements(const Chunk& chunk, const BlockSum (&out)[kParts], int outputs) const {
        if (outputs == 0) return;
        const Tensor<4>& tensor = params_.problem.out;
        const int top = chunk.column + column_of(0) + row_in_block(0), left = token_at(column_in_block(0));
        const TokenUpdate<kUpdates> start = {u32(chunk.token + left)};
        const i64 first = tensor.offset(chunk.row, start.token(), chunk.head, top);
        tensor.visit(0, [&](auto* data) {
#pragma unroll
            for (int i = 0; i < 8 * kParts; ++i) {
                const int column = kBlock * (i / 8) + i / 2 % 2 * 8, token = i % 2 * 2 + i / 4 % 2;
                const auto update = start.ahead(token);
                if (left + token < outputs && update.is_last() && top + column < params_.problem.value_dim) {
                    store_rounded(data + first + tensor.offset(0, update.token(), 0, column), out[i / 8](i % 8));
                }
            }
        });
    }

    const Params& params_;
    int warp_;
    StatePart<kKeyBlocks, kDeltaRule> state_[kParts] = {};
    StateUnit units_[kParts];
    float skips_[kParts][2];
    DecayProduct<kKeyDim, kStateWarps * kWarpSize> decays_;
};
