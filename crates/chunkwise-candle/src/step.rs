//! A layer's decoding step.

use candle_core::{Result, Tensor};
use chunkwise::DecodeStep;

use crate::arguments::Arguments;
use crate::state::{POOL_NAMES, PoolNames};
use crate::{AttentionOptions, ChannelOrder, ConvActivation, NormOptions, Pool};

const CONV_POOL_NAMES: PoolNames =
    ["conv_state", "conv_state.read", "conv_state.write", "conv_state.after", "conv_state.rewind"];

/// [`chunkwise::StepOptions`], with the same defaults.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StepOptions<'a> {
    /// `[D]`, added to the sum of the convolution's taps.
    pub conv_bias: Option<&'a Tensor>,
    /// By default SiLU.
    pub conv_activation: ConvActivation,
    /// `[N]`: the convolution's `accepted`, which gives its pool vLLM's layout for drafts.
    pub conv_accepted: Option<&'a Tensor>,
    /// How the channels of x divide into q, k and v.
    pub channel_order: ChannelOrder,
    /// Those of the attention, without a `state`. Its `cu_seqlens` packs the convolution too.
    pub attention: AttentionOptions<'a>,
    /// Those of the norm, which is over the last axis of `output_gate`.
    pub norm: NormOptions<'a>,
}

impl Default for StepOptions<'_> {
    fn default() -> Self {
        Self {
            conv_bias: None,
            conv_activation: chunkwise::StepOptions::default().conv_activation,
            conv_accepted: None,
            channel_order: ChannelOrder::default(),
            attention: AttentionOptions::default(),
            norm: NormOptions::default(),
        }
    }
}

/// [`chunkwise::decode_step`]: a convolution, linear attention and a gated norm in one call.
///
/// `x` is `[B, T, 2 H K + HV V]`, and the pools are `[slots, D, L]` and `[slots, HV, K, V]`.
/// `output_gate` and the output are `[B, T, HV, V]`, or `[B, T, G, HV V / G]` for a norm over groups.
pub fn decode_step(
    x: &Tensor,
    conv_weight: &Tensor,
    output_gate: &Tensor,
    conv_state: Pool<'_>,
    state: Pool<'_>,
    options: StepOptions<'_>,
) -> Result<Tensor> {
    let StepOptions { conv_bias, conv_activation, conv_accepted, channel_order, attention, norm } =
        options;
    let arguments = Arguments::default()
        .read("x", x)
        .read("conv_weight", conv_weight)
        .read("output_gate", output_gate)
        .read("conv_bias", conv_bias)
        .indices("conv_accepted", conv_accepted)
        .read("norm_weight", norm.weight);
    let arguments = state.list(POOL_NAMES, conv_state.list(CONV_POOL_NAMES, arguments));
    attention.list(arguments).borrow(|of| {
        let mut options = chunkwise::StepOptions::default();
        options.conv_bias = of.optional(conv_bias)?;
        options.conv_activation = conv_activation;
        options.conv_accepted = of.optional(conv_accepted)?;
        options.channel_order = channel_order;
        options.attention = attention.views(of)?;
        options.norm = norm.views(of)?;
        let (x, weight, gate) = (of.view(x)?, of.view(conv_weight)?, of.view(output_gate)?);
        let (conv_state, state) = (conv_state.views(of)?, state.views(of)?);
        let call = DecodeStep::new(x, weight, gate, conv_state, state, options)?;
        of.run(call.output_spec(), |out, context| call.plan(out, context))
    })
}
