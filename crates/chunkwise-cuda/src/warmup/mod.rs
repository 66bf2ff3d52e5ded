//! Which kernels a model needs. Its calls are rehearsed at many sizes through the real plans, so
//! this list cannot fall behind them.

mod calls;
mod rehearsal;

use std::collections::HashSet;

use chunkwise_core::warmup::{Operation, WarmupOptions, validate};
use chunkwise_core::{DType, Result};

use self::calls::{Batch, Calls, pairs};
use self::rehearsal::Rehearsal;
use crate::{Facts, Kernel, projection, sampling};

/// Sizes on either side of each choice that a plan makes. A test tries others between them.
const SEQUENCES: [usize; 6] = [0, 1, 3, 40, 300, 4096];
const TOKENS: [usize; 7] = [1, 4, 9, 64, 1001, 4096, 1 << 18];
/// It keeps the largest model's calls within every plan's limits.
const MAX_TOKENS: usize = 1 << 22;

/// The kernels that the model's calls can launch on such a GPU, in a fixed order.
pub fn kernels_of(model: &WarmupOptions, facts: Facts) -> Result<Vec<Kernel>> {
    validate(model)?;
    let sizes = pairs(&SEQUENCES, &TOKENS).filter(|&(count, len)| count * len <= MAX_TOKENS);
    let batches = sizes.flat_map(|(&sequences, &tokens)| {
        [false, true].map(|packed| Batch { sequences, tokens, packed })
    });
    let mut kernels = Vec::from_iter(rehearse(model, facts, &Vec::from_iter(batches))?);
    kernels.sort_by_cached_key(Kernel::to_string);
    Ok(kernels)
}

fn rehearse(model: &WarmupOptions, facts: Facts, batches: &[Batch]) -> Result<HashSet<Kernel>> {
    let gpu = Rehearsal::new(facts);
    let at_each_size = |run: fn(&Calls<'_>) -> Result<()>| {
        batches.iter().try_for_each(|&batch| run(&Calls { gpu: &gpu, model, batch }))
    };
    let (mut by_type, logits) = (Vec::new(), [model.dtype, DType::F32]);
    for operation in &model.operations {
        match operation {
            Operation::CausalConv => at_each_size(|calls| calls.conv())?,
            Operation::LinearAttention => at_each_size(|calls| calls.attention())?,
            Operation::GatedRmsNorm => at_each_size(|calls| calls.norm())?,
            Operation::DecodeStep => at_each_size(|calls| calls.step())?,
            Operation::MinPRenorm => {
                by_type.extend(logits.into_iter().flat_map(sampling::min_p_kernels))
            }
            Operation::Sample => {
                by_type.extend(logits.into_iter().flat_map(sampling::sample_kernels))
            }
            Operation::InterleavedLinear => {
                by_type.extend(projection::kernels(model.dtype, facts.arch));
            }
            _ => unreachable!("{operation:?} has no rehearsal"),
        }
    }
    Ok(gpu.launched().into_iter().chain(by_type).collect())
}

#[cfg(test)]
mod tests {
    use chunkwise_core::warmup::AttentionVariant;

    use super::*;
    use crate::Arch;

    fn gpu(arch: u32, sm_count: u32) -> Facts {
        Facts { sm_count, ..Facts::typical(Arch(arch)) }
    }

    #[test]
    fn no_other_size_needs_a_further_kernel() {
        let models = [
            (AttentionVariant::GatedDeltaRule, [16, 32, 128, 128], DType::BF16, gpu(90, 132)),
            (AttentionVariant::GatedDeltaRule, [30, 30, 96, 192], DType::F16, gpu(80, 108)),
            (AttentionVariant::GatedDeltaRule, [30, 30, 96, 192], DType::BF16, gpu(90, 132)),
            (AttentionVariant::Kda, [2, 2, 128, 128], DType::BF16, gpu(90, 132)),
            (AttentionVariant::Mamba2, [8, 64, 128, 64], DType::BF16, gpu(90, 132)),
            (AttentionVariant::GatedDeltaProduct, [24, 24, 128, 64], DType::BF16, gpu(90, 132)),
            (AttentionVariant::Gla, [4, 4, 256, 256], DType::BF16, gpu(89, 58)),
            (AttentionVariant::LinearAttention, [1, 3, 5, 7], DType::F32, gpu(120, 170)),
        ];
        let mut random = fastrand::Rng::with_seed(7);
        for (variant, sizes, dtype, facts) in models {
            let mut model = WarmupOptions::default();
            [model.key_heads, model.value_heads, model.key_dim, model.value_dim] = sizes;
            (model.variant, model.dtype, model.training) = (variant, dtype, true);
            if variant == AttentionVariant::Kda {
                (model.journal_length, model.drafts) = (Some(12), 3);
            }
            let known = kernels_of(&model, facts).unwrap();
            for _ in 0..60 {
                let [sequences, tokens] =
                    [9, 17].map(|bits| (bits as f32 * random.f32()).exp2() as usize);
                let batch = Batch { sequences, tokens, packed: random.bool() };
                for kernel in rehearse(&model, facts, &[batch]).unwrap() {
                    assert!(known.contains(&kernel), "{model:?} needs {kernel} for {batch:?}");
                }
            }
        }
    }

    #[test]
    fn only_the_named_operations_are_compiled() {
        let mut model = WarmupOptions::default();
        model.operations = vec![Operation::GatedRmsNorm, Operation::Sample];
        let names = |model: &WarmupOptions| {
            let mut names = kernels_of(model, gpu(90, 132)).unwrap();
            names.dedup_by_key(|kernel| kernel.name);
            Vec::from_iter(names.iter().map(|kernel| kernel.name))
        };
        assert_eq!(names(&model), ["norm_forward", "sample_rows"]);
        model.training = true;
        assert_eq!(names(&model), ["norm_backward", "norm_forward", "sample_rows", "sum_partials"]);
    }

    #[test]
    fn a_journal_and_drafts_choose_their_kernels() {
        let mut model = WarmupOptions::default();
        (model.journal_length, model.drafts) = (Some(24), 5);
        let kernels =
            Vec::from_iter(kernels_of(&model, gpu(90, 132)).unwrap().iter().map(Kernel::to_string));
        for words in [
            ["attention_decode_mma", "kEntries=24"],
            ["step_fused_mma", "kEntries=24"],
            ["step_fused_mma", "kStateLen=8"],
        ] {
            assert!(
                kernels.iter().any(|kernel| words.iter().all(|word| kernel.contains(word))),
                "{words:?}"
            );
        }
    }

    #[test]
    fn a_convolutions_gates_choose_its_kernels() {
        let mut model = WarmupOptions::default();
        (model.operations, model.training) = (vec![Operation::CausalConv], true);
        for gated in [false, true] {
            model.conv_gated = gated;
            let kernels = kernels_of(&model, gpu(90, 132)).unwrap();
            for name in ["conv_forward", "conv_backward", "conv_step"] {
                let is_gated =
                    |x: &Kernel| x.to_string().contains("kInputGate=true kOutputGate=true");
                assert_eq!(kernels.iter().any(|x| x.name == name && is_gated(x)), gated, "{name}");
            }
        }
    }

    #[test]
    fn the_smallest_and_the_largest_model_are_rehearsed() {
        for (heads, dim, width) in [(1, 1, 1), (1024, 256, 16)] {
            let mut model = WarmupOptions::default();
            (model.key_heads, model.value_heads, model.conv_width) = (heads, heads, width);
            (model.key_dim, model.value_dim, model.training) = (dim, dim, true);
            let kernels = kernels_of(&model, gpu(90, 132)).unwrap();
            assert!(kernels.iter().any(|kernel| kernel.name == "attention_general"));
        }
    }
}
