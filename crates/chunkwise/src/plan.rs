//! From a validated problem to a back end.

use std::any::Any;
use std::marker::PhantomData;

use chunkwise_core::{Backend, Layout, SCRATCH_ALIGNMENT, Strided, Tensors, check};
use chunkwise_cpu::{Cpu, DefaultThreads};
use chunkwise_cuda::Cuda;
use chunkwise_cuda::runtime::DeviceHandle;

use crate::{DType, Device, Error, Executor, Report, Result, Stream, Tensor, ViewMut};

/// Where a call runs. The tensors choose the device.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Context<'a> {
    /// The threads of a call on the CPU. By default rayon's current pool.
    pub executor: &'a dyn Executor,
    /// The stream of a call on a GPU. The call runs in its context. By default it is the legacy
    /// default stream of the thread's context, or of the primary one if the thread's is not on that GPU.
    pub stream: Stream,
}

impl Default for Context<'_> {
    fn default() -> Self {
        Self { executor: &DefaultThreads, stream: Stream::default() }
    }
}

/// Waits for all work on the GPUs that this library has used, and returns [`Error::Earlier`] if a
/// kernel has met a bad offset, slot or rewind since the last such error.
///
/// Without this call, the error comes from the first call on that GPU after the kernel has ended.
pub fn check() -> Result<()> {
    DeviceHandle::opened().into_iter().try_for_each(|gpu| {
        gpu.synchronize()?;
        gpu.take_fault()
    })
}

/// A validated problem of any operation.
trait Problem: Any + Send {
    /// The back end's plan for it: the GPU's if there is one.
    fn plan<'c>(
        &self,
        gpu: Option<Cuda<'c>>,
        cpu: &'c dyn Executor,
    ) -> Result<Box<dyn Launches + 'c>>;

    /// A check that accepts exactly the problems with its layout.
    fn layout(&self) -> Box<LayoutCheck>;
}

type LayoutCheck = dyn Fn(&dyn Any) -> Result<()> + Send;

/// A back end's plan for any operation.
trait Launches: Send {
    fn report(&self) -> Report;

    fn scratch_bytes(&self) -> usize;

    /// # Safety
    /// As for [`chunkwise_core::Plan::run`].
    unsafe fn run(&self, problem: &dyn Any, scratch: *mut u8) -> Result<()>;
}

impl<P> Problem for P
where
    P: Tensors + Copy + PartialEq + Send + 'static,
    for<'c> Cpu<'c>: Backend<P>,
    for<'c> Cuda<'c>: Backend<P>,
{
    fn plan<'c>(
        &self,
        gpu: Option<Cuda<'c>>,
        cpu: &'c dyn Executor,
    ) -> Result<Box<dyn Launches + 'c>> {
        Ok(Box::new(gpu.map_or_else(|| Cpu::new(cpu).plan(self), |gpu| gpu.plan(self))?))
    }

    fn layout(&self) -> Box<LayoutCheck> {
        let layout = Layout::of(self);
        Box::new(move |other| match other.downcast_ref() {
            Some(other) => layout.check(other),
            None => Err(Error::value("call", "of the planned operation", "one of another")),
        })
    }
}

impl<P: 'static> Launches for Box<dyn chunkwise_core::Plan<P> + '_> {
    fn report(&self) -> Report {
        self.as_ref().report()
    }

    fn scratch_bytes(&self) -> usize {
        self.as_ref().scratch_bytes()
    }

    unsafe fn run(&self, problem: &dyn Any, scratch: *mut u8) -> Result<()> {
        let problem = problem.downcast_ref().expect("it has the planned layout");
        // SAFETY: the caller's contract.
        unsafe { self.as_ref().run(problem, scratch) }
    }
}

/// A call of any operation, with its inputs and outputs validated. It borrows them.
pub struct Call<'a> {
    problem: Box<dyn Problem>,
    device: Device,
    borrows: PhantomData<ViewMut<'a>>,
}

impl<'a> Call<'a> {
    /// # Safety
    /// `problem` is as its validation left it, lies on `device`, and its views live for `'a`.
    #[expect(private_bounds, reason = "callers need not name it")]
    pub(crate) unsafe fn new(problem: impl Problem, device: Device) -> Self {
        Self { problem: Box::new(problem), device, borrows: PhantomData }
    }

    /// Chooses the kernels for this call alone.
    pub fn plan(self, context: &Context<'a>) -> Result<Plan<'a>> {
        Ok(Plan { kernels: Kernels::new(&self, context)?, call: self })
    }
}

/// The kernels that were chosen for one layout, and where they run.
struct Kernels<'c> {
    gpu: Option<&'static DeviceHandle>,
    launches: Box<dyn Launches + 'c>,
}

impl<'c> Kernels<'c> {
    fn new(call: &Call<'_>, context: &Context<'c>) -> Result<Self> {
        let gpu = match call.device {
            Device::Cpu => None,
            Device::Cuda(ordinal) => Some(DeviceHandle::for_stream(ordinal, context.stream)?),
        };
        let launches =
            call.problem.plan(gpu.map(|gpu| gpu.on(context.stream)), context.executor)?;
        Ok(Self { gpu, launches })
    }

    fn scratch_bytes(&self) -> usize {
        match self.launches.scratch_bytes() {
            0 => 0,
            bytes => bytes.saturating_add(SCRATCH_ALIGNMENT - 1),
        }
    }

    /// # Safety
    /// `call` has the layout of the one that they were chosen for.
    unsafe fn run(&self, call: &mut Call<'_>, scratch: Option<ViewMut<'_>>) -> Result<()> {
        const NAME: &str = "scratch";
        let (mut data, mut available) = (std::ptr::null_mut::<u8>(), 0);
        if let Some(scratch) = scratch.map(Strided::from) {
            check::dtype(NAME, &scratch, &[DType::U8])?;
            check::on_device(call.device, &[(NAME, Some(&scratch))])?;
            [available] = check::sizes(NAME, &scratch, "[bytes]")?;
            if !scratch.is_dense_along(0) {
                return Err(Error::value(NAME, "dense", format!("{scratch:?}")));
            }
            data = scratch.data().map_addr(|address| address.next_multiple_of(SCRATCH_ALIGNMENT));
        }
        if available < self.scratch_bytes() {
            let expected = format!("{} bytes or more", self.scratch_bytes());
            return Err(Error::value(NAME, expected, available));
        }
        self.gpu.map_or(Ok(()), DeviceHandle::take_fault)?;
        // SAFETY: the caller's contract and that of `Call::new` cover the problem. The scratch is
        // borrowed mutably, and was just checked to be large enough after aligning it.
        unsafe { self.launches.run(&*call.problem, data) }
    }
}

/// A validated call with its kernels chosen. It borrows the call's tensors.
pub struct Plan<'a> {
    call: Call<'a>,
    kernels: Kernels<'a>,
}

impl Plan<'_> {
    /// Which kernel will run, and what must be copied for it.
    pub fn report(&self) -> Report {
        self.kernels.launches.report()
    }

    /// The bytes of scratch memory that [`Plan::run`] needs on the call's device. Often 0.
    pub fn scratch_bytes(&self) -> usize {
        self.kernels.scratch_bytes()
    }

    /// Runs on the CPU, or queues the work on the GPU's stream without waiting for it.
    ///
    /// `scratch` is a dense run of at least [`Plan::scratch_bytes`] `u8`, with any content and any
    /// alignment. It may be `None` where that is 0.
    ///
    /// On a GPU it queues nothing and returns [`Error::Earlier`] if an earlier call had a bad index.
    pub fn run(&mut self, scratch: Option<ViewMut<'_>>) -> Result<()> {
        // SAFETY: the kernels were chosen for this very call.
        unsafe { self.kernels.run(&mut self.call, scratch) }
    }

    /// Runs with scratch memory of its own.
    pub(crate) fn run_allocating(mut self) -> Result<()> {
        let bytes = self.scratch_bytes();
        let scratch = (bytes > 0).then(|| Tensor::zeros(&[bytes], DType::U8, self.call.device));
        self.run(scratch.transpose()?.as_mut().map(Tensor::view_mut))
    }
}

/// The kernels for every call with one layout. It borrows no tensor, so an engine can hold it, size
/// its scratch memory once, and run it for each layer and step.
///
/// A call fits if it is of the same operation and has the same options, and if each tensor has the
/// same device, type, shape and strides, and the same address modulo 16 bytes. The elements may differ,
/// offsets and slots among them, and so may the seed and the offset of a draw.
///
/// ```
/// use chunkwise::{AttentionOptions, Context, LinearAttention, ReusablePlan};
/// use chunkwise::{Call, DType, Device, Result, Tensor};
///
/// fn call<'a>(x: &'a Tensor, out: &'a mut Tensor) -> Result<Call<'a>> {
///     LinearAttention::new(x.view(), x.view(), x.view(), AttentionOptions::default())?
///         .with_outputs(out.view_mut(), None)
/// }
///
/// let zeros = || Tensor::zeros(&[1, 2, 1, 1], DType::F32, Device::Cpu);
/// let plan = ReusablePlan::new(&call(&zeros()?, &mut zeros()?)?, &Context::default())?;
/// let mut scratch = Tensor::zeros(&[plan.scratch_bytes()], DType::U8, Device::Cpu)?;
///
/// let (x, mut out) = (Tensor::from_slice(&[1.0f32, 2.0], &[1, 2, 1, 1], Device::Cpu)?, zeros()?);
/// plan.run(call(&x, &mut out)?, Some(scratch.view_mut()))?;
/// assert_eq!(out.to_vec::<f32>()?, [1.0, 10.0]);
/// # Ok::<(), chunkwise::Error>(())
/// ```
pub struct ReusablePlan<'c> {
    fits: Box<LayoutCheck>,
    kernels: Kernels<'c>,
}

impl<'c> ReusablePlan<'c> {
    /// Chooses the kernels for calls like `example`, on the threads or the stream of `context`.
    pub fn new(example: &Call<'_>, context: &Context<'c>) -> Result<Self> {
        Ok(Self { fits: example.problem.layout(), kernels: Kernels::new(example, context)? })
    }

    /// As [`Plan::report`].
    pub fn report(&self) -> Report {
        self.kernels.launches.report()
    }

    /// As [`Plan::scratch_bytes`].
    pub fn scratch_bytes(&self) -> usize {
        self.kernels.scratch_bytes()
    }

    /// Runs `call` as [`Plan::run`] would. One that does not fit is refused, with the name of the
    /// first tensor that differs, before anything is written.
    pub fn run(&self, mut call: Call<'_>, scratch: Option<ViewMut<'_>>) -> Result<()> {
        (self.fits)(&*call.problem)?;
        // SAFETY: its layout was just checked.
        unsafe { self.kernels.run(&mut call, scratch) }
    }
}
