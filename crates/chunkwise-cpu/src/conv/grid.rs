//! How a problem is cut into blocks of channels and chunks of tokens.

use std::ops::Range;

use chunkwise_core::Strided;
use chunkwise_core::conv::{ConvInputs, is_time_fastest};

use super::segment::Segment;
use super::tile::STRIDE;

/// The most steps that a kernel takes at once.
pub(super) const MAX_STEPS: usize = 256;

/// Within a chunk, each run of steps prefetches the next run's memory.
const RUNS_PER_CHUNK: usize = 8;

/// The sizes of the blocks and chunks. They depend on shapes and strides alone.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grid {
    /// The channels in a block: a multiple of [`STRIDE`].
    pub pitch: usize,
    /// The steps that a kernel takes at once.
    pub steps: usize,
    pub blocks: usize,
    pub chunks_per_row: usize,
    pub chunks: usize,
}

impl Grid {
    /// Makes tiles long along the axis that is the faster in `tensors`, so that they are read and
    /// written in long runs. `wide` is their channels and steps where all tensors are channel-last.
    pub fn new<'t>(
        inputs: &ConvInputs,
        tensors: impl Iterator<Item = &'t Strided> + Clone,
        wide: [usize; 2],
    ) -> Self {
        let mut orders = tensors.map(is_time_fastest);
        let [channels, steps] = match (orders.clone().any(|x| x), orders.all(|x| x)) {
            (false, _) => wide,
            (true, false) => [128, 128],
            (true, true) => [STRIDE, MAX_STEPS],
        };
        let (batch, tokens) = (inputs.sequences.batch, inputs.sequences.tokens);
        let blocks = inputs.channels.div_ceil(channels);
        let pitch = inputs.channels.div_ceil(blocks.max(1)).max(1).next_multiple_of(STRIDE);
        let chunks_per_row = tokens.div_ceil(RUNS_PER_CHUNK * steps).max(1);
        // Rows without tokens can be any number, and have work only where they pass a state on.
        let idle = tokens == 0 && inputs.states.source.or(inputs.states.target).is_none();
        Self {
            pitch,
            steps: steps.min(tokens.max(1)),
            blocks: inputs.channels.div_ceil(pitch),
            chunks_per_row,
            chunks: if idle { 0 } else { batch * chunks_per_row },
        }
    }

    pub fn channels(&self, inputs: &ConvInputs, block: usize) -> Range<usize> {
        block * self.pitch..inputs.channels.min((block + 1) * self.pitch)
    }

    /// The sequences, and then the padding, that have tokens in a chunk, each with those tokens'
    /// positions. An empty sequence belongs to the chunk where it would start, or else to the last.
    ///
    /// # Safety
    /// The problem's index tensors are alive while the iterator is in use.
    pub unsafe fn segments<'p>(
        &self,
        inputs: &'p ConvInputs,
        chunk: usize,
        block: usize,
    ) -> impl Iterator<Item = (Segment<'p>, Range<isize>)> {
        let (sequences, channels) = (&inputs.sequences, self.channels(inputs, block));
        let (row, index) = (chunk / self.chunks_per_row, chunk % self.chunks_per_row);
        let len = RUNS_PER_CHUNK * self.steps;
        let start = index * len;
        let end = if index + 1 == self.chunks_per_row { usize::MAX } else { start + len };
        // SAFETY: the caller's contract. Numbers go up to the count, and only if there are offsets.
        let segment = move |number| unsafe { Segment::new(inputs, number, channels.clone()) };
        let mut numbers = row..row + 1;
        if sequences.offsets.is_some() {
            // Find the first one that is not over before the chunk.
            let mut high = sequences.count;
            numbers = 0..high + 1;
            while numbers.start < high {
                let middle = numbers.start.midpoint(high);
                // SAFETY: the caller's contract, and `middle` is below the count.
                let tokens = unsafe { sequences.span(middle) }.tokens;
                if tokens.start < start && tokens.end <= start {
                    numbers.start = middle + 1;
                } else {
                    high = middle;
                }
            }
        }
        numbers.map(segment).map_while(move |segment| {
            let tokens = segment.span.tokens.clone();
            let position =
                |token: usize| (token.clamp(tokens.start, tokens.end) - tokens.start) as isize;
            (tokens.start < end).then(|| (segment, position(start)..position(end)))
        })
    }

    /// Cuts `positions` into runs of steps: the first position of each, and its number of steps.
    pub fn runs(
        &self,
        positions: Range<isize>,
        dilation: usize,
    ) -> impl Iterator<Item = (isize, usize)> {
        let (most, end) = (self.steps, positions.end);
        positions.take(dilation).flat_map(move |phase| {
            (phase..end)
                .step_by(most * dilation)
                .map(move |first| (first, ((end - first) as usize).div_ceil(dilation).min(most)))
        })
    }
}
