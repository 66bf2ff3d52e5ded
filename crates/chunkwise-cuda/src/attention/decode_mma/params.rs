//! The host mirrors of the parameters in `kernels/attention/decode_mma/layout.cuh`.

use chunkwise_core::Strided;
use chunkwise_core::attention::AttentionInputs;

use super::Variant;
use super::variant::THREADS;
use crate::Cuda;
use crate::attention::lengths::{Lengths, MAX_TOKENS};
use crate::attention::params::ProblemParam;
use crate::params::TensorParam;
use crate::tensor32::{Divisor, narrow};

/// The kernel numbers its blocks in 31 bits, with those that check the indices.
const MAX_BLOCKS: usize = 1 << 30;

/// `Journal`.
#[derive(Clone, Copy)]
#[repr(C)]
struct JournalParam {
    keys: TensorParam<4>,
    updates: TensorParam<4>,
    log_decays: TensorParam<4>,
    cursors: TensorParam<3>,
    length: u32,
    flushes: bool,
    keeps: bool,
}

impl JournalParam {
    fn new(inputs: &AttentionInputs) -> Self {
        let ring = inputs.journal.as_ref();
        let log_decays = ring.map(|x| {
            if x.per_channel { x.log_decays } else { x.log_decays.repeat_along_new_axis(3, 1) }
        });
        Self {
            keys: TensorParam::new(ring.map(|ring| &ring.keys)),
            updates: TensorParam::new(ring.map(|ring| &ring.updates)),
            log_decays: TensorParam::new(&log_decays),
            cursors: TensorParam::new(ring.map(|ring| &ring.cursors)),
            length: ring.map_or(0, |ring| ring.length as u32),
            flushes: inputs.flushes,
            keeps: ring.is_some_and(|ring| ring.kept.is_some()),
        }
    }
}

/// `Decoding`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Decoding {
    problem: ProblemParam,
    journal: JournalParam,
    rewind: TensorParam<1>,
    pub(in crate::attention) long_starts: *mut u8,
    value_heads: Divisor,
    group: Divisor,
    longest: u32,
    grid_rows: u32,
    pub check_blocks: u32,
    early_blocks: u32,
}

impl Decoding {
    /// The parameters, and the blocks beside those that check the indices. `None` if a size does not
    /// fit 31 bits.
    pub fn new(
        cuda: &Cuda<'_>,
        inputs: &AttentionInputs,
        out: &Strided,
        variant: Variant,
        lengths: Lengths,
    ) -> Option<(Self, usize)> {
        let facts = cuda.gpu.facts();
        let grid_rows =
            lengths.grid_rows(inputs, inputs.value_heads, variant.blocks_per_sm(), facts);
        let blocks = grid_rows.checked_mul(inputs.value_heads)?;
        narrow(inputs.sequences.count)?;
        let slots = inputs.states.slots.as_ref();
        narrow(inputs.sequences.tokens)?;
        narrow(slots.map_or(0, |slots| slots.count.max(slots.stores)))?;
        let problem =
            ProblemParam::new(cuda, inputs, Some(out)).checking_if(!lengths.join_a_prefill(inputs));
        let kept = inputs.journal.as_ref().and_then(|ring| ring.kept.as_ref());
        let params = Self {
            check_blocks: lengths.check_blocks(inputs, problem.check(), THREADS) as u32,
            problem,
            journal: JournalParam::new(inputs),
            rewind: TensorParam::new(kept.or(slots.and_then(|slots| slots.rewind.as_ref()))),
            long_starts: std::ptr::null_mut(),
            value_heads: Divisor::new(inputs.value_heads)?,
            group: Divisor::new(inputs.value_heads / inputs.key_heads)?,
            longest: if lengths == Lengths::Short { MAX_TOKENS as u32 } else { u32::MAX },
            grid_rows: grid_rows as u32,
            early_blocks: variant.early_blocks(facts) as u32,
        };
        (1..=MAX_BLOCKS).contains(&blocks).then_some((params, blocks))
    }
}
