//! The token-by-token kernel, which takes every problem.

use chunkwise_core::attention::AttentionProblem;
use chunkwise_core::{Plan, Report, Result};

use super::lengths::Lengths;
use super::padding::{PADDED_KEY_DIMS, padded_key_dim};
use super::params::ProblemParam;
use crate::{Cuda, Kernel, Launch};

const NAME: &str = "attention_recurrent";
const THREADS: usize = 128;
const COLUMNS: usize = 32;

fn shared_bytes(key_dim: usize) -> usize {
    THREADS / 32 * (3 * key_dim + 2 * COLUMNS + 4) * size_of::<f32>()
}

fn kernel(key_dim: usize, updates: usize) -> Kernel {
    Kernel::new::<ProblemParam>(NAME, "attention/recurrent.cu")
        .untuned()
        .int("kKeyDim", key_dim)
        .int("kUpdates", updates)
        .int("kThreads", THREADS)
        .int("kColumns", COLUMNS)
        .int("kSharedBytes", shared_bytes(key_dim))
}

pub(super) fn catalogue() -> impl Iterator<Item = Kernel> {
    PADDED_KEY_DIMS.into_iter().map(|key_dim| kernel(key_dim, 1))
}

pub(super) struct Recurrent<'g> {
    pub cuda: Cuda<'g>,
    pub lengths: Lengths,
}

impl Plan<AttentionProblem> for Recurrent<'_> {
    fn report(&self) -> Report {
        Report::new(NAME, false)
    }

    fn scratch_bytes(&self) -> usize {
        0
    }

    unsafe fn run(&self, problem: &AttentionProblem, _: *mut u8) -> Result<()> {
        let inputs = &problem.inputs;
        let key_dim = padded_key_dim(inputs);
        // Offsets without a sequence still leave padding to be zeroed.
        let pairs = inputs.sequences.count.max(1).saturating_mul(inputs.value_heads);
        let tasks = pairs.saturating_mul(inputs.value_dim.div_ceil(COLUMNS));
        let launch = Launch::new(tasks, THREADS as u32, shared_bytes(key_dim) as u32);
        let params = ProblemParam::new(&self.cuda, inputs, Some(&problem.out)).only(self.lengths);
        let params = params.by_update(inputs.updates);
        // SAFETY: validation proved the shapes and that nothing written overlaps, and the kernel
        // bounds the offsets and slots.
        unsafe { self.cuda.launch(&kernel(key_dim, inputs.updates), &launch, &params) }
    }
}
