//! The host mirror of `kernels/attention/common/gate.cuh`.

use chunkwise_core::Strided;
use chunkwise_core::attention::{AttentionInputs, DecayGate};

use crate::params::TensorParam;
use crate::tensor32::Tensor32;

/// `GatesOf`, with the types of a view of 1, 2 and 4 axes.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct GatesOf<View1, View2, View4> {
    log_decay: View4,
    a_log: View1,
    dt_bias: View2,
    beta: View4,
    skip: View2,
    lower_bound: f32,
    sigmoid_scale: f32,
    dt_limit: [f32; 2],
    scales_values: bool,
    bounded: bool,
    beta_is_logit: bool,
}

pub(super) type Gates = GatesOf<TensorParam<1>, TensorParam<2>, TensorParam<4>>;
pub(super) type Gates32 = GatesOf<Tensor32<1>, Tensor32<2>, Tensor32<4>>;

/// A kernel's description of a tensor, which may be absent.
pub(super) trait View: Sized {
    /// `None` if the tensor's strides do not fit.
    fn of(tensor: Option<&Strided>) -> Option<Self>;
}

impl<const RANK: usize> View for TensorParam<RANK> {
    fn of(tensor: Option<&Strided>) -> Option<Self> {
        Some(Self::new(tensor))
    }
}

impl<const RANK: usize> View for Tensor32<RANK> {
    fn of(tensor: Option<&Strided>) -> Option<Self> {
        Self::new(tensor)
    }
}

impl<View1: View, View2: View, View4: View> GatesOf<View1, View2, View4> {
    /// `None` if a tensor's strides do not fit its view.
    pub fn new(inputs: &AttentionInputs) -> Option<Self> {
        let gate = inputs.gate();
        let lower_bound = gate.and_then(|gate| gate.lower_bound);
        Some(Self {
            log_decay: View::of(inputs.decay.as_ref().map(|decay| &decay.values))?,
            a_log: View::of(gate.map(|gate| &gate.a_log))?,
            dt_bias: View::of(gate.and_then(|gate| gate.dt_bias.as_ref()))?,
            beta: View::of(
                inputs
                    .rule
                    .beta()
                    .map(|beta| beta.repeat_along_new_axis(beta.shape().len(), 1))
                    .as_ref(),
            )?,
            skip: View::of(inputs.skip.as_ref())?,
            lower_bound: lower_bound.unwrap_or_default(),
            sigmoid_scale: inputs.rule.sigmoid_scale().unwrap_or_default(),
            dt_limit: gate.and_then(|gate| gate.dt_limit).unwrap_or(DecayGate::UNLIMITED),
            scales_values: inputs.scales_values(),
            bounded: lower_bound.is_some(),
            beta_is_logit: inputs.rule.sigmoid_scale().is_some(),
        })
    }
}
