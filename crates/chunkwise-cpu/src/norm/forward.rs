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
    inputs: NormInputs,
    /// x, the gate and the output.
    axes: RowAxes<3>,
    level: Level,
    rows_per_task: usize,
    tasks: Tasks<'e>,
}

impl Backend<NormProblem> for Cpu<'_> {
    fn plan<'s>(self, problem: NormProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        let inputs = problem.inputs;
        let axes = RowAxes::new(&inputs, [&inputs.x, &inputs.gate, &problem.out].map(Some))?;
        let rows_per_task = ELEMENTS_PER_TASK.div_ceil(inputs.width.max(1));
        let count = if inputs.x.is_empty() { 0 } else { inputs.rows.div_ceil(rows_per_task) };
        let floats = Line::floats(inputs.width).saturating_mul(4);
        let tasks = Tasks::new(self.executor, count, inputs.x.len(), floats);
        Ok(Box::new(Forward { inputs, axes, level: self.level, rows_per_task, tasks }))
    }
}

impl Plan for Forward<'_> {
    fn report(&self) -> Report {
        Report::new("norm_forward", true)
    }

    fn scratch_bytes(&self) -> usize {
        self.tasks.scratch_bytes()
    }

    unsafe fn run(&self, scratch: *mut u8) -> Result<()> {
        // SAFETY: the caller keeps the tensors alive, and each task runs once, on rows of its own.
        unsafe {
            self.tasks.run(scratch, &|task, floats| {
                let first = task * self.rows_per_task;
                let rows = first..self.inputs.rows.min(first + self.rows_per_task);
                dispatch!(self.level, simd => self.write_rows(simd, rows, floats))
            });
        }
        Ok(())
    }
}

impl Forward<'_> {
    /// # Safety
    /// The problem's tensors are alive, and no other thread has these rows.
    #[inline(always)]
    unsafe fn write_rows<S: Simd>(&self, simd: S, rows: Range<usize>, scratch: &mut [f32]) {
        let (inputs, lanes) = (&self.inputs, S::f32s::LEN);
        let [Some(x), Some(gate), out] = &self.axes.tensors else {
            unreachable!("inputs are given")
        };
        let [mut x_line, mut gate_line, mut weight_line, y] = Line::several(scratch, inputs.width);
        // SAFETY: the caller's contract.
        unsafe {
            let weight = weight_line.read_weight(simd, inputs.weight.as_ref());
            for index in rows.map(|row| self.axes.index(row)) {
                let (x, gate) = (x_line.read(simd, x, &index), gate_line.read(simd, gate, &index));
                let scale = (dot(simd, x, x) / inputs.width as f32 + inputs.eps).sqrt().recip();
                for (i, y) in y.values.chunks_exact_mut(lanes).enumerate() {
                    let at = i * lanes;
                    let (gated, _) = activate(simd, vector(simd, gate, at), inputs.silu);
                    (vector(simd, x, at) * scale * vector(simd, weight, at) * gated).store_slice(y);
                }
                y.store(simd, out.as_ref(), &index);
            }
        }
    }
}
