//! What a plan knows about a GPU, and what it can ask of one.

use std::ffi::c_void;

use chunkwise_core::Result;

use crate::{Arch, FaultRecord, Kernel, TensorMap, TensorMapSpec};

/// All that a plan may depend on, beside the problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Facts {
    /// The compute capability.
    pub arch: Arch,
    /// The number of SMs that the call's context may use.
    pub sm_count: u32,
    /// The most shared memory that one block can have.
    pub shared_bytes: u32,
    /// The most blocks that the context can place in one cluster. Plans ask
    /// [`Facts::largest_cluster`].
    pub cluster_limit: u32,
    /// Whether to take the kernels for other GPUs even on Hopper, as `CHUNKWISE_FORCE_GENERAL=1` asks.
    pub force_general: bool,
}

impl Facts {
    /// The `cluster_limit` of a whole GPU.
    pub const MAX_CLUSTER: u32 = 16;

    /// Those of a large GPU of this architecture, for compiling where there is none.
    pub fn typical(arch: Arch) -> Self {
        let shared_bytes = arch.shared_bytes() as u32;
        Self {
            arch,
            sm_count: 132,
            shared_bytes,
            cluster_limit: Self::MAX_CLUSTER,
            force_general: false,
        }
    }

    /// Whether plans may choose the kernels that only Hopper has.
    pub fn uses_wgmma(&self) -> bool {
        self.arch == Arch::HOPPER && !self.force_general
    }

    /// The most blocks in a cluster, or 0 without clusters. 16 need more SMs in a group
    /// than a slice of a GPU may have.
    pub(crate) fn largest_cluster(&self) -> usize {
        let of_arch = match self.arch {
            Arch::HOPPER if self.sm_count >= 100 => 16,
            arch if arch >= Arch::HOPPER => 8,
            _ => 0,
        };
        self.cluster_limit.min(of_arch) as usize
    }
}

/// A CUDA stream. The default is the legacy default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(usize);

impl Stream {
    /// Wraps a `CUstream` or `cudaStream_t`.
    ///
    /// # Safety
    /// The stream belongs to the device that it is used with, in any context, and outlives those
    /// uses. Memory given to a call on it, scratch included, stays valid and is left alone
    /// until the stream has finished that call.
    pub unsafe fn from_raw(stream: *mut c_void) -> Self {
        Self(stream.expose_provenance())
    }

    /// Whether it is null, `CU_STREAM_LEGACY` or `CU_STREAM_PER_THREAD`, which all mean a stream of
    /// whichever context is current.
    pub(crate) fn is_default(self) -> bool {
        self.0 <= 2
    }

    pub(crate) fn raw(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// The shape of a launch. Grids and blocks are one-dimensional, and kernels loop over their work,
/// so that no size is bounded by a grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    /// Blocks in the grid, a multiple of `cluster`.
    pub blocks: u32,
    /// Threads in a block.
    pub threads: u32,
    /// Shared memory per block. Kernels declare none statically.
    pub shared_bytes: u32,
    /// Blocks in a cluster.
    pub cluster: u32,
    /// Whether it may start before the stream's previous kernel has ended.
    pub programmatic: bool,
}

impl Launch {
    /// A plain launch of one block per task, as far as a grid goes.
    pub fn new(tasks: usize, threads: u32, shared_bytes: u32) -> Self {
        let blocks = tasks.min(1 << 30) as u32;
        Self { blocks, threads, shared_bytes, cluster: 1, programmatic: false }
    }

    /// The same launch, programmatic where the GPU has that. The kernel must start with
    /// `follow_earlier_kernels`.
    pub(crate) fn early(self, facts: Facts) -> Self {
        Self { programmatic: facts.arch >= Arch::HOPPER, ..self }
    }
}

/// Something that runs kernels.
pub trait Gpu: Sync {
    /// What it is.
    fn facts(&self) -> Facts;

    /// Encodes a tensor map.
    fn tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap>;

    /// Queues a kernel, compiling it on first use.
    ///
    /// # Safety
    /// `params` points to the kernel's parameter struct, and the kernel is sound on those values.
    unsafe fn launch(
        &self,
        stream: Stream,
        kernel: &Kernel,
        launch: &Launch,
        params: *const u8,
    ) -> Result<()>;

    /// Queues the zeroing of memory.
    ///
    /// # Safety
    /// The range is writable memory of this GPU.
    unsafe fn zero(&self, stream: Stream, data: *mut u8, bytes: usize) -> Result<()>;
}

/// The CUDA back end: a GPU, and the stream that work is queued on.
#[derive(Clone, Copy)]
pub struct Cuda<'g> {
    /// The GPU that holds the problem's tensors.
    pub gpu: &'g dyn Gpu,
    /// One of its streams.
    pub stream: Stream,
    /// Where its kernels report bad indices.
    pub faults: &'g FaultRecord,
}

impl Cuda<'_> {
    /// Queues a kernel. An empty grid does nothing.
    ///
    /// # Safety
    /// `P` is the struct that `kernel` was declared with, and the kernel is sound on `params`.
    pub unsafe fn launch<P>(&self, kernel: &Kernel, launch: &Launch, params: &P) -> Result<()> {
        assert_eq!(size_of::<P>(), kernel.param_bytes, "parameters of {}", kernel.name);
        if launch.blocks == 0 {
            return Ok(());
        }
        // SAFETY: the caller's contract.
        unsafe { self.gpu.launch(self.stream, kernel, launch, std::ptr::from_ref(params).cast()) }
    }
}
