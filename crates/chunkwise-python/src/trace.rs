//! Reporting calls to `chunkwise.trace`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use chunkwise::Plan;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::torch::Object;

static TRACING: AtomicBool = AtomicBool::new(false);

/// Says whether any trace is open.
#[pyfunction]
pub fn set_tracing(on: bool) {
    TRACING.store(on, Relaxed);
}

/// Tells the open traces that `plan` ran on the device of `tensor`.
pub fn record(op: &str, plan: &Plan<'_>, tensor: &Object<'_>) -> PyResult<()> {
    if !TRACING.load(Relaxed) {
        return Ok(());
    }
    let (py, report) = (tensor.py(), plan.report());
    let backend = tensor.getattr("device")?.getattr("type")?;
    let fields = (op, backend, report.kernel, report.tuned, PyTuple::new(py, report.copied)?);
    py.import("chunkwise._trace")?.call_method1("record", fields).map(drop)
}
