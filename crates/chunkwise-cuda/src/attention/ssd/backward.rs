//! The backward pass: a scan in each direction, one kernel for all chunks, and the last sums.

use chunkwise_core::attention::{AttentionBackwardInputs, AttentionBackwardProblem};
use chunkwise_core::{DType, Plan, Report, Result, ScratchLayout, States, Strided};

use super::scan::{Purpose, SHARED_BYTES, Scan, Slices, TILE_BYTES, TILE_LEN, takes};
use crate::attention::params::ProblemParam;
use crate::attention::rewrite::{GateGradients, Place, Rows};
use crate::attention::rows::{is_mappable, map_chunks};
use crate::copy::Source;
use crate::heuristics::ssd::MAX_RUN_SLICES;
use crate::params::TensorParam;
use crate::partials::Partials;
use crate::{Cuda, Kernel, Launch, TensorMap};

const NAME: &str = "attention_ssd_gradients";
const THREADS: u32 = 512;
/// The tiles of K whose dq or dk fit a warpgroup's registers.
const MAX_KEY_TILES: usize = 2;
const MAX_BLOCKS: usize = 1 << 30;

#[repr(C)]
struct Params {
    maps: [TensorMap; 4],
    problem: ProblemParam,
    slices: Slices,
    saved: [*mut u8; 2],
    d_keys: [TensorParam<5>; 2],
    d_log_decay: TensorParam<4>,
    d_dt: TensorParam<4>,
    d_skip: *mut f32,
    key_heads: u32,
    key_ranges: u32,
    runs: u32,
    run_len: u32,
    skip_per_channel: bool,
}

fn kernel(key_tiles: usize) -> Kernel {
    Kernel::new::<Params>(NAME, "attention/ssd/gradients/gradients.cu")
        .alias("Input", DType::BF16)
        .flag("kWgmma", true)
        .int("kKeyTiles", key_tiles)
        .int("kSharedBytes", SHARED_BYTES)
}

pub(super) fn catalogue() -> [Kernel; 1] {
    [kernel(MAX_KEY_TILES)]
}

/// How the kernel for all chunks divides its work.
#[derive(Clone, Copy)]
struct Tasks {
    /// The places for chunks, of which packed sequences may leave some empty.
    slots: usize,
    key_ranges: usize,
    runs: usize,
    blocks: usize,
}

pub(in crate::attention) struct Backward<'g> {
    cuda: Cuda<'g>,
    tasks: Tasks,
    /// q, k, v and the output's gradient.
    sources: [Source; 4],
    /// The offsets of the saved states and of their gradients.
    saved: [usize; 2],
    /// The partial sums of dq and of dk, where a block cannot write the gradient itself.
    d_keys: [Option<Place>; 2],
    /// The parts of the gradients of the log-decay and of dt, each `[parts, HV, B, T]`.
    d_gates: Option<([Place; 2], GateGradients)>,
    d_skip: usize,
    scratch: ScratchLayout,
}

impl<'g> Backward<'g> {
    /// `None` unless these kernels can solve the problem.
    pub fn new(cuda: Cuda<'g>, problem: &AttentionBackwardProblem) -> Result<Option<Self>> {
        let (upstream, gradients) = (&problem.inputs, &problem.gradients);
        let (inputs, sequences) = (&upstream.forward, &upstream.forward.sequences);
        let is_narrow = [&inputs.v, &upstream.d_out].iter().all(|x| x.dtype() == DType::BF16);
        if !takes(inputs, cuda.gpu.facts()) || !is_narrow || !inputs.key_dim.is_multiple_of(8) {
            return Ok(None);
        }
        let slices = Slices::of(inputs);
        let slots = match sequences.offsets {
            Some(_) => sequences.tokens / TILE_LEN + sequences.count,
            None => sequences.batch * sequences.tokens.div_ceil(TILE_LEN),
        };
        let key_ranges = (slices.key_tiles as usize).div_ceil(MAX_KEY_TILES);
        let runs = (slices.per_key_head as usize).div_ceil(MAX_RUN_SLICES);
        let blocks = slots.saturating_mul(inputs.key_heads * runs * key_ranges);
        if blocks > MAX_BLOCKS {
            return Ok(None);
        }
        let (mut scratch, device) = (ScratchLayout::default(), inputs.v.device());
        let sources = [inputs.q, inputs.k, inputs.v, upstream.d_out]
            .map(|x| Source::new(x, is_mappable(&x), &mut scratch));
        let state_bytes = (slices.count * slices.key_tiles) as usize * TILE_BYTES;
        let saved = [(); 2].map(|()| scratch.reserve(slots.saturating_mul(state_bytes)));
        let (batch, tokens) = (sequences.batch, sequences.tokens);
        let d_keys = [gradients.q, gradients.k].map(|gradient| {
            let is_direct =
                |x: &Strided| runs == 1 && x.dtype() == DType::BF16 && x.has_aligned_runs(3, 16);
            let shape = [batch, tokens, inputs.key_heads, runs, inputs.key_dim];
            gradient
                .filter(|x| !is_direct(x))
                .map(|_| Place::new(&shape, DType::F32, device, &mut scratch))
        });
        let d_gates = GateGradients::new(problem, &mut scratch)?.map(|sums| {
            let shape = [slices.per_head as usize * key_ranges, inputs.value_heads, batch, tokens];
            ([(); 2].map(|()| Place::new(&shape, DType::F32, device, &mut scratch)), sums)
        });
        let d_skip = scratch.reserve(skip_partials(problem, slots)?.scratch_bytes());
        let tasks = Tasks { slots, key_ranges, runs, blocks };
        Ok(Some(Self { cuda, tasks, sources, saved, d_keys, d_gates, d_skip, scratch }))
    }

    /// Queues both scans, of which the first is needed only `with_states`.
    ///
    /// # Safety
    /// `upstream` is that of `problem` with mappable tensors, and `saved` is as planned.
    unsafe fn scan(
        &self,
        problem: &AttentionBackwardProblem,
        upstream: &AttentionBackwardInputs,
        saved: [*mut u8; 2],
        with_states: bool,
    ) -> Result<()> {
        let (cuda, facts, gradients) = (&self.cuda, self.cuda.gpu.facts(), &problem.gradients);
        let (forward, mut reverse, mut states) =
            (&upstream.forward, upstream.forward, States::default());
        (states.source, states.target) = (upstream.d_final_state, gradients.state);
        (reverse.q, reverse.k, reverse.v, reverse.states) =
            (forward.k, forward.q, upstream.d_out, states);
        let d_v = gradients.v.as_ref();
        // SAFETY: the caller's contract. The reverse problem has tensors of the same shapes.
        unsafe {
            if with_states {
                let param = ProblemParam::new(cuda, forward, None).unchecked();
                Scan::new(Purpose::States, forward, facts)
                    .launch(cuda, param, forward, None, saved[0])?;
            }
            let param = ProblemParam::new(cuda, &reverse, d_v);
            Scan::new(Purpose::Reverse, forward, facts).launch(cuda, param, &reverse, d_v, saved[1])
        }
    }
}

/// A skip per head has a partial sum for each slice of a head, and one per channel needs only one.
fn skip_partials(problem: &AttentionBackwardProblem, slots: usize) -> Result<Partials> {
    let inputs = &problem.inputs.forward;
    let per_slot = if inputs.skip_per_channel { 1 } else { Slices::of(inputs).per_head as usize };
    Partials::of(slots * per_slot, problem.gradients.skip)
}

impl Plan<AttentionBackwardProblem> for Backward<'_> {
    fn report(&self) -> Report {
        let mut report = Report::new(NAME, true);
        let named = ["q", "k", "v", "d_out"].into_iter().zip(&self.sources);
        report.copied.extend(named.filter(|x| x.1.is_copied()).map(|x| x.0));
        report
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes()
    }

    unsafe fn run(&self, problem: &AttentionBackwardProblem, scratch: *mut u8) -> Result<()> {
        let (cuda, mut upstream, gradients) = (&self.cuda, problem.inputs, &problem.gradients);
        let inputs = &mut upstream.forward;
        let tensors = [&mut inputs.q, &mut inputs.k, &mut inputs.v, &mut upstream.d_out];
        for (tensor, source) in tensors.into_iter().zip(&self.sources) {
            // SAFETY: the caller's contract.
            *tensor = unsafe { source.get(cuda, tensor, scratch)? };
        }
        let (inputs, saved) = (&upstream.forward, self.saved.map(|at| scratch.wrapping_add(at)));
        let needs_chunks =
            gradients.q.or(gradients.k).or(gradients.skip).is_some() || self.d_gates.is_some();
        // SAFETY: the caller's contract, and what TMA cannot read has been copied.
        unsafe { self.scan(problem, &upstream, saved, needs_chunks)? };
        if !needs_chunks {
            return Ok(());
        }

        let [d_q, d_k] = self
            .d_keys
            .each_ref()
            .map(|x| x.as_ref().map(|x| x.at(scratch)?.transpose(3, 4)).transpose());
        let d_keys = [(d_q?, gradients.q), (d_k?, gradients.k)];
        let by_token = |part: usize| {
            let place = self.d_gates.as_ref().map(|(places, _)| &places[part]);
            place
                .map(|x| x.at(scratch)?.transpose(0, 2)?.transpose(1, 3)?.transpose(2, 3))
                .transpose()
        };
        let (d_log_decay, d_dt) = (by_token(0)?, by_token(1)?);
        let (d_skip, skip_scratch) =
            (skip_partials(problem, self.tasks.slots)?, scratch.wrapping_add(self.d_skip));
        let (slices, Tasks { key_ranges, runs, blocks, .. }) = (Slices::of(inputs), self.tasks);
        let [q, k, v, d_out] =
            [&inputs.q, &inputs.k, &inputs.v, &upstream.d_out].map(|x| map_chunks(cuda, x));
        let params = Params {
            maps: [q?, k?, v?, d_out?],
            problem: ProblemParam::new(cuda, inputs, None),
            slices,
            saved,
            d_keys: d_keys.map(|(partial, gradient)| TensorParam::new(&partial.or(gradient))),
            d_log_decay: TensorParam::new(&d_log_decay),
            d_dt: TensorParam::new(&d_dt),
            d_skip: d_skip.at(skip_scratch, 0),
            key_heads: inputs.key_heads as u32,
            key_ranges: key_ranges as u32,
            runs: runs as u32,
            run_len: slices.per_key_head.div_ceil(runs as u32),
            skip_per_channel: inputs.skip_per_channel,
        };
        let kernel = kernel(slices.key_tiles as usize / key_ranges);
        // SAFETY: the caller's contract. The scans have saved the states of every chunk, and each later
        // kernel reads only what that for all chunks writes, or else passes over padding.
        unsafe {
            let launch = Launch::new(blocks, THREADS, SHARED_BYTES as u32);
            cuda.launch(&kernel, &launch.early(cuda.gpu.facts()), &params)?;
            for (partial, gradient) in d_keys {
                match (partial, gradient) {
                    (Some(partial), Some(gradient)) => {
                        Rows::summing(partial, gradient)?.run(cuda, inputs)?
                    }
                    (None, Some(gradient)) if inputs.sequences.offsets.is_some() => {
                        Rows::zeroing_padding(gradient).run(cuda, inputs)?
                    }
                    _ => {}
                }
            }
            if let (Some((_, sums)), Some(d_log_decay)) = (&self.d_gates, d_log_decay) {
                sums.run(cuda, problem, d_log_decay.repeat_along_new_axis(3, 1), d_dt, scratch)?;
            }
            d_skip.sum(cuda, skip_scratch)
        }
    }
}
