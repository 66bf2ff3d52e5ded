//! Steps of a block of channels as lines of f32, and their copying from and to a `[B, T, D]` tensor.

use std::ops::Range;

use chunkwise_core::Strided;
use chunkwise_core::conv::is_time_fastest;
use fearless_simd::Simd;

use crate::processor::{LINE_BYTES, prefetch};
use crate::rows::Row;
use crate::transpose::{MAX_LANES, transpose};

/// The vectors that kernels take at once.
pub(super) const VECTORS: usize = 4;

/// Lines are a multiple of this long.
pub(super) const STRIDE: usize = VECTORS * MAX_LANES;

pub(super) type Batch<S> = [<S as Simd>::f32s; VECTORS];

/// Evenly spaced lines, in a tile or in a tensor.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lines {
    first: *mut f32,
    pitch: isize,
}

impl Lines {
    #[inline(always)]
    pub fn at(self, line: usize) -> *mut f32 {
        self.first.wrapping_offset(line as isize * self.pitch)
    }

    /// The lines from `line` on.
    #[inline(always)]
    pub fn from(self, line: usize) -> Self {
        Self { first: self.at(line), ..self }
    }

    /// The lines from `line` back, in reverse order.
    #[inline(always)]
    pub fn back_from(self, line: usize) -> Self {
        Self { first: self.at(line), pitch: -self.pitch }
    }
}

/// Some steps of some channels of a `[B, T, D]` tensor.
#[derive(Clone, Debug)]
pub(super) struct Patch {
    pub row: usize,
    pub token: usize,
    pub dilation: usize,
    pub steps: usize,
    pub channels: Range<usize>,
}

impl Patch {
    fn along_channels(&self, tensor: &Strided, step: usize) -> Row {
        Row::new(tensor, &[self.row, self.token + step * self.dilation, self.channels.start], 2)
    }

    fn along_time(&self, tensor: &Strided, channel: usize) -> Row {
        Row::new(tensor, &[self.row, self.token, self.channels.start + channel], 1)
            .every(self.dilation)
    }

    fn is_transposed_in(&self, tensor: &Strided) -> bool {
        is_time_fastest(tensor) && self.steps >= MAX_LANES / 2
    }

    /// Its lines in the tensor itself, if kernels can use them as they are.
    pub fn in_place(&self, tensor: &Strided) -> Option<Lines> {
        let first = self.along_channels(tensor, 0).as_f32()?;
        let pitch = tensor.strides()[1].wrapping_mul(self.dilation) as isize;
        self.channels.len().is_multiple_of(STRIDE).then_some(Lines { first, pitch })
    }
}

/// The memory that some later steps will use. A kernel fetches it as it goes, so that waiting for
/// memory overlaps with arithmetic.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ahead {
    address: *const u8,
    step_bytes: usize,
    element_bytes: usize,
}

impl Ahead {
    /// A patch that is copied needs all its steps at once, and one that is used in place a pair at a time.
    pub fn new(tensor: &Strided, patch: &Patch) -> Self {
        let element_bytes = tensor.dtype().size();
        let step_bytes = tensor.strides()[1].wrapping_mul(patch.dilation * element_bytes);
        let steps = if patch.in_place(tensor).is_some() { 2 } else { patch.steps };
        let first = tensor.address(&[patch.row, patch.token, patch.channels.start]);
        Self {
            address: first.wrapping_add(steps.wrapping_mul(step_bytes)),
            step_bytes,
            element_bytes,
        }
    }

    /// Fetches what corresponds to one step's batch of channels that starts at `at`.
    #[inline(always)]
    pub fn fetch<S: Simd>(self, step: usize, at: usize) {
        let line_start = self.address.wrapping_add(step.wrapping_mul(self.step_bytes));
        for line in 0..size_of::<Batch<S>>() / LINE_BYTES {
            let channel = at + line * LINE_BYTES / size_of::<f32>();
            prefetch(line_start.wrapping_add(channel * self.element_bytes));
        }
    }
}

/// Lines in scratch memory. What lies beyond the channels and steps in use is arbitrary.
pub(super) struct Tile<'s> {
    values: &'s mut [f32],
    pitch: usize,
    /// The buffer of a transposition: a few channels, each along time.
    columns: &'s mut [f32],
}

impl<'s> Tile<'s> {
    /// Rows that are a power of two apart would share cache sets.
    fn sizes(channels: usize, lines: usize) -> (usize, usize) {
        let transposed_lines = if lines >= MAX_LANES / 2 { lines + MAX_LANES } else { lines };
        (channels + MAX_LANES, transposed_lines)
    }

    /// The scratch memory of one tile.
    pub fn floats(channels: usize, lines: usize) -> usize {
        let (pitch, lines) = Self::sizes(channels, lines);
        (pitch + MAX_LANES) * lines
    }

    /// Takes its memory from the front of `scratch`.
    pub fn new(scratch: &mut &'s mut [f32], channels: usize, lines: usize) -> Self {
        let own = scratch.split_off_mut(..Self::floats(channels, lines)).expect("it was planned");
        let (pitch, lines) = Self::sizes(channels, lines);
        let (values, columns) = own.split_at_mut(pitch * lines);
        Self { values, pitch, columns }
    }

    pub fn line(&mut self, line: usize) -> &mut [f32] {
        &mut self.values[line * self.pitch..][..self.pitch]
    }

    pub fn lines(&mut self) -> Lines {
        Lines { first: self.values.as_mut_ptr(), pitch: self.pitch as isize }
    }

    /// Fills its lines from `first_line` on. Later lines may change too.
    ///
    /// # Safety
    /// The tensor is alive in host memory, and the patch is inside it.
    pub unsafe fn load<S: Simd>(
        &mut self,
        simd: S,
        tensor: &Strided,
        patch: &Patch,
        first_line: usize,
    ) {
        let (channels, steps) = (patch.channels.len(), patch.steps);
        if !patch.is_transposed_in(tensor) {
            for step in 0..steps {
                let line = &mut self.line(first_line + step)[..channels];
                // SAFETY: the caller's contract.
                unsafe { patch.along_channels(tensor, step).load(simd, line) };
            }
            return;
        }
        let len = steps.next_multiple_of(MAX_LANES);
        for first in (0..channels).step_by(MAX_LANES) {
            for (channel, column) in
                (first..channels).zip(self.columns.chunks_mut(len).take(MAX_LANES))
            {
                // SAFETY: the caller's contract.
                unsafe { patch.along_time(tensor, channel).load(simd, &mut column[..steps]) };
            }
            let target = &mut self.values[first_line * self.pitch + first..];
            transpose(simd, [MAX_LANES, steps], (self.columns, len), (target, self.pitch));
        }
    }

    /// Has `fill` write the patch's lines, in the tensor itself or else here, and sees that they get
    /// to the tensor.
    ///
    /// # Safety
    /// As for [`Tile::load`], and the patch is the caller's alone to write.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(
        &mut self,
        simd: S,
        tensor: &Strided,
        patch: &Patch,
        fill: impl FnOnce(Lines),
    ) {
        let in_place = patch.in_place(tensor);
        fill(in_place.unwrap_or_else(|| self.lines()));
        if in_place.is_none() {
            // SAFETY: the caller's contract.
            unsafe { self.store(simd, tensor, patch) };
        }
    }

    /// # Safety
    /// As for [`Tile::write`].
    unsafe fn store<S: Simd>(&mut self, simd: S, tensor: &Strided, patch: &Patch) {
        let (channels, steps) = (patch.channels.len(), patch.steps);
        if !patch.is_transposed_in(tensor) {
            for step in 0..steps {
                // SAFETY: the caller's contract.
                unsafe {
                    patch.along_channels(tensor, step).store(simd, &self.line(step)[..channels])
                };
            }
            return;
        }
        let len = steps.next_multiple_of(MAX_LANES);
        for first in (0..channels).step_by(MAX_LANES) {
            transpose(
                simd,
                [steps, MAX_LANES],
                (&self.values[first..], self.pitch),
                (self.columns, len),
            );
            for (channel, column) in (first..channels).zip(self.columns.chunks(len).take(MAX_LANES))
            {
                // SAFETY: the caller's contract.
                unsafe { patch.along_time(tensor, channel).store(simd, &column[..steps]) };
            }
        }
    }
}
