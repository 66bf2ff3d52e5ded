//! The validation of linear attention's backward pass. It needs the forward pass's inputs, and
//! nothing that the forward pass computed.

use std::borrow::Cow;

use super::problem::STATE_AXES;
use super::rule::{UPDATE_AXIS, with_update_axis};
use super::{AttentionInputs, AttentionOptions};
use crate::layout::tensors;
use crate::{Error, Result, State, Strided, TensorSpec, View, ViewMut, check};

/// An input, and its shape as it was given.
type Shaped<'a> = (&'a Strided, Cow<'a, [usize]>);

/// The name and the axes of each gradient, in the order of [`AttentionGradients::into_array`].
const GRADIENTS: [(&str, &str); 9] = [
    ("d_q", "[B, T, H, K]"),
    ("d_k", "of `k`"),
    ("d_v", "of `v`"),
    ("d_log_decay", "of `log_decay`"),
    ("d_beta", "of `beta`"),
    ("d_state", STATE_AXES),
    ("d_a_log", "[HV]"),
    ("d_dt_bias", "of `dt_bias`"),
    ("d_skip", "of `skip`"),
];

/// One `T` for each input of linear attention that has a gradient, shaped as that input was given.
/// `None` means that the input was not given, or that its gradient is not wanted.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AttentionGradients<T> {
    /// `[B, T, H, K]`.
    pub q: Option<T>,
    /// `[B, T, H, K]` or `[B, T, n, H, K]`.
    pub k: Option<T>,
    /// `[B, T, HV, V]` or `[B, T, n, HV, V]`.
    pub v: Option<T>,
    /// `[HV]`, `[B, T, HV]` or `[B, T, HV, K]`. With a gate, it is that of the raw values.
    pub log_decay: Option<T>,
    /// `[B, T, HV]` or `[B, T, n, HV]`. With `beta_sigmoid_scale`, it is that of the logits.
    pub beta: Option<T>,
    /// `[N, HV, K, V]`.
    pub state: Option<T>,
    /// `[HV]`.
    pub a_log: Option<T>,
    /// `[HV]` or `[HV, K]`.
    pub dt_bias: Option<T>,
    /// `[HV]` or `[HV, V]`.
    pub skip: Option<T>,
}

impl<T> Default for AttentionGradients<T> {
    fn default() -> Self {
        Self::from_array([const { None }; 9])
    }
}

impl<T> AttentionGradients<T> {
    /// Every field, in the order of their declaration.
    #[doc(hidden)]
    pub fn into_array(self) -> [Option<T>; 9] {
        let Self { q, k, v, log_decay, beta, state, a_log, dt_bias, skip } = self;
        [q, k, v, log_decay, beta, state, a_log, dt_bias, skip]
    }

    /// The reverse of [`AttentionGradients::into_array`].
    #[doc(hidden)]
    pub fn from_array(all: [Option<T>; 9]) -> Self {
        let [q, k, v, log_decay, beta, state, a_log, dt_bias, skip] = all;
        Self { q, k, v, log_decay, beta, state, a_log, dt_bias, skip }
    }
}

/// The validated inputs of linear attention's backward pass.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AttentionBackwardInputs {
    /// The forward pass's inputs. They hold no pool, and store no state.
    pub forward: AttentionInputs,
    /// The gradient of the output, `[B, T, HV, V]`.
    pub d_out: Strided,
    /// The gradient of the returned state, `[N, HV, K, V]`.
    pub d_final_state: Option<Strided>,
}

/// The backward pass of linear attention, validated.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AttentionBackwardProblem {
    /// What is read.
    pub inputs: AttentionBackwardInputs,
    /// What is written, in any floating type. Each comes only with its input. Padding gets 0.
    /// Those of k, v and beta have their axis of updates where the validated inputs have it.
    pub gradients: AttentionGradients<Strided>,
}

impl AttentionBackwardInputs {
    /// Validates everything but the tensors that take the gradients.
    pub fn new(
        q: View<'_>,
        k: View<'_>,
        v: View<'_>,
        options: AttentionOptions<'_>,
        d_out: View<'_>,
        d_final_state: Option<View<'_>>,
    ) -> Result<Self> {
        if let Some(State::Pool(_)) = options.state {
            return Err(Error::value("state", "a tensor where a gradient is needed", "a pool"));
        }
        let forward = AttentionInputs::new(q, k, v, options)?;
        let (d_out, d_final_state) = (Strided::from(d_out), d_final_state.map(Strided::from));
        check::shaped_float("d_out", &d_out, "[B, T, HV, V]", &forward.output_shape())?;
        if let Some(gradient) = &d_final_state {
            check::shaped_float("d_final_state", gradient, STATE_AXES, &forward.state_shape())?;
        }
        let inputs = Self { forward, d_out, d_final_state };
        check::on_device(forward.v.device(), &inputs.upstream())?;
        Ok(inputs)
    }

    fn upstream(&self) -> [check::Named<'_>; 2] {
        [("d_out", Some(&self.d_out)), ("d_final_state", self.d_final_state.as_ref())]
    }

    /// Each given input, and its shape as it was given.
    fn differentiated(&self) -> [Option<Shaped<'_>>; 9] {
        fn leading(tensor: &Strided, axes: usize) -> Shaped<'_> {
            (tensor, tensor.shape()[..axes].into())
        }
        let (forward, gate) = (&self.forward, self.forward.gate());
        let per_update = |tensor, axes| match leading(tensor, axes) {
            (_, sizes) if forward.has_update_axis => {
                (tensor, with_update_axis(&sizes, forward.updates).into())
            }
            plain => plain,
        };
        let gradients = AttentionGradients {
            q: Some(leading(&forward.q, 4)),
            k: Some(per_update(&forward.k, 4)),
            v: Some(per_update(&forward.v, 4)),
            log_decay: forward.decay.as_ref().map(|decay| {
                let axes = if decay.per_token { 0 } else { 2 }..3 + usize::from(decay.per_channel);
                (&decay.values, decay.values.shape()[axes].into())
            }),
            beta: forward.rule.beta().map(|beta| per_update(beta, 3)),
            state: forward.states.source.as_ref().map(|state| leading(state, 4)),
            a_log: gate.map(|gate| leading(&gate.a_log, 1)),
            dt_bias: gate.and_then(|gate| {
                Some(leading(gate.dt_bias.as_ref()?, 1 + usize::from(gate.bias_per_channel)))
            }),
            skip: (forward.skip.as_ref())
                .map(|skip| leading(skip, 1 + usize::from(forward.skip_per_channel))),
        };
        gradients.into_array()
    }

    /// The gradient of each given input, with that input's type, where the caller has no other wish.
    pub fn gradient_specs(&self) -> AttentionGradients<TensorSpec> {
        AttentionGradients::from_array(self.differentiated().map(|input| {
            input.map(|(x, shape)| TensorSpec::contiguous(&shape, x.dtype(), x.device()))
        }))
    }

    /// Validates the tensors that take the gradients.
    #[inline]
    pub fn with_outputs(
        self,
        gradients: AttentionGradients<ViewMut<'_>>,
    ) -> Result<AttentionBackwardProblem> {
        let tensors = gradients.into_array().map(|view| view.map(Strided::from));
        let inputs = self.differentiated();
        for ((tensor, input), (name, axes)) in tensors.iter().zip(inputs).zip(GRADIENTS) {
            let Some(tensor) = tensor else { continue };
            let Some((_, shape)) = input else {
                let expected = format!("given only with `{}`", name.trim_start_matches("d_"));
                return Err(Error::value(name, expected, "one without it"));
            };
            check::shaped_float(name, tensor, axes, &shape)?;
        }
        let written: [_; 9] = std::array::from_fn(|i| (GRADIENTS[i].0, tensors[i].as_ref()));
        check::on_device(self.d_out.device(), &written)?;
        check::disjoint(&written, &[&self.forward.read()[..], &self.upstream()].concat())?;
        let mut gradients = AttentionGradients::from_array(tensors);
        if self.forward.has_update_axis {
            for gradient in [&mut gradients.k, &mut gradients.v, &mut gradients.beta] {
                *gradient = gradient.map(|tensor| tensor.move_to_end(UPDATE_AXIS));
            }
        }
        Ok(AttentionBackwardProblem { inputs: self, gradients })
    }
}

tensors!(AttentionGradients<Strided>: q = "d_q", k = "d_k", v = "d_v", log_decay = "d_log_decay",
    beta = "d_beta", state = "d_state", a_log = "d_a_log", dt_bias = "d_dt_bias", skip = "d_skip");
tensors!(AttentionBackwardInputs: forward, d_out, d_final_state);
tensors!(AttentionBackwardProblem: inputs, gradients);
