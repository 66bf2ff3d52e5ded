//! One block of channels of one sequence, with the sequence's starting state in front of its tokens.

use std::ops::Range;

use chunkwise_core::conv::{Columns, ConvInputs};
use chunkwise_core::{Span, Strided};
use fearless_simd::Simd;

use super::gates::write_products;
use super::tile::{Lines, Patch, STRIDE, Tile};
use crate::rows::{Row, round_to};

/// The inputs that the taps of some steps read.
#[derive(Clone, Copy)]
pub(super) struct History {
    pub inputs: Lines,
    /// With an input gate, x and the gate, of which `inputs` are the products.
    pub factors: Option<[Lines; 2]>,
}

/// Positions count from the sequence's first token, so those of the starting state are negative.
///
/// It is made of live tensors, and its methods rely on that.
pub(super) struct Segment<'p> {
    inputs: &'p ConvInputs,
    /// Its number, or `None` for the padding behind the last one.
    pub sequence: Option<usize>,
    pub span: Span,
    pub channels: Range<usize>,
    /// The index of its starting state, unless that is zeros.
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

    /// As [`Segment::read`] for the gated x, but with the starting state in front. Without an input
    /// gate it uses only the first tile.
    pub fn history<S: Simd>(
        &self,
        simd: S,
        run @ (first, steps): (isize, usize),
        [tile, x_tile, gate_tile]: &mut [Tile<'_>; 3],
    ) -> History {
        let [begin, end] = [0, self.len()].map(|at| self.steps_before(first, steps, at));
        let (x, mut factors) = (&self.inputs.x, None);
        // SAFETY: x and the gate are inputs, and only their lines inside the sequence are used.
        let mut inputs = unsafe {
            if let Some(gate) = &self.inputs.input_gate {
                let [a, b] =
                    [self.read(simd, x, run, x_tile), self.read(simd, gate, run, gate_tile)];
                let (products, len) = (tile.lines(), self.channels.len().next_multiple_of(STRIDE));
                write_products(simd, [a, b, products], &mut (begin..end), len, x.dtype());
                factors = Some([a, b]);
                products
            } else {
                self.read(simd, x, run, tile)
            }
        };
        if first < 0 {
            for step in 0..begin {
                self.load_input(simd, self.advance(first, step as isize), tile.line(step));
            }
            inputs = tile.lines();
        }
        History { inputs, factors }
    }

    /// The channels of position `index` of a state in an `[N or slots, D, L]` tensor.
    pub fn state_row(&self, states: &Strided, slot: usize, index: isize) -> Row {
        Row::new(states, &[slot, self.channels.start, index as usize], 1)
    }

    /// Whether a state that is stored after that many tokens keeps the input at `position`.
    pub fn keeps(&self, position: isize, after: usize) -> bool {
        // SAFETY: `new`'s contract. With ids, a sequence is a whole row, and a state ends at `after`.
        self.inputs
            .ids
            .as_ref()
            .is_none_or(|ids| unsafe { ids.keeps(self.span.row, position, after) })
    }

    fn columns(&self) -> Option<Columns> {
        // SAFETY: `new`'s contract.
        self.sequence.map(|sequence| unsafe { self.inputs.columns(sequence) })
    }

    /// Loads the input at a position before the sequence's end. In front of the state it is 0.
    fn load_input<S: Simd>(&self, simd: S, position: isize, line: &mut [f32]) {
        let (inputs, line) = (self.inputs, &mut line[..self.channels.len()]);
        if position < 0 {
            let column = self.columns().and_then(|columns| columns.column_of(position));
            let (Some(source), Some(slot), Some(column)) =
                (&inputs.states.source, self.slot, column)
            else {
                return line.fill(0.0);
            };
            // SAFETY: `new`'s contract, and validation checked the slot and the column.
            return unsafe { self.state_row(source, slot, column as isize).load(simd, line) };
        }
        let token = self.span.tokens.start + position as usize;
        let row = |tensor, channel| Row::new(tensor, &[self.span.row, token, channel], 2);
        // SAFETY: `new`'s contract, and the token is one of the sequence's.
        unsafe { row(&inputs.x, self.channels.start).load(simd, line) };
        let Some(gate) = &inputs.input_gate else { return };
        let mut factors = [0.0; 4 * STRIDE];
        let firsts = self.channels.clone().step_by(factors.len());
        for (channel, values) in firsts.zip(line.chunks_mut(factors.len())) {
            // SAFETY: as above, and the gate is shaped like x.
            unsafe { row(gate, channel).load(simd, &mut factors[..values.len()]) };
            values.iter_mut().zip(&factors).for_each(|(value, factor)| *value *= factor);
            round_to(simd, inputs.x.dtype(), values);
        }
    }

    /// Stores the sequence's states, with `line` as the buffer.
    ///
    /// # Safety
    /// Nothing else uses these channels of its slots, and nothing will read its starting state.
    pub unsafe fn store_states<S: Simd>(&self, simd: S, line: &mut [f32]) {
        let (states, len) = (&self.inputs.states, self.inputs.state_len);
        let (Some(target), Some(sequence), Some(columns)) =
            (&states.target, self.sequence, self.columns())
        else {
            return;
        };
        let (line, tokens) = (&mut line[..self.channels.len()], self.span.tokens.len());
        // SAFETY: `new`'s contract.
        let stores = unsafe { states.stores(sequence, tokens) };
        // The slot that was read comes last, since the others are made from it.
        let was_read = |&(slot, _): &(usize, usize)| Some(slot) == self.slot;
        for (slot, after) in stores.clone().filter(|x| !was_read(x)).chain(stores.filter(was_read))
        {
            let after = columns.after(after);
            // Columns are filled in the order in which each is read before it is overwritten.
            let moves_right = columns.column_of(columns.position_of(0, after)).is_none();
            for index in 0..len {
                let column = if moves_right { len - 1 - index } else { index };
                let position = columns.position_of(column, after);
                if position < self.len() && self.keeps(position, after) {
                    self.load_input(simd, position, line);
                } else {
                    line.fill(0.0);
                }
                // SAFETY: the caller's contract, and validation checked the slot.
                unsafe { self.state_row(target, slot, column as isize).store(simd, line) };
            }
        }
    }
}
