//! A validated call.

use super::ids::TokenIds;
use super::options::{ConvActivation, ConvOptions};
use crate::check::{self, Named};
use crate::layout::tensors;
use crate::{
    BadIndex, Device, Error, Result, Sequences, States, Strided, TensorSpec, View, ViewMut,
};

/// The most taps.
pub const MAX_WIDTH: usize = 16;

pub(super) const AXES: &str = "[B, T, D]";
pub(super) const STATE_AXES: &str = "[N, D, L]";

/// The validated inputs of a causal convolution. Every floating tensor has a type of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ConvInputs {
    /// B, T and the packing by offsets.
    pub sequences: Sequences,
    /// D.
    pub channels: usize,
    /// W, from 1 to [`MAX_WIDTH`].
    pub width: usize,
    /// From 1 to `i32::MAX`.
    pub dilation: usize,
    /// L, at least [`ConvInputs::reach`].
    pub state_len: usize,
    /// `[B, T, D]`.
    pub x: Strided,
    /// `[D, W]`.
    pub weight: Strided,
    /// `[D]`.
    pub bias: Option<Strided>,
    /// `[B, T, D]`.
    pub residual: Option<Strided>,
    /// `[B, T, D]`.
    pub input_gate: Option<Strided>,
    /// `[B, T, D]`.
    pub output_gate: Option<Strided>,
    /// Whether SiLU follows the bias.
    pub silu: bool,
    /// The packing by ids. It never comes with offsets.
    pub ids: Option<TokenIds>,
    /// `[N or slots, D, L]`.
    pub states: States,
    /// `[N]`, if a pool's slots fill from the left. In GPU memory a kernel checks its values.
    pub accepted: Option<Strided>,
    return_state: bool,
}

/// The forward pass of a causal convolution, validated.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ConvProblem {
    /// What is read, and where states go.
    pub inputs: ConvInputs,
    /// `[B, T, D]`.
    pub out: Strided,
}

/// Whether a `[B, T, D]` tensor keeps a channel's tokens closer together than a token's channels.
pub fn is_time_fastest(tensor: &Strided) -> bool {
    (1..tensor.strides()[2]).contains(&tensor.strides()[1])
}

/// A dense tensor with the shape, type and memory order of a `[B, T, D]` one.
pub(super) fn spec_like(tensor: &Strided) -> TensorSpec {
    let mut spec = TensorSpec::like(tensor);
    if is_time_fastest(tensor) {
        (spec.strides[1], spec.strides[2]) = (1, spec.shape[1]);
    }
    spec
}

impl ConvInputs {
    /// Validates everything but the tensors that take the results.
    pub fn new(x: View<'_>, weight: View<'_>, options: ConvOptions<'_>) -> Result<Self> {
        let [x, weight] = [x, weight].map(Strided::from);
        let [batch, tokens, channels] = check::sizes("x", &x, AXES)?;
        let [rows, width] = check::sizes("weight", &weight, "[D, W]")?;
        if rows != channels || !(1..=MAX_WIDTH).contains(&width) {
            let expected = format!("[D, W] with D = {channels} and W from 1 to {MAX_WIDTH}");
            return Err(Error::shape("weight", expected, weight.shape()));
        }
        let [bias, residual, input_gate, output_gate, accepted] = [
            options.bias,
            options.residual,
            options.input_gate,
            options.output_gate,
            options.accepted,
        ]
        .map(|x| x.map(Strided::from));
        bias.iter().try_for_each(|bias| check::shape("bias", bias, "[D]", &[channels]))?;
        for (name, tensor) in
            [("residual", &residual), ("input_gate", &input_gate), ("output_gate", &output_gate)]
        {
            tensor.iter().try_for_each(|tensor| check::shape(name, tensor, AXES, x.shape()))?;
        }
        let dilation = options.dilation;
        check::within("dilation", dilation, 1..=i32::MAX as usize)?;
        let sequences = Sequences::new(batch, tokens, options.cu_seqlens, x.device())?;
        let ids = TokenIds::new(&options, &x)?;
        let states = States::new(options.state, options.return_state, &sequences, x.device())?;
        let reach = (width - 1).saturating_mul(dilation);
        let state_len = match &states.source {
            Some(state) => match check::sizes("state", state, STATE_AXES)? {
                [_, _, len] if len >= reach => len,
                _ => {
                    let expected = format!("{STATE_AXES} with L >= (W - 1) * dilation = {reach}");
                    return Err(Error::shape("state", expected, state.shape()));
                }
            },
            None => reach,
        };
        let inputs = Self {
            sequences,
            channels,
            width,
            dilation,
            state_len,
            x,
            weight,
            bias,
            residual,
            input_gate,
            output_gate,
            silu: options.activation == ConvActivation::Silu,
            ids,
            states,
            accepted,
            return_state: options.return_state,
        };
        states.check_shape(STATE_AXES, inputs.state_shape())?;
        check::floats_on(x.device(), &inputs.floats())?;
        inputs.check_columns()?;
        Ok(inputs)
    }

    /// How many tokens the oldest tap lies behind the current one.
    pub fn reach(&self) -> usize {
        (self.width - 1) * self.dilation
    }

    /// Whether it has either gate.
    pub fn is_gated(&self) -> bool {
        self.input_gate.is_some() || self.output_gate.is_some()
    }

    /// x, and the other `[B, T, D]` inputs that are given.
    pub fn per_token(&self) -> impl Iterator<Item = &Strided> + Clone {
        let others = [&self.residual, &self.input_gate, &self.output_gate];
        [&self.x].into_iter().chain(others.into_iter().flatten())
    }

    fn floats(&self) -> [Named<'_>; 6] {
        [
            ("x", Some(&self.x)),
            ("weight", Some(&self.weight)),
            ("bias", self.bias.as_ref()),
            ("residual", self.residual.as_ref()),
            ("input_gate", self.input_gate.as_ref()),
            ("output_gate", self.output_gate.as_ref()),
        ]
    }

    /// Every tensor that is only read.
    pub(crate) fn read(&self) -> [Named<'_>; 14] {
        let [x, weight, bias, residual, input_gate, output_gate] = self.floats();
        let [state, read, write, after, rewind] = self.states.read();
        [
            x,
            weight,
            bias,
            residual,
            input_gate,
            output_gate,
            state,
            read,
            write,
            after,
            rewind,
            ("accepted", self.accepted.as_ref()),
            ("cu_seqlens", self.sequences.offsets.as_ref()),
            ("seq_idx", self.ids.as_ref().map(|ids| &ids.values)),
        ]
    }

    /// `[N]`, if the pool has that table.
    pub fn rewind(&self) -> Option<&Strided> {
        self.states.slots.as_ref().and_then(|slots| slots.rewind.as_ref())
    }

    pub(super) fn state_shape(&self) -> [usize; 3] {
        [self.sequences.count, self.channels, self.state_len]
    }

    /// The output, where the caller has no other wish: it has the type and memory order of x.
    pub fn output_spec(&self) -> TensorSpec {
        spec_like(&self.x)
    }

    /// The returned state, if the call returns one: it has the given one's type, or else that of x.
    pub fn state_spec(&self) -> Option<TensorSpec> {
        let dtype = self.states.source.as_ref().unwrap_or(&self.x).dtype();
        let spec = || TensorSpec::contiguous(&self.state_shape(), dtype, self.x.device());
        self.return_state.then(spec)
    }

    /// Validates the tensors that take the results.
    pub fn with_outputs(
        mut self,
        out: ViewMut<'_>,
        final_state: Option<ViewMut<'_>>,
    ) -> Result<ConvProblem> {
        let out = Strided::from(out);
        check::shaped_float("out", &out, AXES, self.x.shape())?;
        let shape = self.state_shape();
        self.states.return_into(final_state, STATE_AXES, self.return_state.then_some(&shape))?;
        let written = [("out", Some(&out)), self.states.written()];
        check::on_device(self.x.device(), &written)?;
        check::disjoint(&written, &self.read())?;
        Ok(ConvProblem { inputs: self, out })
    }

    /// Validates `accepted`, and on the CPU its values and those of a pool's `rewind`.
    fn check_columns(&self) -> Result<()> {
        const NAME: &str = "accepted";
        let spare = self.state_len - self.reach();
        let (table, most) = match (&self.accepted, self.rewind()) {
            (None, None) => return Ok(()),
            (None, Some(rewind)) => (rewind, spare),
            (Some(_), Some(_)) => {
                return Err(Error::value(NAME, "left out when the pool has `rewind`", "both"));
            }
            (Some(accepted), None) => {
                if self.states.slots.is_none() {
                    return Err(Error::value(NAME, "given only with a pool", "one without it"));
                }
                if self.ids.is_some() {
                    return Err(Error::value(NAME, "left out when `seq_idx` is given", "both"));
                }
                check::index(NAME, accepted)?;
                check::shape(NAME, accepted, "[N]", &[self.sequences.count])?;
                check::on_device(self.x.device(), &[(NAME, Some(accepted))])?;
                (accepted, spare.saturating_add(1))
            }
        };
        if table.device() != Device::Cpu {
            return Ok(());
        }
        for sequence in 0..self.sequences.count {
            // SAFETY: the tables are borrowed and on the host. This one is `[N]`, of an index type.
            let (value, slot) =
                unsafe { (table.read_index(&[sequence]), self.states.start(sequence)) };
            if slot.is_some() && !usize::try_from(value).is_ok_and(|value| value <= most) {
                return Err(Error::from(match self.accepted {
                    Some(_) => BadIndex::Accepted { sequence, accepted: value, most },
                    None => BadIndex::Rewind { sequence, rewind: value, most },
                }));
            }
        }
        Ok(())
    }
}

tensors!(ConvInputs: x, weight, bias, residual, input_gate, output_gate, sequences, ids, states,
    accepted);
tensors!(ConvProblem: inputs, out);
