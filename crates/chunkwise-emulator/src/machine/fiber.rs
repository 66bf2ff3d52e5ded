//! A thread's stack, and the switch to and from it.

use std::alloc::{self, Layout};
use std::cell::{Cell, RefCell};
use std::num::NonZeroUsize;
use std::ptr::{NonNull, null, null_mut};

use corosensei::{Coroutine, CoroutineResult, Yielder};

use super::outcome::Outcome;
use super::state::Cluster;
use crate::program::Site;

/// A stack is an aligned block of this size, by which `include/emulator/instrument.h` knows it.
const STACK_BYTES: usize = 1 << 17;
const STACK: Layout = match Layout::from_size_align(STACK_BYTES, STACK_BYTES) {
    Ok(layout) => layout,
    Err(_) => panic!("the size is a power of two"),
};

thread_local! {
    static SPARE_STACKS: RefCell<Vec<Stack>> = const { RefCell::new(Vec::new()) };
    static CLUSTER: Cell<*mut Cluster> = const { Cell::new(null_mut()) };
    static YIELDER: Cell<*const Yielder<(), ()>> = const { Cell::new(null()) };
}

struct Stack {
    start: NonNull<u8>,
    /// It varies between stacks, or the tops of all stacks would map to the same few cache sets.
    unused_bytes: usize,
}

impl Stack {
    fn new() -> Self {
        // SAFETY: the size is not 0.
        let start = NonNull::new(unsafe { alloc::alloc(STACK) });
        let start = start.unwrap_or_else(|| alloc::handle_alloc_error(STACK));
        Self { start, unused_bytes: 64 * fastrand::usize(1..256) }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it.
        unsafe { alloc::dealloc(self.start.as_ptr(), STACK) }
    }
}

// SAFETY: the range is ours and aligned. In place of a guard page, the compiler bounds a kernel's
// frames to a quarter of the stack, and kernels do not recurse.
unsafe impl corosensei::stack::Stack for Stack {
    fn base(&self) -> NonZeroUsize {
        self.limit().saturating_add(STACK_BYTES - self.unused_bytes)
    }

    fn limit(&self) -> NonZeroUsize {
        self.start.expose_provenance()
    }
}

/// A thread, which has a stack from its first instruction to its last.
#[derive(Default)]
pub struct Fiber(Option<Coroutine<(), (), (), Stack>>);

impl Fiber {
    /// Runs `cluster`'s caller until a hook pauses it, and tells whether it has ended instead.
    pub fn resume(&mut self, cluster: &mut Cluster) -> bool {
        let coroutine = self.0.get_or_insert_with(|| {
            let (entry, params) = (cluster.grid.program.entry, cluster.grid.params.start);
            let stack = SPARE_STACKS.with_borrow_mut(Vec::pop).unwrap_or_else(Stack::new);
            Coroutine::with_stack(stack, move |yielder, ()| {
                YIELDER.set(yielder);
                // SAFETY: whoever launched the kernel vouches for it, and its accesses are checked.
                unsafe { entry(params) }
            })
        });
        CLUSTER.set(cluster);
        let ended = coroutine.resume(()) == CoroutineResult::Return(());
        if let Some(coroutine) = self.0.take_if(|_| ended) {
            SPARE_STACKS.with_borrow_mut(|spare| spare.push(coroutine.into_stack()));
        }
        ended
    }
}

impl Drop for Fiber {
    fn drop(&mut self) {
        if let Some(coroutine) = &mut self.0 {
            // SAFETY: neither a kernel's frames nor a paused `serve` hold anything to drop.
            unsafe { coroutine.force_reset() }
        }
    }
}

/// Does a hook's work for the running thread, and then pauses it if the hook asked for that.
/// After a fault it never returns.
///
/// # Safety
/// It is called on a fiber, by the kernel.
#[inline(always)]
pub unsafe fn serve<T: Copy>(site: usize, work: impl FnOnce(&mut Cluster) -> Outcome<T>) -> T {
    // SAFETY: `resume` lends its cluster to the fiber until that pauses.
    let cluster = unsafe { &mut *CLUSTER.get() };
    cluster.caller.site = Site(site as u32);
    let pause = || {
        let yielder = YIELDER.get();
        // SAFETY: it was set when this fiber started or last resumed, and lives as long as that.
        unsafe { (*yielder).suspend(()) };
        YIELDER.set(yielder);
    };
    match work(cluster) {
        Ok(value) => {
            if std::mem::take(&mut cluster.pause) {
                pause();
            }
            value
        }
        Err(fault) => {
            cluster.fault = Some(fault);
            pause();
            unreachable!("a fault ends the launch")
        }
    }
}
