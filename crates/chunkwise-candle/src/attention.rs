//! Linear attention.

use candle_core::{Result, Tensor};
use chunkwise::LinearAttention;

use crate::State;
use crate::arguments::Arguments;
use crate::borrowed::Borrowed;

/// Turns the raw values in `log_decay` into the decay: see [`chunkwise::Gate`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Gate<'a> {
    /// `[HV]`.
    pub a_log: &'a Tensor,
    /// `[HV]`, or `[HV, K]` for per-channel decay.
    pub dt_bias: Option<&'a Tensor>,
    /// The least log-decay, 0 or below.
    pub lower_bound: Option<f32>,
    /// The least and the greatest `dt`, which is clamped to them.
    pub dt_limit: Option<[f32; 2]>,
    /// Whether `dt * v` takes the place of v in the update, as in Mamba-2.
    pub scales_values: bool,
}

impl<'a> Gate<'a> {
    /// An unbounded gate without a bias.
    pub fn new(a_log: &'a Tensor) -> Self {
        Self { a_log, dt_bias: None, lower_bound: None, dt_limit: None, scales_values: false }
    }

    fn views<'b>(self, of: &'b Borrowed<'_>) -> chunkwise::Result<chunkwise::Gate<'b>> {
        let mut gate = chunkwise::Gate::new(of.view(self.a_log)?);
        gate.dt_bias = of.optional(self.dt_bias)?;
        gate.lower_bound = self.lower_bound;
        (gate.dt_limit, gate.scales_values) = (self.dt_limit, self.scales_values);
        Ok(gate)
    }
}

/// [`chunkwise::AttentionOptions`], with the same defaults.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AttentionOptions<'a> {
    /// The logarithm of the decay: `[HV]`, `[B, T, HV]` or `[B, T, HV, K]`.
    pub log_decay: Option<&'a Tensor>,
    /// `[B, T, HV]`, or `[B, T, n, HV]`. Giving it turns the delta rule on.
    pub beta: Option<&'a Tensor>,
    /// The factor on the output, by default `K^-0.5`.
    pub scale: Option<f32>,
    /// Whether q and k become `x / sqrt(sum(x^2) + qk_eps)` first.
    pub normalize_qk: bool,
    /// See `normalize_qk`.
    pub qk_eps: f32,
    /// Makes `log_decay` the raw input of this gate.
    pub gate: Option<Gate<'a>>,
    /// Makes `beta` logits: this number times their sigmoid is used.
    pub beta_sigmoid_scale: Option<f32>,
    /// `[HV]` or `[HV, V]`: this times v is added to the output.
    pub skip: Option<&'a Tensor>,
    /// `[N + 1]` offsets of the sequences packed into a single batch row.
    pub cu_seqlens: Option<&'a Tensor>,
    /// The starting state `[N, HV, K, V]`, or a pool of them. By default zeros.
    pub state: Option<State<'a>>,
    /// Whether to return each sequence's final state.
    pub return_state: bool,
    /// Whether a sequence's bits must not depend on its neighbours or its offset.
    pub batch_invariant: bool,
}

impl Default for AttentionOptions<'_> {
    fn default() -> Self {
        Self {
            log_decay: None,
            beta: None,
            scale: None,
            normalize_qk: false,
            qk_eps: chunkwise::AttentionOptions::default().qk_eps,
            gate: None,
            beta_sigmoid_scale: None,
            skip: None,
            cu_seqlens: None,
            state: None,
            return_state: false,
            batch_invariant: false,
        }
    }
}

impl<'a> AttentionOptions<'a> {
    pub(crate) fn list(&self, arguments: Arguments<'a>) -> Arguments<'a> {
        State::list(self.state, arguments)
            .read("log_decay", self.log_decay)
            .read("beta", self.beta)
            .read("a_log", self.gate.map(|gate| gate.a_log))
            .read("dt_bias", self.gate.and_then(|gate| gate.dt_bias))
            .read("skip", self.skip)
            .indices("cu_seqlens", self.cu_seqlens)
    }

    pub(crate) fn views<'b>(
        &self,
        of: &'b Borrowed<'_>,
    ) -> chunkwise::Result<chunkwise::AttentionOptions<'b>> {
        let mut options = chunkwise::AttentionOptions::default();
        options.log_decay = of.optional(self.log_decay)?;
        options.beta = of.optional(self.beta)?;
        options.scale = self.scale;
        options.normalize_qk = self.normalize_qk;
        options.qk_eps = self.qk_eps;
        options.gate = self.gate.map(|gate| gate.views(of)).transpose()?;
        options.beta_sigmoid_scale = self.beta_sigmoid_scale;
        options.skip = of.optional(self.skip)?;
        options.cu_seqlens = of.optional(self.cu_seqlens)?;
        options.state = self.state.map(|state| state.views(of)).transpose()?;
        options.return_state = self.return_state;
        options.batch_invariant = self.batch_invariant;
        Ok(options)
    }
}

/// [`chunkwise::linear_attention`]. `q` and `k` are `[B, T, H, K]`, and `v` is `[B, T, HV, V]`.
/// For n delta updates a token, `k` and `v` have an axis of n after T.
///
/// Returns the output, `[B, T, HV, V]`, and if asked for the final state, `[N, HV, K, V]` in f32.
pub fn linear_attention(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    options: AttentionOptions<'_>,
) -> Result<(Tensor, Option<Tensor>)> {
    options.list(Arguments::default().read("q", q).read("k", k).read("v", v)).borrow(|of| {
        let call = LinearAttention::new(of.view(q)?, of.view(k)?, of.view(v)?, options.views(of)?)?;
        let (out, state) = (call.output_spec(), call.state_spec());
        of.run_with_state(out, state, |out, state, context| call.plan(out, state, context))
    })
}
