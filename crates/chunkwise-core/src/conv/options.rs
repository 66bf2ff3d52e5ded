//! What a caller can choose.

use crate::{State, View};

/// What a convolution applies to the sum of its taps and bias.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ConvActivation {
    /// Nothing.
    #[default]
    Identity,
    /// `x * sigmoid(x)`.
    Silu,
}

/// The optional arguments of a causal convolution. The default is the plain sum of taps.
#[derive(Debug)]
#[non_exhaustive]
pub struct ConvOptions<'a> {
    /// `[D]`, added to the sum of the taps.
    pub bias: Option<View<'a>>,
    /// Applied after the bias.
    pub activation: ConvActivation,
    /// `[B, T, D]`, added last.
    pub residual: Option<View<'a>>,
    /// `[B, T, D]`. The taps run over `x * input_gate`, rounded to the type of x, and states hold
    /// those products.
    pub input_gate: Option<View<'a>>,
    /// `[B, T, D]`. It multiplies the activation's result, before the residual is added.
    pub output_gate: Option<View<'a>>,
    /// The distance between taps, in tokens. By default 1.
    pub dilation: usize,
    /// `[N + 1]` offsets of the sequences packed into a single batch row. Tokens after the last
    /// offset are padding, and their output is 0.
    pub cu_seqlens: Option<View<'a>>,
    /// `[1 or B, T]` ids, the other way to pack: a tap counts only where its id equals the current
    /// token's. A given state has the first token's id, and a stored one has zeros for other ids
    /// than its last token's.
    pub seq_idx: Option<View<'a>>,
    /// Lets `seq_idx` be shorter than T. It then belongs to the last tokens, and this is the id of
    /// the others.
    pub leading_id: Option<LeadingId>,
    /// Whether a token with a negative id is padding, whose output is 0. By default such an id is
    /// like any other.
    pub negative_ids_pad: bool,
    /// The last L inputs of each sequence, `[N, D, L]` with the newest last, or a pool of them.
    /// L is `(W - 1) * dilation` or more. By default zeros.
    pub state: Option<State<'a>>,
    /// `[N]`. It makes a pool's slots fill from the left, as vLLM's do, and says how many tokens of
    /// each slot's last call were accepted. With `R = (W - 1) * dilation`, a sequence starts from
    /// the R columns from `accepted - 1` on, and its tokens are drafts: it stores the R inputs up to
    /// its first token, and then its other tokens. With 0 it is a prompt, which starts from the
    /// first R columns and stores its last R inputs there. Unused columns become 0.
    pub accepted: Option<View<'a>>,
    /// Whether to return each sequence's last L inputs.
    pub return_state: bool,
}

impl Default for ConvOptions<'_> {
    fn default() -> Self {
        Self {
            bias: None,
            activation: ConvActivation::Identity,
            residual: None,
            input_gate: None,
            output_gate: None,
            dilation: 1,
            cu_seqlens: None,
            seq_idx: None,
            leading_id: None,
            negative_ids_pad: false,
            state: None,
            accepted: None,
            return_state: false,
        }
    }
}

/// The id of the tokens in front of a `seq_idx` that is shorter than T.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LeadingId {
    /// The first id of their row, as suits cached columns.
    First,
    /// This id.
    Fixed(i64),
}
