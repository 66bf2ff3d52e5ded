//! A short sequence, token by token.
//!
//! A dense f32 state is read where it lies, and each step writes straight to the slot that wants its
//! result. Any other state passes through scratch memory, in its own orientation.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use chunkwise_core::attention::{AttentionInputs, MAX_KEY_DIM};
use fearless_simd::prelude::*;

use super::head::{DecayKind, Head, StoredState, VALUE_AXIS, exponentiate, fastest_axis};
use super::scratch::{carve, floats_of};
use super::step::{Matrix, Step, Token};
use crate::transpose::MAX_LANES;

pub(super) fn scratch_floats(inputs: &AttentionInputs) -> usize {
    let [keys, values] = [inputs.key_dim, inputs.value_dim].map(|x| x.next_multiple_of(MAX_LANES));
    floats_of::<Token>() + keys * values
}

/// The state as `rows` runs of `len` elements along `axis`.
#[derive(Clone, Copy)]
struct Orientation {
    axis: usize,
    rows: usize,
    len: usize,
    /// `len`, rounded up to whole vectors.
    columns: usize,
}

impl Orientation {
    fn new(inputs: &AttentionInputs, lanes: usize) -> Self {
        let states = inputs.states.source.as_ref().or(inputs.states.target.as_ref());
        let axis = states.map_or(VALUE_AXIS, fastest_axis);
        let (rows, len) = match axis {
            VALUE_AXIS => (inputs.key_dim, inputs.value_dim),
            _ => (inputs.value_dim, inputs.key_dim),
        };
        Self { axis, rows, len, columns: len.next_multiple_of(lanes) }
    }

    /// The stored state itself, if steps can work on it.
    fn in_place(self, state: StoredState<'_>) -> Option<Matrix> {
        let data = state.row(self.axis, 0, 0).as_f32().filter(|_| self.len == self.columns)?;
        let across = if self.axis == VALUE_AXIS { self.axis - 1 } else { self.axis + 1 };
        Some(Matrix { data, stride: state.tensor.strides()[across] })
    }

    /// # Safety
    /// `state` is alive and the caller's to write. `matrix` has this shape, and either is `state` or
    /// does not overlap it.
    unsafe fn store<S: Simd>(self, simd: S, matrix: Matrix, state: StoredState<'_>) {
        if self.in_place(state) == Some(matrix) {
            return;
        }
        for row in 0..self.rows {
            // SAFETY: the caller's contract.
            unsafe {
                let values = from_raw_parts(matrix.data.add(row * matrix.stride), self.len);
                state.row(self.axis, row, 0).store(simd, values);
            }
        }
    }
}

/// Runs all columns of `head`. With `fetch_next`, the next head's state is fetched meanwhile.
#[inline(never)]
pub(super) fn run<S: Simd>(simd: S, head: &Head<'_>, fetch_next: bool, mut scratch: &mut [f32]) {
    let (inputs, token) = (head.inputs, carve::<Token>(&mut scratch));
    let shape @ Orientation { axis, rows, len, columns } = Orientation::new(inputs, S::f32s::LEN);
    let own = Matrix { data: scratch[..rows * columns].as_mut_ptr(), stride: columns };
    let start = head.start();
    let mut current = start.and_then(|start| shape.in_place(start)).unwrap_or(own);
    if current == own {
        for row in 0..rows {
            // SAFETY: the row is inside the scratch memory, and `Head` vouches for the state.
            unsafe {
                let values = from_raw_parts_mut(own.data.add(row * columns), columns);
                start.inspect(|start| start.row(axis, row, 0).load(simd, &mut values[..len]));
                values[start.map_or(0, |_| len)..].fill(0.0);
            }
        }
    }
    let mut upcoming = start.filter(|_| fetch_next).map(|start| start.next_head());
    for done in 0..=head.len() {
        let stores_after = |tokens| head.stores().filter(move |store| store.1 == tokens);
        // SAFETY: `Head` vouches for the states, and distinct slots do not overlap.
        stores_after(done).for_each(|(state, _)| unsafe { shape.store(simd, current, state) });
        if done == head.len() {
            break;
        }
        let beta = simd.vectorize(
            #[inline(always)]
            || load(simd, head, done, token),
        );
        let target =
            stores_after(done + 1).find_map(|store| shape.in_place(store.0)).unwrap_or(own);
        let step = Step { source: current, target, rows, columns, beta, upcoming };
        // SAFETY: both matrices have that shape, and the target is scratch or a slot of this head.
        unsafe {
            if axis == VALUE_AXIS { step.by_keys(simd, token) } else { step.by_values(simd, token) }
        }
        token.out[..inputs.value_dim].iter_mut().for_each(|out| *out *= inputs.scale);
        head.store_output(simd, done, 0..inputs.value_dim, &token.out);
        (current, upcoming) = (target, None);
    }
}

/// Fills `token`, and returns its beta.
#[inline(always)]
fn load<S: Simd>(simd: S, head: &Head<'_>, index: usize, token: &mut Token) -> Option<f32> {
    let channels = head.inputs.key_dim.next_multiple_of(S::f32s::LEN).min(MAX_KEY_DIM);
    let mut scalars = [0.0; MAX_LANES];
    head.load_query_and_key(simd, index, &mut token.q, &mut token.k);
    head.load_value(simd, index, 0..head.inputs.value_dim, &mut token.v);
    if head.decay_kind() == DecayKind::PerChannel {
        head.load_channel_decays(simd, index, &mut token.decay);
        exponentiate(simd, &mut token.decay[..channels]);
    } else {
        head.load_head_decays(simd, index..index + 1, &mut scalars);
        exponentiate(simd, &mut scalars[..S::f32s::LEN]);
        token.decay[..channels].fill(scalars[0]);
    }
    head.load_betas(simd, index..index + 1, &mut scalars);
    head.inputs.rule.beta().map(|_| scalars[0])
}
