//! What a caller can choose.

use crate::{State, View};

/// The optional arguments of linear attention. The default is plain linear attention from zeros.
#[derive(Debug)]
#[non_exhaustive]
pub struct AttentionOptions<'a> {
    /// The logarithm of the decay, from 0 down to `-inf`: `[HV]`, `[B, T, HV]` or `[B, T, HV, K]`.
    pub log_decay: Option<View<'a>>,
    /// `[B, T, HV]`, or `[B, T, n, HV]` for n updates a token, from 0 to 2. Giving it turns the
    /// delta rule on.
    pub beta: Option<View<'a>>,
    /// The factor on the output, by default `K^-0.5`.
    pub scale: Option<f32>,
    /// Whether q and k become `x / sqrt(sum(x^2) + qk_eps)` first.
    pub normalize_qk: bool,
    /// See `normalize_qk`. By default 1e-6.
    pub qk_eps: f32,
    /// Makes `log_decay` the raw input of this gate.
    pub gate: Option<Gate<'a>>,
    /// Makes `beta` logits: this number times their sigmoid is used.
    pub beta_sigmoid_scale: Option<f32>,
    /// `[HV]` or `[HV, V]`: this times v is added to the output.
    pub skip: Option<View<'a>>,
    /// `[N + 1]` offsets of the sequences packed into a single batch row. Tokens after the last
    /// offset are padding, and their output is 0.
    pub cu_seqlens: Option<View<'a>>,
    /// The starting state `[N, HV, K, V]`, or a pool of them. By default zeros.
    pub state: Option<State<'a>>,
    /// Whether to return each sequence's final state.
    pub return_state: bool,
    /// Whether a sequence's bits must not depend on its neighbours or its offset. A GPU then splits
    /// no sequence over time, and chooses each one's kernel by its own length.
    pub batch_invariant: bool,
    /// With `batch_invariant`, the form that every sequence takes whatever its length. Without it,
    /// this is a hint that changes nothing. It is refused with a journal.
    pub form: Option<AttentionForm>,
}

/// The two ways to compute the recurrence. Their results differ in the last bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionForm {
    /// As prefill does. A cut after any multiple of 64 tokens, with an f32 state, changes no bit.
    Chunked,
    /// As decoding does. No cut with an f32 state changes a bit.
    Recurrent,
}

impl Default for AttentionOptions<'_> {
    fn default() -> Self {
        Self {
            log_decay: None,
            beta: None,
            scale: None,
            normalize_qk: false,
            qk_eps: 1e-6,
            gate: None,
            beta_sigmoid_scale: None,
            skip: None,
            cu_seqlens: None,
            state: None,
            return_state: false,
            batch_invariant: false,
            form: None,
        }
    }
}

/// Turns the raw values `x` in `log_decay` into the decay: `-exp(a_log) * dt` with
/// `dt = softplus(x + dt_bias)`, or with a bound `lower_bound * sigmoid(exp(a_log) * (x + dt_bias))`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Gate<'a> {
    /// `[HV]`.
    pub a_log: View<'a>,
    /// `[HV]`, or `[HV, K]` for per-channel decay.
    pub dt_bias: Option<View<'a>>,
    /// The least log-decay, 0 or below. It excludes the next two options.
    pub lower_bound: Option<f32>,
    /// The least and the greatest `dt`, which is clamped to them.
    pub dt_limit: Option<[f32; 2]>,
    /// Whether `dt * v` takes the place of v in the update, as in Mamba-2. It needs a decay per head.
    pub scales_values: bool,
}

impl<'a> Gate<'a> {
    /// An unbounded gate without a bias.
    pub fn new(a_log: View<'a>) -> Self {
        Self { a_log, dt_bias: None, lower_bound: None, dt_limit: None, scales_values: false }
    }
}
