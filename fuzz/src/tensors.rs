//! The tensors of one call. On the CPU each has an allocation of just its size, and the call runs, so
//! the address sanitizer sees any stray access. On a GPU they have no memory and any size.

use std::alloc::{self, Layout};
use std::cell::RefCell;
use std::ptr::without_provenance_mut;

use chunkwise_core::{
    Backend, DType, Device, Error, Plan, Result, SCRATCH_ALIGNMENT, Strided, TensorSpec, View,
    ViewMut,
};
use chunkwise_cpu::{Cpu, levels};
use chunkwise_cuda::{Arch, Cuda, Facts, Stream};

use crate::Choices;
use crate::gpu::Idle;

/// Of a tensor on the CPU, so that a call is quick.
const MAX_ELEMENTS: usize = 1 << 15;
const MAX_SCRATCH_BYTES: usize = 1 << 26;
/// A GPU's address space. Tensors with strides of 0 can still have far more elements.
const MAX_GPU_BYTES: usize = 1 << 48;
const FLOATS: [DType; 3] = [DType::BF16, DType::F32, DType::F16];

pub struct Tensors<'a> {
    choices: &'a Choices<'a>,
    gpu: Option<Idle>,
    usual: DType,
    made: RefCell<Vec<Strided>>,
    allocations: RefCell<Vec<(*mut u8, Layout)>>,
}

struct OneThread;

impl chunkwise_core::Executor for OneThread {
    fn threads(&self) -> usize {
        2
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        (0..jobs).for_each(job);
    }
}

fn too_large() -> Error {
    Error::Runtime("too large to try".into())
}

impl<'a> Tensors<'a> {
    pub fn new(choices: &'a Choices<'a>) -> Self {
        let arch = choices.pick(&[None, Some(90), None, Some(89)]);
        let gpu = arch.map(|arch| Idle(Facts::typical(Arch(arch))));
        let usual = choices.pick(&FLOATS);
        Self { choices, gpu, usual, made: RefCell::default(), allocations: RefCell::default() }
    }

    fn allocate(&self, bytes: usize, alignment: usize) -> *mut u8 {
        let layout = Layout::from_size_align(bytes.max(1), alignment).unwrap();
        // SAFETY: the size is not 0.
        let data = unsafe { alloc::alloc_zeroed(layout) };
        self.allocations.borrow_mut().push((data, layout));
        data
    }

    fn make(&self, shape: &[usize], dtype: DType) -> Result<Strided> {
        let choices = self.choices;
        let others = [DType::F32, DType::F16, DType::BF16, DType::I32, DType::I64, DType::U8];
        let dtype = if choices.rarely() { choices.pick(&others) } else { dtype };
        let shape = choices.near(shape);
        let (strides, lead) = (choices.strides(&shape), choices.pick(&[0, 0, 0, 1]) * dtype.size());
        let device = if self.gpu.is_some() { Device::Cuda(0) } else { Device::Cpu };
        let at = |data| Strided::new(data, dtype, device, &shape, &strides);
        let mut made = self.made.borrow_mut();
        let remote = at(without_provenance_mut((1 + made.len()) * 2 * MAX_GPU_BYTES + lead))?;
        let bytes = remote.span_bytes();
        let fits = |other: &&Strided| other.span_bytes() >= lead + bytes;
        let tensor = match made.iter().rfind(fits).filter(|_| choices.rarely()) {
            _ if bytes > MAX_GPU_BYTES => return Err(too_large()),
            _ if self.gpu.is_none() && remote.len().max(bytes / 16) > MAX_ELEMENTS => {
                return Err(too_large());
            }
            Some(shared) => at(shared.data().wrapping_add(lead))?,
            None if self.gpu.is_some() => remote,
            None => at(self.allocate(lead + bytes, 16).wrapping_add(lead))?,
        };
        made.push(tensor);
        Ok(tensor)
    }

    fn borrow(x: Strided) -> Result<View<'static>> {
        // SAFETY: on the CPU it lies in one of the allocations, which outlive the call.
        unsafe { View::from_raw_parts(x.data(), x.dtype(), x.device(), x.shape(), x.strides()) }
    }

    fn float_type(&self) -> DType {
        if self.choices.below(4) == 3 { self.choices.pick(&FLOATS) } else { self.usual }
    }

    pub fn input(&self, shape: &[usize]) -> Result<View<'static>> {
        Self::borrow(self.make(shape, self.float_type())?)
    }

    pub fn optional(&self, shape: &[usize]) -> Result<Option<View<'static>>> {
        self.choices.flag().then(|| self.input(shape)).transpose()
    }

    /// A table whose entries are `usual(position)`, but for a few.
    pub fn indices(
        &self,
        shape: &[usize],
        usual: impl Fn(usize) -> usize,
    ) -> Result<View<'static>> {
        let choices = self.choices;
        let table = self.make(shape, choices.pick(&[DType::I32, DType::I64]))?;
        for position in 0..if self.gpu.is_some() { 0 } else { table.len() } {
            let (mut index, mut rest) = (table.shape().to_vec(), position);
            for place in index.iter_mut().rev() {
                (*place, rest) = (rest % *place, rest / *place);
            }
            let value = match choices.byte() {
                0..208 => usual(position),
                208..240 => choices.size(),
                _ => choices.size().wrapping_neg(),
            };
            let (bytes, size) = ((value as u64).to_le_bytes(), table.dtype().size());
            // SAFETY: the index is within the table.
            unsafe { table.address(&index).copy_from(bytes.as_ptr(), size) };
        }
        Self::borrow(table)
    }

    pub fn written(&self, shape: &[usize], dtype: Option<DType>) -> Result<ViewMut<'static>> {
        let x = self.make(shape, dtype.unwrap_or_else(|| self.float_type()))?;
        // SAFETY: as in `borrow`. A call must refuse it where it overlaps another.
        unsafe { ViewMut::from_raw_parts(x.data(), x.dtype(), x.device(), x.shape(), x.strides()) }
    }

    pub fn output(&self, spec: &TensorSpec) -> Result<ViewMut<'static>> {
        self.written(&spec.shape, Some(spec.dtype))
    }

    /// Rarely one is left out.
    pub fn outputs<const N: usize>(
        &self,
        specs: [Option<TensorSpec>; N],
    ) -> Result<[Option<ViewMut<'static>>; N]> {
        let mut views = [const { None }; N];
        for (view, spec) in views.iter_mut().zip(specs) {
            *view = spec.filter(|_| !self.choices.rarely()).map(|x| self.output(&x)).transpose()?;
        }
        Ok(views)
    }

    /// Plans and runs a problem that is made of these tensors.
    pub fn run<P>(&self, problem: P) -> Result<()>
    where
        for<'b> Cpu<'b>: Backend<P>,
        for<'b> Cuda<'b>: Backend<P>,
    {
        let faults = &Default::default();
        let plan: Box<dyn Plan<P>> = match &self.gpu {
            Some(gpu) => Cuda { gpu, stream: Stream::default(), faults }.plan(&problem)?,
            None => {
                Cpu { executor: &OneThread, level: self.choices.pick(&levels()) }.plan(&problem)?
            }
        };
        let (_, bytes) = (plan.report(), plan.scratch_bytes());
        let scratch = match self.gpu {
            Some(_) if bytes <= MAX_GPU_BYTES => without_provenance_mut(MAX_GPU_BYTES),
            None if bytes <= MAX_SCRATCH_BYTES => self.allocate(bytes, SCRATCH_ALIGNMENT),
            _ => return Err(too_large()),
        };
        // SAFETY: the problem was just validated, and the scratch memory is as the plan asks.
        unsafe { plan.run(&problem, scratch) }
    }
}

impl Drop for Tensors<'_> {
    fn drop(&mut self) {
        for (data, layout) in self.allocations.take() {
            // SAFETY: `allocate` made it with this layout.
            unsafe { alloc::dealloc(data, layout) };
        }
    }
}
