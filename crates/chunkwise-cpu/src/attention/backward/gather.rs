//! The gradients that no single head owns: those of grouped queries and keys, of what all tokens
//! share, and of padding.

use std::ops::Range;

use chunkwise_core::attention::{AttentionBackwardProblem, MAX_KEY_DIM, MAX_VALUE_DIM};
use chunkwise_core::{DType, Device, Result, ScratchLayout, Strided, TensorSpec};
use fearless_simd::{Level, Simd, dispatch};

use super::results::{PartialSums, undo_norm};
use crate::Cpu;
use crate::rows::Row;
use crate::tasks::Tasks;

const TOKENS_PER_TASK: usize = 32;

pub(super) struct Gather<'e> {
    level: Level,
    tasks: Tasks<'e>,
    /// The [`PartialSums`], each with its offset in the scratch memory.
    places: [Option<(usize, TensorSpec)>; 4],
}

impl<'e> Gather<'e> {
    pub fn new(
        cpu: Cpu<'e>,
        problem: &AttentionBackwardProblem,
        layout: &mut ScratchLayout,
    ) -> Self {
        let (inputs, gradients) = (&problem.inputs.forward, &problem.gradients);
        let (sequences, heads, key_dim) = (&inputs.sequences, inputs.value_heads, inputs.key_dim);
        let mut place = |wanted: Option<Strided>, shape: &[usize]| {
            let spec = wanted.map(|_| TensorSpec::contiguous(shape, DType::F32, Device::Cpu))?;
            Some((layout.reserve(spec.bytes()), spec))
        };
        let grouped = heads > inputs.key_heads;
        let keys = [sequences.batch, sequences.tokens, heads, key_dim, inputs.updates];
        let [q, k] = [(gradients.q, 4), (gradients.k, inputs.k.shape().len())]
            .map(|(wanted, axes)| place(wanted.filter(|_| grouped), &keys[..axes]));
        let skip = place(gradients.skip, &[sequences.count, heads, inputs.value_dim]);
        let fixed_decay = gradients.log_decay.filter(|gradient| gradient.shape().len() == 1);
        let per_channel = inputs.decay.is_some_and(|decay| decay.per_channel);
        let shape = [sequences.count, heads, 1 + if per_channel { key_dim } else { 1 }];
        let sums = place(fixed_decay.or(gradients.a_log).or(gradients.dt_bias), &shape);
        let tokens = if grouped || sequences.offsets.is_some() {
            sequences.batch * sequences.tokens
        } else {
            0
        };
        let work = if grouped { tokens.saturating_mul(heads).saturating_mul(key_dim) } else { 0 };
        let tasks = Tasks::new(cpu.executor, tokens.div_ceil(TOKENS_PER_TASK), work, 0);
        Self { level: cpu.level, tasks, places: [q, k, sums, skip] }
    }

    pub fn partials(&self, scratch: *mut u8) -> Result<PartialSums> {
        let [q, k, sums, skip] = self.places.each_ref().map(|place| {
            place.as_ref().map(|(offset, spec)| spec.at(scratch.wrapping_add(*offset))).transpose()
        });
        Ok(PartialSums { query_and_key: [q?, k?], sums: sums?, skip: skip? })
    }

    /// # Safety
    /// The tensors of the `problem` that this was made for are alive, and the `partials` are complete.
    pub unsafe fn run(&self, problem: &AttentionBackwardProblem, partials: &PartialSums) {
        let sequences = &problem.inputs.forward.sequences;
        let task = |task: usize, _: &mut [f32]| {
            let first = task * TOKENS_PER_TASK;
            let positions =
                first..(first + TOKENS_PER_TASK).min(sequences.batch * sequences.tokens);
            // SAFETY: the caller's contract, and each task has its own tokens.
            dispatch!(self.level, simd => unsafe { finish_tokens(simd, problem, partials, positions) })
        };
        // SAFETY: the caller's contract, and the tasks need no scratch memory.
        unsafe {
            self.tasks.run(std::ptr::null_mut(), &task);
            if let Some(sums) = &partials.sums {
                dispatch!(self.level, simd => add_sequences(simd, problem, sums));
            }
            if let (Some(sums), Some(gradient)) = (&partials.skip, &problem.gradients.skip) {
                dispatch!(self.level, simd => add_skips(simd, sums, gradient));
            }
        }
    }
}

/// # Safety
/// As for [`Gather::run`], and those `positions` of the `B * T` are the caller's to write.
#[inline(always)]
unsafe fn finish_tokens<S: Simd>(
    simd: S,
    problem: &AttentionBackwardProblem,
    partials: &PartialSums,
    positions: Range<usize>,
) {
    let (inputs, gradients) = (&problem.inputs.forward, &problem.gradients);
    let (key_dim, group) = (inputs.key_dim, inputs.value_heads / inputs.key_heads);
    // SAFETY: the caller's contract.
    let padding = unsafe { inputs.sequences.padding() };
    let (mut sum, mut buffer) = ([0.0; MAX_KEY_DIM], [0.0; MAX_KEY_DIM]);
    let (sum, buffer) = (&mut sum[..key_dim], &mut buffer[..key_dim]);
    for position in positions {
        let (row, token) = (position / inputs.sequences.tokens, position % inputs.sequences.tokens);
        if padding.contains(&token) {
            // Each of these is `[B, T, heads, columns, updates]`, or lacks the last axes.
            let all = [gradients.q, gradients.k, gradients.v, gradients.log_decay, gradients.beta];
            for tensor in all.iter().flatten().filter(|tensor| tensor.shape().len() > 1) {
                let [columns, updates] =
                    [3, 4].map(|axis| tensor.shape().get(axis).map_or(1, |&len| len));
                for (head, update) in
                    (0..tensor.shape()[2]).flat_map(|h| (0..updates).map(move |j| (h, j)))
                {
                    let zeros = Row::new(tensor, &[row, token, head, 0, update], 3);
                    // SAFETY: the caller's contract, and the row is that long.
                    unsafe { zeros.store(simd, &[0.0; MAX_VALUE_DIM][..columns]) };
                }
            }
            continue;
        }
        let pairs = [(&inputs.q, &gradients.q), (&inputs.k, &gradients.k)];
        for ((input, gradient), partial) in pairs.into_iter().zip(&partials.query_and_key) {
            let (Some(gradient), Some(partial)) = (gradient, partial) else { continue };
            let updates = input.shape().get(4).map_or(1, |&len| len);
            for (key_head, update) in
                (0..inputs.key_heads).flat_map(|h| (0..updates).map(move |j| (h, j)))
            {
                let at = |tensor, head| Row::new(tensor, &[row, token, head, 0, update], 3);
                sum.fill(0.0);
                // SAFETY: the caller's contract, and all these rows are K long.
                unsafe {
                    for head in key_head * group..(key_head + 1) * group {
                        let part = at(partial, head).read(simd, buffer);
                        sum.iter_mut().zip(part).for_each(|(sum, part)| *sum += part);
                    }
                    if let Some(eps) = inputs.norm_eps {
                        undo_norm(simd, at(input, key_head), eps, sum);
                    }
                    at(gradient, key_head).store(simd, sum);
                }
            }
        }
    }
}

/// # Safety
/// As for [`Gather::run`].
#[inline(always)]
unsafe fn add_sequences<S: Simd>(simd: S, problem: &AttentionBackwardProblem, sums: &Strided) {
    let (gradients, shape) = (&problem.gradients, sums.shape());
    let fixed_decay = gradients.log_decay.filter(|gradient| gradient.shape().len() == 1);
    for head in 0..shape[1] {
        let mut totals = [0.0; 1 + MAX_KEY_DIM];
        for sequence in 0..shape[0] {
            for (column, total) in totals[..shape[2]].iter_mut().enumerate() {
                // SAFETY: the caller's contract, and the index is inside the shape.
                *total += f64::from(unsafe { sums.read_float(&[sequence, head, column]) });
            }
        }
        let (rounded, all_channels) =
            (totals.map(|x| x as f32), [totals[1..].iter().sum::<f64>() as f32]);
        let by_channel = gradients.dt_bias.is_some_and(|bias| bias.shape().len() == 2);
        let bias = if by_channel { &rounded[1..shape[2]] } else { &all_channels };
        for (tensor, values) in [
            (gradients.a_log, &rounded[..1]),
            (gradients.dt_bias, bias),
            (fixed_decay, &all_channels),
        ] {
            let Some(tensor) = tensor else { continue };
            // SAFETY: the caller's contract, and a head has that many values in the tensor.
            unsafe { Row::new(&tensor, &[head], tensor.shape().len() - 1).store(simd, values) };
        }
    }
}

/// Adds up `sums`, which is `[N, HV, V]`, into the `gradient` of the skip.
///
/// # Safety
/// As for [`Gather::run`].
#[inline(always)]
unsafe fn add_skips<S: Simd>(simd: S, sums: &Strided, gradient: &Strided) {
    let &[sequences, heads, columns] = sums.shape() else { unreachable!("it has three axes") };
    let width = if gradient.shape().len() == 2 { 1 } else { columns };
    for (head, first) in (0..heads).flat_map(|h| (0..columns).step_by(width).map(move |c| (h, c))) {
        let terms = (0..sequences).flat_map(|n| (first..first + width).map(move |c| [n, head, c]));
        // SAFETY: the caller's contract, and the indices are inside the shapes.
        unsafe {
            let total: f64 = terms.map(|index| f64::from(sums.read_float(&index))).sum();
            Row::new(gradient, &[head, first], 0).store(simd, &[total as f32]);
        }
    }
}
