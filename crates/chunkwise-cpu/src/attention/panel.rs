//! A state as the chunk form keeps it: in panels of a few columns, each of which stays in the L1 cache while
//! a chunk reads and updates it.

use std::ops::Range;

use chunkwise_core::attention::{MAX_KEY_DIM, MAX_VALUE_DIM};
use fearless_simd::prelude::*;

use super::head::{KEY_AXIS, StoredState, VALUE_AXIS, fastest_axis};
use super::product::{Line, MAX_COLUMNS, ROW_BLOCK, VECTORS, dot, load_line, store_line, width};
use crate::transpose::{MAX_LANES, transpose};

/// Room for the rows of a panel's transpose, or for one whole row along V.
pub(super) type Staging = [[f32; MAX_KEY_DIM]; MAX_COLUMNS];
const _: () = assert!(MAX_KEY_DIM * MAX_COLUMNS >= MAX_VALUE_DIM);

/// Some `columns` of a state. What lies past K or the last column holds anything.
pub(super) struct Panels<'s> {
    values: &'s mut [f32],
    key_dim: usize,
    columns: Range<usize>,
}

impl<'s> Panels<'s> {
    pub fn floats(key_dim: usize, columns: usize) -> usize {
        key_dim.next_multiple_of(MAX_LANES) * columns.next_multiple_of(MAX_COLUMNS)
    }

    /// Takes its memory off the front of `scratch`.
    pub fn new(scratch: &mut &'s mut [f32], key_dim: usize, columns: Range<usize>) -> Self {
        let values = scratch.split_off_mut(..Self::floats(key_dim, columns.len()));
        Self { values: values.expect("the plan sized the scratch"), key_dim, columns }
    }

    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    pub fn key_dim(&self) -> usize {
        self.key_dim
    }

    pub fn address(&self) -> *const u8 {
        self.values.as_ptr().cast()
    }

    #[inline(always)]
    pub fn panel<S: Simd>(&self, index: usize) -> &[f32] {
        let len = self.key_dim.next_multiple_of(MAX_LANES) * width::<S>();
        &self.values[index * len..][..len]
    }

    /// As [`Panels::iter_mut`].
    #[inline(always)]
    pub fn iter<S: Simd>(&self) -> impl Iterator<Item = (usize, &[f32])> {
        let panels = 0..self.columns.len().div_ceil(width::<S>());
        panels.map(|index| (index * width::<S>(), self.panel::<S>(index)))
    }

    /// Each panel, with the offset of its first column within `columns`.
    #[inline(always)]
    pub fn iter_mut<S: Simd>(&mut self) -> impl Iterator<Item = (usize, &mut [f32])> {
        let len = self.key_dim.next_multiple_of(MAX_LANES) * width::<S>();
        (0..self.columns.len()).step_by(width::<S>()).zip(self.values.chunks_exact_mut(len))
    }

    pub fn copy_from(&mut self, other: &Panels<'_>) {
        self.values.copy_from_slice(other.values);
    }

    /// The dot product of each row with that of `other`.
    #[inline(never)]
    pub fn dot_rows<S: Simd>(&self, simd: S, other: &Panels<'_>, dots: &mut [f32]) {
        simd.vectorize(
            #[inline(always)]
            || {
                let width = width::<S>();
                let (whole, rest) = (self.columns.len() / width, self.columns.len() % width);
                // The rows of a block are neighbours in each panel.
                for first in (0..self.key_dim).step_by(ROW_BLOCK) {
                    let mut sums = [[S::f32s::splat(simd, 0.0); VECTORS]; ROW_BLOCK];
                    for index in 0..whole {
                        let a = &self.panel::<S>(index)[first * width..][..ROW_BLOCK * width];
                        let b = &other.panel::<S>(index)[first * width..][..ROW_BLOCK * width];
                        for (row, sums) in sums.iter_mut().enumerate() {
                            let a: Line<S> = load_line(simd, &a[row * width..]);
                            let b: Line<S> = load_line(simd, &b[row * width..]);
                            for (n, sum) in sums.iter_mut().enumerate() {
                                *sum = a[n].mul_add(b[n], *sum);
                            }
                        }
                    }
                    for (key, sums) in (first..).zip(&sums) {
                        let mut sum = sums[0];
                        for &other in &sums[1..] {
                            sum += other;
                        }
                        dots[key] = sum.reduce_sum();
                        if rest > 0 {
                            let (a, b) = (self.panel::<S>(whole), other.panel::<S>(whole));
                            dots[key] += dot(simd, &a[key * width..][..rest], &b[key * width..]);
                        }
                    }
                }
            },
        )
    }

    /// Fills it from `state`, or with zeros.
    #[inline(never)]
    pub fn load<S: Simd>(
        &mut self,
        simd: S,
        state: Option<StoredState<'_>>,
        staging: &mut Staging,
    ) {
        let Some(state) = state else { return self.values.fill(0.0) };
        let (key_dim, columns, width) = (self.key_dim, self.columns(), width::<S>());
        if fastest_axis(state.tensor) == VALUE_AXIS {
            return simd.vectorize(
                #[inline(always)]
                || {
                    for key in 0..key_dim {
                        let row = state.row(VALUE_AXIS, key, columns.start);
                        // SAFETY: `Head` vouches for the state, and these are some of its columns.
                        unsafe { row.load(simd, &mut staging.as_flattened_mut()[..columns.len()]) };
                        for (offset, panel) in self.iter_mut::<S>() {
                            let line = load_line(simd, &staging.as_flattened()[offset..]);
                            store_line::<S, VECTORS>(line, &mut panel[key * width..]);
                        }
                    }
                },
            );
        }
        for (offset, panel) in self.iter_mut::<S>() {
            for (column, values) in columns.clone().skip(offset).zip(&mut staging[..width]) {
                // SAFETY: as above.
                unsafe { state.row(KEY_AXIS, column, 0).load(simd, &mut values[..key_dim]) };
            }
            transpose(
                simd,
                [width, key_dim],
                (staging.as_flattened(), MAX_KEY_DIM),
                (panel, width),
            );
        }
    }

    /// Writes it to `state`.
    #[inline(never)]
    pub fn store<S: Simd>(&mut self, simd: S, state: StoredState<'_>, staging: &mut Staging) {
        let (key_dim, columns, width) = (self.key_dim, self.columns(), width::<S>());
        if fastest_axis(state.tensor) == VALUE_AXIS {
            return simd.vectorize(
                #[inline(always)]
                || {
                    for key in 0..key_dim {
                        for (offset, panel) in self.iter_mut::<S>() {
                            let line = load_line(simd, &panel[key * width..]);
                            store_line::<S, VECTORS>(
                                line,
                                &mut staging.as_flattened_mut()[offset..],
                            );
                        }
                        let row = state.row(VALUE_AXIS, key, columns.start);
                        // SAFETY: `Head` vouches for the state, and the columns are the task's own.
                        unsafe { row.store(simd, &staging.as_flattened()[..columns.len()]) };
                    }
                },
            );
        }
        for (offset, panel) in self.iter_mut::<S>() {
            let rows = (staging.as_flattened_mut(), MAX_KEY_DIM);
            transpose(simd, [key_dim, width], (panel, width), rows);
            for (column, values) in columns.clone().skip(offset).zip(&staging[..width]) {
                // SAFETY: as above.
                unsafe { state.row(KEY_AXIS, column, 0).store(simd, &values[..key_dim]) };
            }
        }
    }
}
