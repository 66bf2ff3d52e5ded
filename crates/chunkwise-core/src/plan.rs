//! What a back end makes of a problem, and what it needs from the caller to run it.

use crate::Result;

/// The alignment of the scratch memory that [`Plan::run`] is given.
pub const SCRATCH_ALIGNMENT: usize = 128;

/// How a call is carried out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The main kernel's name. It is for people, and may change between releases.
    pub kernel: &'static str,
    /// Whether that kernel is tuned for this case, or a simple one that is merely correct.
    pub tuned: bool,
    /// The arguments whose layout or type forces a copy through scratch memory.
    pub copied: Vec<&'static str>,
}

impl Report {
    /// A report of a call that copies nothing.
    #[doc(hidden)]
    pub fn new(kernel: &'static str, tuned: bool) -> Self {
        Self { kernel, tuned, copied: Vec::new() }
    }
}

/// A back end that can solve problems of type `P`.
pub trait Backend<P> {
    /// Chooses kernels and sizes the scratch memory, without touching a tensor's elements.
    fn plan<'s>(self, problem: &P) -> Result<Box<dyn Plan<P> + 's>>
    where
        Self: 's;
}

/// The way to solve every problem of one [`Layout`](crate::Layout). It holds no tensor's address.
pub trait Plan<P>: Send {
    /// How it will run.
    fn report(&self) -> Report;

    /// The scratch memory that it needs on the problem's device.
    fn scratch_bytes(&self) -> usize;

    /// Runs on the CPU, or queues the work on the GPU's stream.
    ///
    /// # Safety
    /// `problem` has the layout of the one that was planned and is unchanged since its validation,
    /// and the views that it was made of are still borrowed. `scratch` is [`Plan::scratch_bytes`] of
    /// the device's memory with any content, aligned to [`SCRATCH_ALIGNMENT`], that nothing else
    /// uses until the work is done.
    unsafe fn run(&self, problem: &P, scratch: *mut u8) -> Result<()>;
}

/// The threads that CPU kernels run on. Results do not depend on it.
pub trait Executor: Sync {
    /// How many jobs are worth running at once.
    fn threads(&self) -> usize;

    /// Calls `job(0)` to `job(jobs - 1)` in any order, on any threads, and returns when all have.
    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync));
}

/// Hands out aligned parts of a plan's scratch memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScratchLayout {
    bytes: usize,
}

impl ScratchLayout {
    /// An address that is aligned like any scratch memory. Planning touches no element, so it stands
    /// in for the real one where a plan passes tensors in its scratch memory to another.
    pub const PLACEHOLDER: *mut u8 = std::ptr::without_provenance_mut(SCRATCH_ALIGNMENT);

    /// Sets `bytes` aside and returns their offset. A sum that overflows cannot be allocated.
    pub fn reserve(&mut self, bytes: usize) -> usize {
        let offset = self.bytes;
        let padded = bytes.checked_next_multiple_of(SCRATCH_ALIGNMENT).unwrap_or(usize::MAX);
        self.bytes = offset.saturating_add(padded);
        offset
    }

    /// All that was set aside.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}
