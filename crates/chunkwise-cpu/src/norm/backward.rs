//! The backward pass. A task is the rows that share a partial sum of the weight's gradient. With
//! m = d_out * weight * a(gate):
//!
//! ```text
//! d_x = r (m - n mean(m n))      d_gate = d_out * n * weight * a'(gate)
//! d_weight = sum over rows of d_out * n * a(gate)
//! ```

use std::ops::Range;
use std::sync::atomic::{AtomicPtr, Ordering};

use chunkwise_core::norm::{NormBackwardProblem, NormInputs, RowAxes};
use chunkwise_core::{Backend, Plan, Report, Result, ScratchLayout, Strided};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::{Line, activate, dot, vector};
use crate::Cpu;
use crate::partials::Partials;
use crate::rows::Row;
use crate::tasks::Tasks;

/// The fewest rows per partial sum, which keep its memory near 2% of the inputs'.
const ROWS_PER_PARTIAL: usize = 32;

/// Rows are summed in runs of this many first, so that a partial sum takes few roundings.
const ROWS_PER_RUN: usize = 128;

const LINES: usize = 7;

struct Backward<'e> {
    inputs: NormInputs,
    /// x, the gate, d_out, d_x and d_gate.
    axes: RowAxes<5>,
    d_weight: Option<Strided>,
    level: Level,
    tasks: Tasks<'e>,
    partials: Partials,
    scratch_bytes: usize,
}

impl Backend<NormBackwardProblem> for Cpu<'_> {
    fn plan<'s>(self, problem: NormBackwardProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        let (inputs, gradients) = (problem.inputs.forward, &problem.gradients);
        let [x, gate, d_out] = [&inputs.x, &inputs.gate, &problem.inputs.d_out].map(Some);
        let axes =
            RowAxes::new(&inputs, [x, gate, d_out, gradients.x.as_ref(), gradients.gate.as_ref()])?;
        let rows = if inputs.width == 0 { 0 } else { inputs.rows };
        let (most, len) = (rows / ROWS_PER_PARTIAL, Line::floats(inputs.width));
        let (count, work) = (Partials::count(rows, most), inputs.x.len().saturating_mul(2));
        let tasks = Tasks::new(self.executor, count, work, len.saturating_mul(LINES));
        let mut layout = ScratchLayout::default();
        layout.reserve(tasks.scratch_bytes());
        let partials = Partials::new(&mut layout, rows, most, len);
        let (d_weight, level, scratch_bytes) = (gradients.weight, self.level, layout.bytes());
        Ok(Box::new(Backward { inputs, axes, d_weight, level, tasks, partials, scratch_bytes }))
    }
}

impl Plan for Backward<'_> {
    fn report(&self) -> Report {
        Report::new("norm_backward", true)
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    unsafe fn run(&self, scratch: *mut u8) -> Result<()> {
        let (shared, width) = (AtomicPtr::new(scratch), self.inputs.width);
        // SAFETY: the caller keeps the tensors alive. Each task runs once, and has its own rows and
        // partial sum.
        unsafe {
            self.tasks.run(scratch, &|task, floats| {
                let sums = self.partials.part(
                    shared.load(Ordering::Relaxed),
                    task,
                    0..Line::floats(width),
                );
                sums.fill(0.0);
                let rows = self.partials.items(task);
                for first in rows.clone().step_by(ROWS_PER_RUN) {
                    let run = first..rows.end.min(first + ROWS_PER_RUN);
                    dispatch!(self.level, simd => self.write_rows(simd, run, sums, floats));
                }
            });
            if let Some(d_weight) = &self.d_weight {
                let total = &self.partials.total(scratch)[..width];
                dispatch!(self.level, simd => Row::new(d_weight, &[], 0).store(simd, total));
            }
        }
        Ok(())
    }
}

impl Backward<'_> {
    /// # Safety
    /// The problem's tensors are alive, and no other thread has these rows.
    #[inline(always)]
    unsafe fn write_rows<S: Simd>(
        &self,
        simd: S,
        rows: Range<usize>,
        sums: &mut [f32],
        scratch: &mut [f32],
    ) {
        let (inputs, lanes) = (&self.inputs, S::f32s::LEN);
        let [Some(x), Some(gate), Some(d_out), d_x, d_gate] = &self.axes.tensors else {
            unreachable!("inputs are given")
        };
        let [mut x_line, mut gate_line, mut d_out_line, mut weight_line, m, through_gate, d_weight] =
            Line::several::<LINES>(scratch, inputs.width);
        d_weight.values.fill(0.0);
        // SAFETY: the caller's contract.
        unsafe {
            let weight = weight_line.read_weight(simd, inputs.weight.as_ref());
            for index in rows.map(|row| self.axes.index(row)) {
                let (x, gate) = (x_line.read(simd, x, &index), gate_line.read(simd, gate, &index));
                let d_out = d_out_line.read(simd, d_out, &index);
                let scale = (dot(simd, x, x) / inputs.width as f32 + inputs.eps).sqrt().recip();
                for at in (0..x.len() / lanes).map(|i| i * lanes) {
                    let (value, slope) = activate(simd, vector(simd, gate, at), inputs.silu);
                    let (normed, weight) = (vector(simd, x, at) * scale, vector(simd, weight, at));
                    let (d_out, part) = (vector(simd, d_out, at), at..at + lanes);
                    (d_out * value * weight).store_slice(&mut m.values[part.clone()]);
                    (d_out * slope * weight * normed)
                        .store_slice(&mut through_gate.values[part.clone()]);
                    let sum = (d_out * value).mul_add(normed, vector(simd, d_weight.values, at));
                    sum.store_slice(&mut d_weight.values[part]);
                }
                let mean = dot(simd, m.values, x) * scale / inputs.width as f32;
                m.values.iter_mut().zip(x).for_each(|(m, x)| *m = scale * (*m - x * scale * mean));
                m.store(simd, d_x.as_ref(), &index);
                through_gate.store(simd, d_gate.as_ref(), &index);
            }
        }
        sums.iter_mut().zip(d_weight.values).for_each(|(sum, part)| *sum += *part);
    }
}
