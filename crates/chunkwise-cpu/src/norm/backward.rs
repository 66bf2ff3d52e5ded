//! The backward pass. A task is the rows that share a partial sum of the weight's gradient. With
//! m = d_out * weight * a(gate):
//!
//! ```text
//! d_x = r (m - n mean(m n))      d_gate = d_out * n * weight * a'(gate)
//! d_weight = sum over rows of d_out * n * a(gate)
//! ```
//!
//! With the gate first, m = d_out * weight, and `r (m - n mean(m n))` is the gradient of
//! `x * a(gate)`.

use std::ops::Range;
use std::sync::atomic::{AtomicPtr, Ordering};

use chunkwise_core::norm::{NormBackwardProblem, NormInputs, RowAxes};
use chunkwise_core::{Backend, Plan, Report, Result, ScratchLayout};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::{Line, activate, dot, group_row, vector};
use crate::Cpu;
use crate::partials::Partials;
use crate::tasks::Tasks;

/// The fewest rows per partial sum, which keep its memory near 2% of the inputs'.
const ROWS_PER_PARTIAL: usize = 32;

/// Rows are summed in runs of this many first, so that a partial sum takes few roundings.
const ROWS_PER_RUN: usize = 128;

const LINES: usize = 8;

struct Backward<'e> {
    level: Level,
    tasks: Tasks<'e>,
    partials: Partials,
    scratch_bytes: usize,
}

impl Backend<NormBackwardProblem> for Cpu<'_> {
    fn plan<'s>(
        self,
        problem: &NormBackwardProblem,
    ) -> Result<Box<dyn Plan<NormBackwardProblem> + 's>>
    where
        Self: 's,
    {
        let inputs = &problem.inputs.forward;
        // The rows of each group.
        let rows = if inputs.x.is_empty() { 0 } else { inputs.rows / inputs.groups };
        let (most, len) = (rows / ROWS_PER_PARTIAL, Line::floats(inputs.width));
        let (count, work) = (Partials::count(rows, most), inputs.x.len().saturating_mul(2));
        let tasks = Tasks::new(self.executor, count, work, len.saturating_mul(LINES));
        let mut layout = ScratchLayout::default();
        layout.reserve(tasks.scratch_bytes());
        let partials = Partials::new(&mut layout, rows, most, len.saturating_mul(inputs.groups));
        Ok(Box::new(Backward { level: self.level, tasks, partials, scratch_bytes: layout.bytes() }))
    }
}

impl Plan<NormBackwardProblem> for Backward<'_> {
    fn report(&self) -> Report {
        Report::new("norm_backward", true)
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    unsafe fn run(&self, problem: &NormBackwardProblem, scratch: *mut u8) -> Result<()> {
        let (inputs, gradients) = (&problem.inputs.forward, &problem.gradients);
        let [x, gate, d_out] = [&inputs.x, &inputs.gate, &problem.inputs.d_out].map(Some);
        let axes =
            RowAxes::new(inputs, [x, gate, d_out, gradients.x.as_ref(), gradients.gate.as_ref()])?;
        let (shared, len) = (AtomicPtr::new(scratch), Line::floats(inputs.width));
        let groups = if len == 0 { 0 } else { inputs.groups };
        // SAFETY: the caller keeps the tensors alive. Each task runs once, and has its own rows and
        // partial sum.
        unsafe {
            self.tasks.run(scratch, &|task, floats| {
                for group in 0..groups {
                    let part = group * len..(group + 1) * len;
                    let sums = self.partials.part(shared.load(Ordering::Relaxed), task, part);
                    sums.fill(0.0);
                    let rows = self.partials.items(task);
                    for first in rows.clone().step_by(ROWS_PER_RUN) {
                        let run = (group, first..rows.end.min(first + ROWS_PER_RUN));
                        dispatch!(self.level, simd => write_rows(simd, inputs, &axes, run, sums, floats));
                    }
                }
            });
            if let Some(d_weight) = &gradients.weight {
                let totals = self.partials.total(scratch);
                for group in 0..groups {
                    let total = &totals[group * len..][..inputs.width];
                    dispatch!(self.level, simd => group_row(d_weight, group).store(simd, total));
                }
            }
        }
        Ok(())
    }
}

/// Takes some `rows` of one `group`. `axes` are those of x, the gate, d_out, d_x and d_gate.
///
/// # Safety
/// The problem's tensors are alive, and no other thread has these rows.
#[inline(always)]
unsafe fn write_rows<S: Simd>(
    simd: S,
    inputs: &NormInputs,
    axes: &RowAxes<5>,
    (group, rows): (usize, Range<usize>),
    sums: &mut [f32],
    scratch: &mut [f32],
) {
    let (lanes, width) = (S::f32s::LEN, inputs.width as f32);
    let [Some(x), Some(gate), Some(d_out), d_x, d_gate] = &axes.tensors else {
        unreachable!("inputs are given")
    };
    let [mut x_line, mut gate_line, mut d_out_line, mut weight, m, through_gate, d_weight, gated_x] =
        Line::several::<LINES>(scratch, inputs.width);
    d_weight.values.fill(0.0);
    // SAFETY: the caller's contract.
    unsafe {
        weight.load_weight(simd, inputs, group);
        let weight = &*weight.values;
        for index in rows.map(|row| axes.index(row * inputs.groups + group)) {
            let (x, gate) = (x_line.read(simd, x, &index), gate_line.read(simd, gate, &index));
            let (d_out, vectors) =
                (d_out_line.read(simd, d_out, &index), (0..x.len()).step_by(lanes));
            if inputs.gate_first {
                // `m` and `through_gate` first hold the derivatives of `x * a(gate)`.
                let mut weighted = S::f32s::splat(simd, 0.0);
                for at in vectors.clone() {
                    let (value, slope) = activate(simd, vector(simd, gate, at), inputs.silu);
                    let (x, part) = (vector(simd, x, at), at..at + lanes);
                    (x * value).store_slice(&mut gated_x.values[part.clone()]);
                    value.store_slice(&mut m.values[part.clone()]);
                    (x * slope).store_slice(&mut through_gate.values[part]);
                    weighted += vector(simd, d_out, at) * vector(simd, weight, at) * x * value;
                }
                let scale =
                    (dot(simd, gated_x.values, gated_x.values) / width + inputs.eps).sqrt().recip();
                let mean = weighted.reduce_sum() * scale / width;
                for at in vectors {
                    let (normed, d_out) =
                        (vector(simd, gated_x.values, at) * scale, vector(simd, d_out, at));
                    let d_gated = (d_out * vector(simd, weight, at) - normed * mean) * scale;
                    for line in [&mut *m.values, &mut *through_gate.values] {
                        (vector(simd, line, at) * d_gated).store_slice(&mut line[at..at + lanes]);
                    }
                    let sum = d_out.mul_add(normed, vector(simd, d_weight.values, at));
                    sum.store_slice(&mut d_weight.values[at..at + lanes]);
                }
            } else {
                let scale = (dot(simd, x, x) / width + inputs.eps).sqrt().recip();
                for at in vectors {
                    let (value, slope) = activate(simd, vector(simd, gate, at), inputs.silu);
                    let (normed, weight) = (vector(simd, x, at) * scale, vector(simd, weight, at));
                    let (d_out, part) = (vector(simd, d_out, at), at..at + lanes);
                    (d_out * value * weight).store_slice(&mut m.values[part.clone()]);
                    (d_out * slope * weight * normed)
                        .store_slice(&mut through_gate.values[part.clone()]);
                    let sum = (d_out * value).mul_add(normed, vector(simd, d_weight.values, at));
                    sum.store_slice(&mut d_weight.values[part]);
                }
                let mean = dot(simd, m.values, x) * scale / width;
                m.values.iter_mut().zip(x).for_each(|(m, x)| *m = scale * (*m - x * scale * mean));
            }
            m.store(simd, d_x.as_ref(), &index);
            through_gate.store(simd, d_gate.as_ref(), &index);
        }
    }
    sums.iter_mut().zip(d_weight.values).for_each(|(sum, part)| *sum += *part);
}
