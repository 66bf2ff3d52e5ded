//! One block of channels of one sequence, behind its starting state.

use std::ops::Range;

use chunkwise_core::conv::ConvInputs;
use chunkwise_core::{Span, Strided};
use fearless_simd::Simd;

use super::tile::{Lines, Patch, Tile};
use crate::rows::Row;

/// Positions count from the sequence's first token, so those of the starting state are negative.
///
/// It is made of live tensors, and its methods rely on that.
pub(super) struct Segment<'p> {
    inputs: &'p ConvInputs,
    /// Its number, or `None` for the padding behind the last one.
    pub sequence: Option<usize>,
    pub span: Span,
    pub channels: Range<usize>,
    slot: Option<usize>,
    is_padding: bool,
}

impl<'p> Segment<'p> {
    /// # Safety
    /// The problem's tensors outlive the result, and have those channels. `number` is a sequence's,
    /// or their count if they are packed.
    pub unsafe fn new(inputs: &'p ConvInputs, number: usize, channels: Range<usize>) -> Self {
        let (sequences, states) = (&inputs.sequences, &inputs.states);
        let sequence = Some(number).filter(|&number| number < sequences.count);
        // SAFETY: the caller's contract.
        let (span, slot, is_padding) = unsafe {
            match sequence {
                Some(n) => (sequences.span(n), states.start(n), states.is_padding(n)),
                None => (Span { row: 0, tokens: sequences.padding() }, None, true),
            }
        };
        Self { inputs, sequence, span, channels, slot, is_padding }
    }

    pub fn len(&self) -> isize {
        self.span.tokens.len() as isize
    }

    /// The position that many `steps` after `first`.
    pub fn advance(&self, first: isize, steps: isize) -> isize {
        first + steps * self.inputs.dilation as isize
    }

    /// Bit k says that tap k counts for the token at `position`. It is 0 for padding, and outside
    /// the sequence.
    #[inline]
    pub fn mask(&self, position: isize) -> u32 {
        let width = self.inputs.width;
        if self.is_padding || !(0..self.len()).contains(&position) {
            return 0;
        }
        let Some(ids) = &self.inputs.ids else { return (1 << width) - 1 };
        // SAFETY: `new`'s contract. With ids, a sequence is a whole row.
        let id = |back: isize| unsafe {
            ids.at(self.span.row, self.advance(position, -back).max(0) as usize)
        };
        let own = id(0);
        if own < 0 && ids.negative_pads {
            return 0;
        }
        (0..width as isize).fold(0, |mask, back| mask << 1 | u32::from(id(back) == own))
    }

    /// Those steps, which must all be tokens of the sequence.
    pub fn patch(&self, first: isize, steps: usize) -> Patch {
        let (row, token) = (self.span.row, self.span.tokens.start + first as usize);
        Patch { row, token, dilation: self.inputs.dilation, steps, channels: self.channels.clone() }
    }

    /// How many of the steps from `first` on lie before `position`.
    fn steps_before(&self, first: isize, steps: usize, position: isize) -> usize {
        ((position - first).max(0) as usize).div_ceil(self.inputs.dilation).min(steps)
    }

    /// A line for each of the `steps` from `first` on. Those outside the sequence must not be used.
    ///
    /// # Safety
    /// `tensor` is one of the problem's `[B, T, D]` inputs.
    pub unsafe fn read<S: Simd>(
        &self,
        simd: S,
        tensor: &Strided,
        (first, steps): (isize, usize),
        tile: &mut Tile<'_>,
    ) -> Lines {
        let [begin, end] = [0, self.len()].map(|at| self.steps_before(first, steps, at));
        if begin < end {
            let patch = self.patch(self.advance(first, begin as isize), end - begin);
            match patch.in_place(tensor) {
                Some(lines) if begin == 0 => return lines,
                // SAFETY: the caller's contract, and the patch is inside the sequence.
                _ => unsafe { tile.load(simd, tensor, &patch, begin) },
            }
        }
        tile.lines()
    }

    /// As [`Segment::read`] for x, but with the starting state in front.
    pub fn history<S: Simd>(
        &self,
        simd: S,
        (first, steps): (isize, usize),
        tile: &mut Tile<'_>,
    ) -> Lines {
        // SAFETY: x is one of the inputs.
        let lines = unsafe { self.read(simd, &self.inputs.x, (first, steps), tile) };
        if first >= 0 {
            return lines;
        }
        for step in 0..self.steps_before(first, steps, 0) {
            self.load_input(simd, self.advance(first, step as isize), tile.line(step));
        }
        tile.lines()
    }

    /// The channels of position `index` of a state in an `[N or slots, D, L]` tensor.
    pub fn state_row(&self, states: &Strided, slot: usize, index: isize) -> Row {
        Row::new(states, &[slot, self.channels.start, index as usize], 1)
    }

    /// Loads the input at a position before the sequence's end. In front of the state it is 0.
    fn load_input<S: Simd>(&self, simd: S, position: isize, line: &mut [f32]) {
        let (inputs, line) = (self.inputs, &mut line[..self.channels.len()]);
        let index = position + inputs.state_len as isize;
        let row = match (&inputs.states.source, self.slot) {
            _ if position >= 0 => {
                let token = self.span.tokens.start + position as usize;
                Row::new(&inputs.x, &[self.span.row, token, self.channels.start], 2)
            }
            (Some(source), Some(slot)) if index >= 0 => self.state_row(source, slot, index),
            _ => return line.fill(0.0),
        };
        // SAFETY: `new`'s contract, and the row is inside its tensor.
        unsafe { row.load(simd, line) };
    }

    /// Makes the sequence's stores, through `line`.
    ///
    /// # Safety
    /// Nothing else uses these channels of its slots, and nothing will read its starting state.
    pub unsafe fn store_states<S: Simd>(&self, simd: S, line: &mut [f32]) {
        let (states, len) = (&self.inputs.states, self.inputs.state_len as isize);
        let (Some(target), Some(sequence)) = (&states.target, self.sequence) else { return };
        // SAFETY: `new`'s contract.
        let stores = unsafe { states.stores(sequence, self.span.tokens.len()) };
        // The slot that was read comes last. Filled from its oldest end, it loses only what has been
        // moved already.
        let was_read = |&(slot, _): &(usize, usize)| Some(slot) == self.slot;
        for (slot, after) in stores.clone().filter(|x| !was_read(x)).chain(stores.filter(was_read))
        {
            for index in 0..len {
                self.load_input(simd, after as isize - len + index, line);
                // SAFETY: the caller's contract, and validation checked the slot.
                unsafe {
                    self.state_row(target, slot, index).store(simd, &line[..self.channels.len()])
                };
            }
        }
    }
}
