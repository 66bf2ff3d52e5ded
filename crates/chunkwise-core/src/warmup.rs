//! The description of a model whose kernels are compiled ahead, and its validation.

use crate::attention::{JOURNAL_LENGTHS, MAX_KEY_DIM, MAX_REWIND, MAX_UPDATES, MAX_VALUE_DIM};
use crate::conv::{ConvActivation, MAX_WIDTH};
use crate::{DType, Error, Result, check};

/// More than any model has.
const MAX_HEADS: usize = 1024;

/// A member of the linear-attention family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AttentionVariant {
    /// No decay and no beta.
    LinearAttention,
    /// Beta alone: DeltaNet.
    DeltaRule,
    /// A decay per head: retention, lightning attention, simple GLA.
    SimpleGla,
    /// A decay per head, and beta: Gated DeltaNet.
    GatedDeltaRule,
    /// A decay per channel.
    Gla,
    /// A decay per channel, and beta.
    Kda,
    /// A gate per head that scales the values, a skip, and a norm over groups after its gate.
    Mamba2,
    /// Gated DeltaNet with [`WarmupOptions::updates`] updates a token.
    GatedDeltaProduct,
}

impl AttentionVariant {
    /// Each one, and what Python and the command line call it.
    #[doc(hidden)]
    pub const NAMED: [(&str, Self); 8] = [
        ("linear_attn", Self::LinearAttention),
        ("delta_rule", Self::DeltaRule),
        ("simple_gla", Self::SimpleGla),
        ("gated_delta_rule", Self::GatedDeltaRule),
        ("gla", Self::Gla),
        ("kda", Self::Kda),
        ("mamba2", Self::Mamba2),
        ("gated_delta_product", Self::GatedDeltaProduct),
    ];
}

/// One of the library's functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// `causal_conv`.
    CausalConv,
    /// `linear_attention`.
    LinearAttention,
    /// `gated_rms_norm`.
    GatedRmsNorm,
    /// `decode_step`.
    DecodeStep,
    /// `min_p_renorm`.
    MinPRenorm,
    /// `sample`.
    Sample,
    /// `interleaved_linear`.
    InterleavedLinear,
}

impl Operation {
    /// Each one, and its function's name.
    #[doc(hidden)]
    pub const NAMED: [(&str, Self); 7] = [
        ("causal_conv", Self::CausalConv),
        ("linear_attention", Self::LinearAttention),
        ("gated_rms_norm", Self::GatedRmsNorm),
        ("decode_step", Self::DecodeStep),
        ("min_p_renorm", Self::MinPRenorm),
        ("sample", Self::Sample),
        ("interleaved_linear", Self::InterleavedLinear),
    ];
}

/// What decides a model's kernels. Lengths and batch sizes do not. The default is Qwen3.5 in bf16.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct WarmupOptions {
    /// By default Gated DeltaNet.
    pub variant: AttentionVariant,
    /// H, on this device. By default 16.
    pub key_heads: usize,
    /// HV, on this device. By default 32.
    pub value_heads: usize,
    /// K. By default 128.
    pub key_dim: usize,
    /// V. By default 128.
    pub value_dim: usize,
    /// n, for Gated DeltaProduct. By default 2.
    pub updates: usize,
    /// W. By default 4.
    pub conv_width: usize,
    /// By default SiLU.
    pub conv_activation: ConvActivation,
    /// Whether `causal_conv` gets both gates, as in LFM.
    pub conv_gated: bool,
    /// The type of activations, weights and the convolution's states. By default bf16.
    pub dtype: DType,
    /// The type of the attention's states. By default f32.
    pub state_dtype: DType,
    /// The length of the pools' journals, if they have any.
    pub journal_length: Option<usize>,
    /// The drafts that a convolution's state has room to forget, from 0 to 7. By default 0.
    pub drafts: usize,
    /// The functions that the model calls. By default all but `interleaved_linear`.
    pub operations: Vec<Operation>,
    /// Whether their backward passes are wanted too.
    pub training: bool,
}

impl Default for WarmupOptions {
    fn default() -> Self {
        let all = Operation::NAMED.into_iter().map(|(_, operation)| operation);
        Self {
            variant: AttentionVariant::GatedDeltaRule,
            key_heads: 16,
            value_heads: 32,
            key_dim: 128,
            value_dim: 128,
            updates: 2,
            conv_width: 4,
            conv_activation: ConvActivation::Silu,
            conv_gated: false,
            dtype: DType::BF16,
            state_dtype: DType::F32,
            journal_length: None,
            drafts: 0,
            operations: all.filter(|&x| x != Operation::InterleavedLinear).collect(),
            training: false,
        }
    }
}

/// Refuses a model that no call could belong to.
pub fn validate(model: &WarmupOptions) -> Result<()> {
    for (name, size, most) in [
        ("key_heads", model.key_heads, MAX_HEADS),
        ("value_heads", model.value_heads, MAX_HEADS),
        ("key_dim", model.key_dim, MAX_KEY_DIM),
        ("value_dim", model.value_dim, MAX_VALUE_DIM),
        ("updates", model.updates, MAX_UPDATES),
        ("conv_width", model.conv_width, MAX_WIDTH),
    ] {
        check::within(name, size, 1..=most)?;
    }
    if let Some(length) = model.journal_length {
        check::within("journal_length", length, JOURNAL_LENGTHS)?;
        if model.variant == AttentionVariant::GatedDeltaProduct {
            return Err(Error::value("journal_length", "left out for Gated DeltaProduct", length));
        }
    }
    check::within("drafts", model.drafts, 0..=MAX_REWIND - 1)?;
    if !model.value_heads.is_multiple_of(model.key_heads) {
        let expected = format!("a multiple of `key_heads`, which is {}", model.key_heads);
        return Err(Error::value("value_heads", expected, model.value_heads));
    }
    check::float_type("dtype", model.dtype)?;
    check::float_type("state_dtype", model.state_dtype)
}
