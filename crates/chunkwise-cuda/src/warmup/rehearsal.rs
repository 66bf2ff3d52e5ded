//! A GPU that only notes which kernels are launched, and tensors on it that have no memory.

use std::collections::HashSet;
use std::ptr::without_provenance_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use chunkwise_core::{Backend, DType, Device, Result, TensorSpec, View, ViewMut};

use crate::{Cuda, Facts, FaultRecord, Gpu, Kernel, Launch, Stream, TensorMap, TensorMapSpec};

/// Addresses are handed out in turn from this many regions of 2^48 bytes. The calls on one batch
/// share some tensors, so it must be more than all of them have together.
const REGIONS: usize = 1 << 14;

pub(super) struct Rehearsal {
    facts: Facts,
    launched: Mutex<HashSet<Kernel>>,
    tensors: AtomicUsize,
}

/// A dense tensor whose last axis is the fastest.
pub(super) fn dense(shape: &[usize], dtype: DType) -> TensorSpec {
    TensorSpec::contiguous(shape, dtype, Device::Cuda(0))
}

/// A dense tensor in which `axis` is the fastest, and the others keep their order.
pub(super) fn dense_along(axis: usize, shape: &[usize], dtype: DType) -> TensorSpec {
    let mut stored = shape.to_vec();
    stored[axis..].rotate_left(1);
    let mut spec = dense(&stored, dtype);
    spec.shape[axis..].rotate_right(1);
    spec.strides[axis..].rotate_right(1);
    spec
}

impl Rehearsal {
    pub fn new(facts: Facts) -> Self {
        Self { facts, launched: Mutex::default(), tensors: AtomicUsize::new(0) }
    }

    fn address(&self) -> *mut u8 {
        let region = 1 + self.tensors.fetch_add(1, Relaxed) % REGIONS;
        without_provenance_mut(region << (usize::BITS - REGIONS.ilog2() - 2))
    }

    pub fn input(&self, spec: &TensorSpec) -> Result<View<'static>> {
        let TensorSpec { shape, strides, dtype, device, .. } = spec;
        // SAFETY: the host never follows an address on a GPU, and this GPU runs nothing.
        unsafe { View::from_raw_parts(self.address(), *dtype, *device, shape, strides) }
    }

    pub fn output(&self, spec: &TensorSpec) -> Result<ViewMut<'static>> {
        let TensorSpec { shape, strides, dtype, device, .. } = spec;
        // SAFETY: as in `input`.
        unsafe { ViewMut::from_raw_parts(self.address(), *dtype, *device, shape, strides) }
    }

    /// One for each spec that there is.
    pub fn outputs<const N: usize>(
        &self,
        specs: [Option<TensorSpec>; N],
    ) -> Result<[Option<ViewMut<'static>>; N]> {
        let mut views = [const { None }; N];
        for (view, spec) in views.iter_mut().zip(specs) {
            *view = spec.map(|spec| self.output(&spec)).transpose()?;
        }
        Ok(views)
    }

    /// Plans a problem that is made of this GPU's tensors, and notes its launches.
    pub fn run<P>(&self, problem: P) -> Result<()>
    where
        for<'g> Cuda<'g>: Backend<P>,
    {
        let faults = &FaultRecord::default();
        let plan = Cuda { gpu: self, stream: Stream::default(), faults }.plan(&problem)?;
        // SAFETY: as in `input`.
        unsafe { plan.run(&problem, self.address()) }
    }

    pub fn launched(self) -> HashSet<Kernel> {
        self.launched.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Gpu for Rehearsal {
    fn facts(&self) -> Facts {
        self.facts
    }

    fn tensor_map(&self, _: &TensorMapSpec) -> Result<TensorMap> {
        Ok(TensorMap([0; 16]))
    }

    unsafe fn launch(&self, _: Stream, kernel: &Kernel, _: &Launch, _: *const u8) -> Result<()> {
        self.launched.lock().unwrap_or_else(PoisonError::into_inner).insert(kernel.clone());
        Ok(())
    }

    unsafe fn zero(&self, _: Stream, _: *mut u8, _: usize) -> Result<()> {
        Ok(())
    }
}
