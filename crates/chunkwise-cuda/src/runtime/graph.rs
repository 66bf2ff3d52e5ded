//! The driver's graphs, captured on a stream of their own.

use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use chunkwise_core::{Error, Result};
use cudarc::driver::sys::{self, CUstreamCaptureMode, CUstreamCaptureStatus};

use super::DeviceHandle;
use super::driver::call;
use crate::{Graph, Stream};

const RELAXED: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;

pub(super) struct DriverGraph {
    device: &'static DeviceHandle,
    /// The driver does not lock a graph.
    executable: Mutex<sys::CUgraphExec>,
}

// SAFETY: any thread may use a graph, one at a time.
unsafe impl Send for DriverGraph {}
// SAFETY: as for `Send`.
unsafe impl Sync for DriverGraph {}

/// Runs `work` in the device's context. Making or destroying a graph would otherwise spoil a capture
/// that the program has begun, on any thread.
fn aside<T>(device: &DeviceHandle, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (_entered, mut mode) = (device.enter()?, RELAXED);
    // SAFETY: the driver has started.
    let mut exchange = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
    exchange()?;
    let outcome = work();
    exchange().and(outcome)
}

/// A kernel holds mere addresses. Another node may hold on to an allocation, which can be freed and
/// made anew between two launches.
///
/// # Safety
/// The graph is alive.
unsafe fn require_only_kernels(graph: sys::CUgraph) -> Result<()> {
    const KERNEL: sys::CUgraphNodeType = sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL;
    let (mut count, mut kind) = (0, KERNEL);
    // SAFETY: the caller's contract, and `nodes` has `count` entries.
    unsafe {
        call!(cuGraphGetNodes(graph, null_mut(), &mut count))?;
        let mut nodes = vec![null_mut(); count];
        call!(cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count))?;
        for node in nodes {
            call!(cuGraphNodeGetType(node, &mut kind))?;
            if kind != KERNEL {
                return Err(Error::Runtime("a graph may hold only kernels".into()));
            }
        }
    }
    Ok(())
}

impl DriverGraph {
    pub fn capture(
        device: &'static DeviceHandle,
        queue: &dyn Fn(Stream) -> Result<()>,
    ) -> Result<Self> {
        let (mut stream, mut graph, mut executable) = (null_mut(), null_mut(), null_mut());
        // SAFETY: the context is current. Nothing runs on the stream, and each handle is used only
        // once the driver has given it.
        aside(device, || unsafe {
            call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
            let outcome = call!(cuStreamBeginCapture_v2(stream, RELAXED)).and_then(|()| {
                let queued = queue(Stream::from_raw(stream.cast()));
                queued.and(call!(cuStreamEndCapture(stream, &mut graph)))?;
                require_only_kernels(graph)?;
                call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0))
            });
            if !graph.is_null() {
                let _ = sys::cuGraphDestroy(graph);
            }
            let _ = sys::cuStreamDestroy_v2(stream);
            outcome
        })?;
        Ok(Self { device, executable: Mutex::new(executable) })
    }
}

impl Graph for DriverGraph {
    unsafe fn launch(&self, stream: Stream) -> Result<bool> {
        const IDLE: CUstreamCaptureStatus = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (_entered, stream, mut status) = (self.device.enter()?, stream.raw().cast(), IDLE);
        let executable = self.executable.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the context is current, and the caller vouches for the rest.
        unsafe {
            if call!(cuStreamIsCapturing(stream, &mut status)).is_err() || status != IDLE {
                return Ok(false);
            }
            call!(cuGraphLaunch(*executable, stream)).map(|()| true)
        }
    }
}

impl Drop for DriverGraph {
    fn drop(&mut self) {
        let executable = *self.executable.get_mut().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: nothing else has it, and the driver lets its queued launches finish.
        let _ = aside(self.device, || unsafe { call!(cuGraphExecDestroy(executable)) });
    }
}
