//! The forward pass. A task is a run of rows.

use std::ops::Range;

use chunkwise_core::norm::{NormInputs, NormProblem, RowAxes};
use chunkwise_core::{Backend, Plan, Report, Result};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::{Line, activate, dot, vector};
use crate::Cpu;
use crate::tasks::Tasks;

const ELEMENTS_PER_TASK: usize = 1 << 15;

struct Forward<'e> {
    level: Level,
    rows_per_task: usize,
    tasks: Tasks<'e>,
}

impl Backend<NormProblem> for Cpu<'_> {
    fn plan<'s>(self, problem: &NormProblem) -> Result<Box<dyn Plan<NormProblem> + 's>>
    where
        Self: 's,
    {
        let inputs = &problem.inputs;
        let rows_per_task = ELEMENTS_PER_TASK.div_ceil(inputs.width.max(1));
        let count = if inputs.x.is_empty() { 0 } else { inputs.rows.div_ceil(rows_per_task) };
        let floats = Line::floats(inputs.width).saturating_mul(4);
        let tasks = Tasks::new(self.executor, count, inputs.x.len(), floats);
        Ok(Box::new(Forward { level: self.level, rows_per_task, tasks }))
    }
}

impl Plan<NormProblem> for Forward<'_> {
    fn report(&self) -> Report {
        Report::new("norm_forward", true)
    }

    fn scratch_bytes(&self) -> usize {
        self.tasks.scratch_bytes()
    }

    unsafe fn run(&self, problem: &NormProblem, scratch: *mut u8) -> Result<()> {
        let inputs = &problem.inputs;
        let axes = RowAxes::new(inputs, [&inputs.x, &inputs.gate, &problem.out].map(Some))?;
        // SAFETY: the caller keeps the tensors alive, and each task runs once, on rows of its own.
        unsafe {
            self.tasks.run(scratch, &|task, floats| {
                let first = task * self.rows_per_task;
                let rows = first..inputs.rows.min(first + self.rows_per_task);
                dispatch!(self.level, simd => write_rows(simd, inputs, &axes, rows, floats))
            });
        }
        Ok(())
    }
}

/// `axes` are those of x, the gate and the output.
///
/// # Safety
/// The problem's tensors are alive, and no other thread has these rows.
#[inline(always)]
unsafe fn write_rows<S: Simd>(
    simd: S,
    inputs: &NormInputs,
    axes: &RowAxes<3>,
    rows: Range<usize>,
    scratch: &mut [f32],
) {
    let lanes = S::f32s::LEN;
    let [Some(x), Some(gate), out] = &axes.tensors else { unreachable!("inputs are given") };
    let [mut x_line, mut gate_line, mut weight, y] = Line::several(scratch, inputs.width);
    let inverse_rms = |squares: f32| (squares / inputs.width as f32 + inputs.eps).sqrt().recip();
    // SAFETY: the caller's contract.
    unsafe {
        for row in rows.clone() {
            if row == rows.start || inputs.groups > 1 {
                weight.load_weight(simd, inputs, row);
            }
            let (index, weight) = (axes.index(row), &*weight.values);
            let (x, gate) = (x_line.read(simd, x, &index), gate_line.read(simd, gate, &index));
            if inputs.gate_first {
                for (i, y) in y.values.chunks_exact_mut(lanes).enumerate() {
                    let (gated, _) = activate(simd, vector(simd, gate, i * lanes), inputs.silu);
                    (vector(simd, x, i * lanes) * gated).store_slice(y);
                }
                let scale = inverse_rms(dot(simd, y.values, y.values));
                y.values.iter_mut().zip(weight).for_each(|(y, weight)| *y = *y * scale * weight);
            } else {
                let scale = inverse_rms(dot(simd, x, x));
                for (i, y) in y.values.chunks_exact_mut(lanes).enumerate() {
                    let at = i * lanes;
                    let (gated, _) = activate(simd, vector(simd, gate, at), inputs.silu);
                    (vector(simd, x, at) * scale * vector(simd, weight, at) * gated).store_slice(y);
                }
            }
            y.store(simd, out.as_ref(), &index);
        }
    }
}
