//! The decay and its gate.

use super::{AttentionOptions, Gate};
use crate::layout::tensors;
use crate::{Error, Result, Strided, check};

/// A validated decay.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Decay {
    /// Always `[B, T, HV, K]`: axes that the caller left out have stride 0.
    pub values: Strided,
    /// Whether the caller gave the B and T axes.
    pub per_token: bool,
    /// Whether the caller gave the K axis.
    pub per_channel: bool,
    /// The gate that `values` go through, if any.
    pub gate: Option<DecayGate>,
}

/// A validated [`Gate`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct DecayGate {
    /// `[HV]`.
    pub a_log: Strided,
    /// Always `[HV, K]`: a K axis that the caller left out has stride 0.
    pub dt_bias: Option<Strided>,
    /// Whether the caller gave `dt_bias` the K axis.
    pub bias_per_channel: bool,
    /// Finite, and 0 or below.
    pub lower_bound: Option<f32>,
    /// In order, the first finite and 0 or more. `None` too if the given pair clamps nothing.
    pub dt_limit: Option<[f32; 2]>,
    /// Only with a decay per head.
    pub scales_values: bool,
}

tensors!(Decay: values = "log_decay", gate);
tensors!(DecayGate: a_log, dt_bias);

impl Decay {
    pub(super) fn new(options: &AttentionOptions<'_>, full: [usize; 4]) -> Result<Option<Self>> {
        let [batch, tokens, heads, key_dim] = full;
        let Some(given) = options.log_decay.map(Strided::from) else {
            return match options.gate {
                Some(_) => Err(Error::value("log_decay", "given with `gate`", "none")),
                None => Ok(None),
            };
        };
        let per_channel = given.shape() == full;
        let values = if per_channel {
            given
        } else if given.shape() == &full[..3] {
            given.repeat_along_new_axis(3, key_dim)
        } else if given.shape() == [heads] {
            let per_token = given.repeat_along_new_axis(0, tokens).repeat_along_new_axis(0, batch);
            per_token.repeat_along_new_axis(3, key_dim)
        } else {
            let expected = format!("[HV], [B, T, HV] or [B, T, HV, K] = {full:?}");
            return Err(Error::shape("log_decay", expected, given.shape()));
        };
        let gate = options.gate.map(|gate| DecayGate::new(gate, heads, key_dim, per_channel));
        let per_token = given.shape().len() > 1;
        Ok(Some(Self { values, per_token, per_channel, gate: gate.transpose()? }))
    }
}

impl DecayGate {
    /// The limits that leave every `dt` as it is.
    pub const UNLIMITED: [f32; 2] = [0.0, f32::INFINITY];

    fn new(gate: Gate<'_>, heads: usize, key_dim: usize, is_per_channel: bool) -> Result<Self> {
        let Gate { lower_bound, dt_limit, scales_values, .. } = gate;
        let a_log = Strided::from(gate.a_log);
        check::shape("a_log", &a_log, "[HV]", &[heads])?;
        let dt_bias = gate.dt_bias.map(Strided::from).map(|bias| {
            if !is_per_channel {
                check::shape("dt_bias", &bias, "[HV]", &[heads])?;
            }
            per_channel("dt_bias", bias, "[HV] or [HV, K]", [heads, key_dim])
        });
        if let Some(bound) = lower_bound {
            if !bound.is_finite() || bound > 0.0 {
                return Err(Error::value("lower_bound", "finite, and 0 or below", bound));
            }
            if dt_limit.is_some() || scales_values {
                let expected = "left out with `dt_limit` or `scales_values`";
                return Err(Error::value("lower_bound", expected, bound));
            }
        }
        if let Some([least, most]) = dt_limit
            && !(least.is_finite() && 0.0 <= least && least <= most)
        {
            let expected = "a pair with 0 <= least <= greatest, of which the first is finite";
            return Err(Error::value("dt_limit", expected, format!("({least}, {most})")));
        }
        if scales_values && is_per_channel {
            return Err(Error::value("scales_values", "off for a decay per channel", true));
        }
        Ok(Self {
            a_log,
            dt_bias: dt_bias.transpose()?,
            bias_per_channel: gate.dt_bias.is_some_and(|bias| bias.shape().len() == 2),
            lower_bound,
            dt_limit: dt_limit.filter(|&limit| limit != Self::UNLIMITED),
            scales_values,
        })
    }
}

/// A parameter of each head or of each of its channels, as one of the shape `full`.
pub(super) fn per_channel(
    name: &'static str,
    given: Strided,
    axes: &str,
    full @ [heads, channels]: [usize; 2],
) -> Result<Strided> {
    if given.shape() == [heads] {
        return Ok(given.repeat_along_new_axis(1, channels));
    }
    check::shape(name, &given, axes, &full).map(|()| given)
}
