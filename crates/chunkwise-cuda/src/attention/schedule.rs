//! The host's part of scheduling a persistent kernel: scratch memory, and the launches around it.
//! `kernels/attention/common/tasks.cuh` and `kernels/attention/schedule/layout.cuh` explain it.

use chunkwise_core::attention::AttentionInputs;
use chunkwise_core::{DType, Result, ScratchLayout, Strided};

use super::lengths::{Lengths, decoded_lengths};
use super::padding::{PADDED_KEY_DIMS, padded_key_dim};
use super::params::ProblemParam;
use crate::heuristics::prefill::{Costs, Longest, summary_slots, too_wide_to_cut};
use crate::params::TensorParam;
use crate::tensor32::Divisor;
use crate::{Arch, Cuda, Facts, Kernel, Launch};

/// `kStep`.
const STEP: usize = 64;
/// The plan's shared memory has room for this many, and a larger GPU's other SMs stay unused.
const MAX_SMS: usize = 256;
const PLAN_THREADS: usize = 256;
const PLAN_SHARED_BYTES: usize = 16 << 10;
const LINK_COLUMNS: usize = 16;
/// The sizes of the device's records.
const LISTS_BYTES: usize = 80;
const TASK_LIST_BYTES: usize = 32;
const TASK_BYTES: usize = 32;
const SPLIT_SEQUENCE_BYTES: usize = 16;

/// What one block of a kernel holds and costs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    /// K, padded.
    pub key_dim: usize,
    /// Of the state.
    pub columns: usize,
    pub costs: Costs,
}

/// What a launch of a chunked kernel is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Summaries,
    Outputs,
}

/// `Schedule`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct ScheduleParam {
    list: *mut u8,
    tasks: *mut u8,
    value_heads: Divisor,
    slices: Divisor,
    group: Divisor,
    halves: bool,
    pub relays: bool,
    summaries: TensorParam<4>,
    skipped: *mut u8,
    state_columns: i32,
    state_slices: i32,
    handed: *mut u8,
    kept: *mut u8,
    ready: *mut u8,
}

/// The parameters of the plan and of the link.
#[repr(C)]
struct Params {
    problem: ProblemParam,
    /// In the order of [`Schedule::offsets`].
    scratch: [*mut u8; 7],
    flag_count: u32,
    streams: u32,
    summary_streams: u32,
    summary_columns: u32,
    sm_count: u32,
    slots: u32,
    costs: Costs,
    may_cut: bool,
    may_skip: bool,
    per_channel: bool,
}

fn plan_kernel(updates: usize) -> Kernel {
    Kernel::new::<Params>("attention_plan", "attention/schedule/plan.cu")
        .int("kThreads", PLAN_THREADS)
        .int("kMaxSms", MAX_SMS)
        .int("kUpdates", updates)
        .int("kSharedBytes", PLAN_SHARED_BYTES)
}

/// The size of the link's `Shared`.
fn link_shared_bytes(key_dim: usize) -> usize {
    2 * (size_of::<f32>() * LINK_COLUMNS * key_dim + 16)
}

fn link_kernel(key_dim: usize, delta_rule: bool, paired: bool) -> Kernel {
    Kernel::new::<Params>("attention_link", "attention/schedule/link.cu")
        .int("kKeyDim", key_dim)
        .flag("kDeltaRule", delta_rule)
        .flag("kPaired", paired)
        .int("kSharedBytes", link_shared_bytes(key_dim))
}

/// The link and its launch, for at most that many split sequences.
fn link(inputs: &AttentionInputs, sequences: usize, facts: Facts) -> (Kernel, Launch) {
    let (key_dim, delta_rule) = (padded_key_dim(inputs), inputs.rule.is_delta());
    let tasks = sequences * inputs.value_heads * inputs.value_dim.div_ceil(LINK_COLUMNS);
    let sm_count = facts.sm_count as usize;
    // Two of these blocks fit an SM.
    let paired = delta_rule && facts.largest_cluster() > 1 && key_dim <= 128 && tasks <= sm_count;
    let blocks = if paired { 2 * tasks } else { tasks.min(2 * sm_count) };
    // A block is bound by its SM's bandwidth, so where each can have an SM it claims one.
    let claimed = if blocks <= sm_count { facts.shared_bytes / 2 + 1 } else { 0 };
    let bytes = claimed.max(link_shared_bytes(key_dim) as u32);
    let launch = Launch::new(blocks, 2 * key_dim as u32, bytes).early(facts);
    (link_kernel(key_dim, delta_rule, paired), Launch { cluster: 1 + u32::from(paired), ..launch })
}

pub(super) fn catalogue(arch: Arch) -> impl Iterator<Item = Kernel> {
    let links = PADDED_KEY_DIMS.into_iter().map(|key_dim| link_kernel(key_dim, true, false));
    let has_pairs = Facts::typical(arch).largest_cluster() > 1;
    let paired = has_pairs.then(|| [64, 128].map(|key_dim| link_kernel(key_dim, true, true)));
    links
        .chain(paired.into_iter().flatten())
        .chain([link_kernel(128, false, false), plan_kernel(1)])
}

/// Whether the tickets of a call can be numbered in 31 bits, whatever the kernel's slices.
pub(super) fn can_number(inputs: &AttentionInputs) -> bool {
    let streams = inputs.value_heads.saturating_mul(inputs.value_dim.div_ceil(32));
    inputs.sequences.count.saturating_add(4 * MAX_SMS).saturating_mul(streams) < 1 << 31
}

/// What the host knows of a call's work. The lengths of packed sequences are not among it.
#[derive(Clone, Copy, Debug)]
struct Load {
    sequences: usize,
    /// Whether a decoding kernel takes the short ones.
    is_shared: bool,
    rows: usize,
    /// Of a row, and so the most that a sequence can have.
    steps: usize,
    /// Of a sequence.
    streams: usize,
    costs: Costs,
    facts: Facts,
}

impl Load {
    fn new(inputs: &AttentionInputs, block: Block, facts: Facts) -> Self {
        Self {
            sequences: inputs.sequences.count,
            is_shared: decoded_lengths(inputs) == Some(Lengths::Short),
            rows: inputs.sequences.batch,
            steps: (inputs.sequences.tokens * inputs.updates).div_ceil(STEP),
            streams: inputs.value_heads * inputs.value_dim.div_ceil(block.columns),
            costs: block.costs,
            facts: Facts { sm_count: facts.sm_count.min(MAX_SMS as u32), ..facts },
        }
    }

    fn sm_count(&self) -> usize {
        self.facts.sm_count as usize
    }

    /// The slots for summaries, or 0 if a split is unlikely to pay for its launches.
    fn slots(&self) -> usize {
        let most = self.rows * self.steps / self.costs.min_segment as usize + 1;
        let slots = summary_slots(self.streams, self.facts).min(most);
        let Self { rows, sequences, is_shared, streams, steps, costs, facts } = *self;
        let longest = Longest::likely(rows, sequences, streams, steps);
        let longest = if is_shared { Longest { others: 0, ..longest } } else { longest };
        if costs.split_pays(longest, slots, facts) { slots } else { 0 }
    }

    /// Whether some offsets would make the device cut tasks, of which there are at most `tasks`.
    fn may_cut(&self, tasks: usize) -> bool {
        let Costs { min_cut, min_spare_cut, spare_tickets, .. } = self.costs;
        let tickets = tasks * self.streams;
        let shortest = if tickets > self.sm_count() { min_cut } else { min_spare_cut };
        tickets >= spare_tickets as usize
            && self.steps >= shortest as usize
            && !too_wide_to_cut(self.streams, self.facts)
    }
}

/// Whether some offsets would make the device split a sequence.
pub(super) fn may_split(inputs: &AttentionInputs, block: Block, facts: Facts) -> bool {
    !inputs.batch_invariant && Load::new(inputs, block, facts).slots() > 0
}

/// The scratch memory and the launches of a call.
pub(super) struct Schedule {
    load: Load,
    block: Block,
    slots: usize,
    may_cut: bool,
    /// Whether the device lists the tasks. If not, each sequence is one, and each ticket has a block.
    is_planned: bool,
    flag_count: usize,
    /// Of the lists, the pieces, the tasks, the split sequences, the skipped tokens, the summaries
    /// and the flags.
    offsets: [usize; 7],
    handed: usize,
    kept: usize,
}

impl Schedule {
    pub fn new(
        inputs: &AttentionInputs,
        block: Block,
        facts: Facts,
        scratch: &mut ScratchLayout,
    ) -> Self {
        let load = Load::new(inputs, block, facts);
        let (sm_count, heads) = (load.sm_count(), inputs.value_heads);
        let slots = if inputs.batch_invariant { 0 } else { load.slots() };
        let may_cut = load.may_cut(load.sequences + slots);
        let is_planned = slots > 0 || may_cut || load.sequences * load.streams > sm_count;
        let handed = if may_cut { sm_count } else { 0 };
        // The summaries have flags of their own.
        let flag_count = 2 * handed * block.columns / 16;
        let summary = summary_columns(inputs) * padded_key_dim(inputs) * size_of::<f32>();
        let sizes = [
            LISTS_BYTES,
            slots * TASK_BYTES,
            (load.sequences + slots + handed) * TASK_BYTES,
            slots * SPLIT_SEQUENCE_BYTES,
            slots * heads * size_of::<i32>(),
            slots * heads * summary,
            flag_count * size_of::<u32>(),
        ];
        let offsets = sizes.map(|bytes| scratch.reserve(if is_planned { bytes } else { 0 }));
        let has_checkpoints = inputs.states.slots.is_some_and(|slots| slots.after.is_some());
        let state = block.key_dim * block.columns * size_of::<f32>();
        let kept = if has_checkpoints { sm_count } else { 0 };
        let [handed, kept] = [handed, kept].map(|count| scratch.reserve(count * state));
        Self { load, block, slots, may_cut, is_planned, flag_count, offsets, handed, kept }
    }

    /// Queues a whole call. `run` queues the chunked kernel on that many blocks.
    ///
    /// # Safety
    /// `problem` is made of `inputs`, whose tensors are alive, and `scratch` is the memory of the
    /// layout that `new` was given.
    pub unsafe fn run(
        &self,
        cuda: &Cuda<'_>,
        inputs: &AttentionInputs,
        problem: ProblemParam,
        scratch: *mut u8,
        run: impl Fn(Purpose, ProblemParam, ScheduleParam, usize) -> Result<()>,
    ) -> Result<()> {
        let (heads, delta_rule) = (inputs.value_heads, inputs.rule.is_delta());
        let places = self.offsets.map(|offset| scratch.wrapping_add(offset));
        let [lists, pieces, tasks, _, skipped, summaries, ready] = places;
        let divisor = |value| Divisor::new(value).expect("`can_number` bounds the streams");
        let slices = self.load.streams / heads;
        let mut outputs = ScheduleParam {
            list: std::ptr::null_mut(),
            tasks,
            value_heads: divisor(heads),
            slices: divisor(slices),
            group: divisor(heads / inputs.key_heads),
            halves: false,
            relays: false,
            summaries: TensorParam::new(None),
            skipped: std::ptr::null_mut(),
            state_columns: inputs.value_dim as i32,
            state_slices: slices as i32,
            handed: scratch.wrapping_add(self.handed),
            kept: scratch.wrapping_add(self.kept),
            ready,
        };
        if !self.is_planned {
            let Load { sequences, streams, costs, facts, .. } = self.load;
            outputs.halves = costs.halves(sequences * streams, facts);
            let blocks = (sequences * streams) << u32::from(outputs.halves);
            return run(Purpose::Outputs, problem, outputs, blocks);
        }
        outputs.list = lists.wrapping_add(TASK_LIST_BYTES);

        let (sm_count, facts) = (self.load.sm_count(), self.load.facts);
        let state_columns = if delta_rule { summary_columns(inputs) } else { inputs.value_dim };
        let state_slices = state_columns.div_ceil(self.block.columns);
        let may_skip = inputs.decay.is_some() && (!delta_rule || inputs.norm_eps.is_some());
        let params = Params {
            problem,
            scratch: places,
            flag_count: self.flag_count as u32,
            streams: self.load.streams as u32,
            summary_streams: (heads * state_slices) as u32,
            summary_columns: summary_columns(inputs) as u32,
            sm_count: sm_count as u32,
            slots: self.slots as u32,
            costs: self.load.costs,
            may_cut: self.may_cut,
            may_skip,
            per_channel: inputs.decay.is_some_and(|decay| decay.per_channel),
        };
        let surveyors = if may_skip { (self.slots * heads).min(2 * sm_count - 2) } else { 0 };
        let plan = Launch::new(
            1 + usize::from(self.slots > 0) + surveyors,
            PLAN_THREADS as u32,
            PLAN_SHARED_BYTES as u32,
        );
        // SAFETY: the caller's contract, and the kernel lists no more than `new` reserved room for.
        unsafe { cuda.launch(&plan_kernel(inputs.updates), &plan.early(facts), &params)? };
        if self.slots > 0 {
            let (columns, padded) = (summary_columns(inputs), padded_key_dim(inputs));
            let shape = [self.slots, heads, inputs.key_dim, columns];
            let strides = [heads * columns * padded, columns * padded, 1, padded];
            let view = Strided::new(summaries, DType::F32, inputs.v.device(), &shape, &strides)?;
            outputs.summaries = TensorParam::new(&view);
            let summarising = ScheduleParam {
                list: lists,
                tasks: pieces,
                skipped,
                ready: ready.wrapping_add(self.flag_count / 2 * size_of::<u32>()),
                state_columns: state_columns as i32,
                state_slices: state_slices as i32,
                ..outputs
            };
            run(Purpose::Summaries, problem.without_outputs(), summarising, sm_count)?;
            let (link, launch) = link(inputs, self.load.sequences.min(self.slots / 2), facts);
            // SAFETY: as above, and it reads only summaries that were just written.
            unsafe { cuda.launch(&link, &launch, &params)? };
        }
        run(Purpose::Outputs, problem, outputs, sm_count)
    }
}

/// Those of N, and of M or its diagonal.
fn summary_columns(inputs: &AttentionInputs) -> usize {
    let map =
        if inputs.rule.is_delta() { inputs.key_dim.next_multiple_of(LINK_COLUMNS) } else { 1 };
    inputs.value_dim.next_multiple_of(LINK_COLUMNS) + map
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(rows: usize, tokens: usize, streams: usize) -> Load {
        let facts = Facts::typical(Arch::HOPPER);
        let (steps, costs) = (tokens.div_ceil(STEP), Costs::hopper(facts));
        Load { sequences: rows, is_shared: false, rows, steps, streams, costs, facts }
    }

    #[test]
    fn only_long_sequences_with_few_heads_may_be_split() {
        for (rows, tokens, streams) in
            [(1, 32768, 32), (1, 32768, 48), (1, 32768, 64), (2, 2048, 8), (2, 4096, 8)]
        {
            assert!(load(rows, tokens, streams).slots() > 1);
        }
        for (rows, tokens, streams) in
            [(1, 256, 16), (1, 2048, 32), (1, 32768, 96), (1, 32768, 132), (8, 4096, 32)]
        {
            assert_eq!(load(rows, tokens, streams).slots(), 0);
        }
    }

    #[test]
    fn packed_sequences_need_more_tokens_to_be_split() {
        assert!(load(1, 2048, 8).slots() > 1);
        assert_eq!(Load { sequences: 2, ..load(1, 2048, 8) }.slots(), 0);
        assert!(Load { sequences: 2, ..load(1, 4096, 8) }.slots() > 1);
    }

    #[test]
    fn sequences_that_are_decoded_leave_a_prompt_its_second_blocks() {
        let beside_others = Load { sequences: 65, ..load(1, 2112, 32) };
        assert!(beside_others.slots() > 1);
        assert_eq!(Load { is_shared: true, ..beside_others }.slots(), 0);
    }

    #[test]
    fn scratch_does_not_grow_with_the_length() {
        assert_eq!(load(1, 320_000, 32).slots(), load(1, 32_000, 32).slots());
    }

    #[test]
    fn tasks_are_cut_only_where_they_may_not_all_get_an_sm() {
        assert!(load(8, 4096, 32).may_cut(8));
        assert!(load(4, 4096, 32).may_cut(4));
        assert!(!load(4, 512, 32).may_cut(4));
        assert!(!load(2, 4096, 32).may_cut(2));
    }
}
