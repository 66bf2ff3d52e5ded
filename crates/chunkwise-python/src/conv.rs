//! The causal convolution.

use chunkwise::{
    CausalConv, CausalConvBackward, ConvActivation, ConvGradients, ConvOptions, Error, LeadingId,
    State, TensorSpec, View, ViewMut,
};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{choice, count, integer, optional};
use crate::call::Call;
use crate::error::Result;
use crate::fields::{Fields, arguments};
use crate::state::StateArgument;
use crate::torch::Object;

arguments! {
    /// Those of both passes.
    Arguments {
        x, weight, bias, residual, state, input_gate, output_gate, cu_seqlens, seq_idx, accepted,
        activation, dilation, return_state, channel_first, fastest, short_ids, leading_id,
        negative_ids_pad, shifts_state,
    }
}

/// The conventions of a drop-in. Applying them here saves it the views that torch would make.
struct Style {
    channel_first: bool,
    order: Option<Order>,
    leading_id: Option<LeadingId>,
    negative_ids_pad: bool,
    shifts_state: bool,
}

/// The axis along which an output is dense.
#[derive(Clone, Copy)]
enum Order {
    Time,
    Channel,
}

impl Style {
    fn new(arguments: &Arguments<'_>) -> Result<Self> {
        let orders = [("time", Order::Time), ("channel", Order::Channel)];
        let id = optional("leading_id", &arguments.leading_id, integer)?;
        Ok(Self {
            channel_first: arguments.channel_first.is_truthy()?,
            order: optional("fastest", &arguments.fastest, |name, axis| {
                choice(name, axis, &orders)
            })?,
            leading_id: (arguments.short_ids.is_truthy()?)
                .then(|| id.map_or(LeadingId::First, LeadingId::Fixed)),
            negative_ids_pad: arguments.negative_ids_pad.is_truthy()?,
            shifts_state: arguments.shifts_state.is_truthy()?,
        })
    }

    /// The caller's tensor as `[B, T, D]`.
    fn read<'a>(&self, name: &'static str, tokens: View<'a>) -> Result<View<'a>> {
        match (self.channel_first, tokens.shape()) {
            (false, _) => Ok(tokens),
            (true, [_, _, _]) => Ok(tokens.transpose(1, 2)?),
            (true, shape) => Err(Error::shape(name, "[B, D, T]", shape).into()),
        }
    }

    /// The caller's tensor as `[B, T, D]`.
    fn write<'a>(&self, tokens: ViewMut<'a>) -> Result<ViewMut<'a>> {
        let swaps = self.channel_first && tokens.shape().len() == 3;
        Ok(if swaps { tokens.transpose(1, 2)? } else { tokens })
    }

    /// A `[B, T, D]` result with the caller's axes.
    fn spec(&self, mut spec: TensorSpec) -> TensorSpec {
        if self.channel_first {
            spec.shape.swap(1, 2);
            spec.strides.swap(1, 2);
        }
        spec
    }

    fn output_spec(&self, mut spec: TensorSpec) -> TensorSpec {
        match self.order {
            Some(Order::Time) => (spec.strides[1], spec.strides[2]) = (1, spec.shape[1].max(1)),
            Some(Order::Channel) => (spec.strides[1], spec.strides[2]) = (spec.shape[2].max(1), 1),
            None => {}
        }
        self.spec(spec)
    }
}

/// `None` or `"silu"`.
pub fn conv_activation(name: &'static str, value: &Object<'_>) -> Result<ConvActivation> {
    let silu = |name, value| choice(name, value, &[("silu", ConvActivation::Silu)]);
    Ok(optional(name, value, silu)?.unwrap_or_default())
}

/// Refuses a state with more rows than x, which would pass as a pool with spare slots.
fn check_one_state_per_row(x: &View<'_>, state: Option<&State<'_>>) -> Result<()> {
    let (Some(State::Pool(pool)), &[batch, _, _]) = (state, x.shape()) else { return Ok(()) };
    if pool.read.is_none() && pool.states.shape().first() != Some(&batch) {
        let expected = format!("[B, D, L] with B = {batch}");
        return Err(Error::shape("state", expected, pool.states.shape()).into());
    }
    Ok(())
}

fn borrow<'a, 'py>(
    call: &Call<'py>,
    arguments: &'a Arguments<'py>,
    style: &Style,
    state: &'a StateArgument<'py>,
) -> Result<(View<'a>, View<'a>, ConvOptions<'a>)> {
    let tokens = |name, value| style.read(name, call.input(name, value)?);
    let (x, weight) = (tokens("x", &arguments.x)?, call.input("weight", &arguments.weight)?);
    let mut options = ConvOptions::default();
    options.bias = call.optional("bias", &arguments.bias)?;
    options.residual = optional("residual", &arguments.residual, tokens)?;
    options.input_gate = optional("input_gate", &arguments.input_gate, tokens)?;
    options.output_gate = optional("output_gate", &arguments.output_gate, tokens)?;
    options.state = state.borrow(call)?;
    options.accepted = call.optional("accepted", &arguments.accepted)?;
    options.cu_seqlens = call.optional("cu_seqlens", &arguments.cu_seqlens)?;
    options.seq_idx = call.optional("seq_idx", &arguments.seq_idx)?;
    options.activation = conv_activation("activation", &arguments.activation)?;
    options.dilation = count("dilation", &arguments.dilation)?;
    options.leading_id = style.leading_id;
    options.negative_ids_pad = style.negative_ids_pad;
    options.return_state = arguments.return_state.is_truthy()?;
    Ok((x, weight, options))
}

/// The forward pass: `(y, state)`.
#[pyfunction]
pub fn causal_conv<'py>(
    arguments: &Bound<'py, PyTuple>,
    out: &Object<'py>,
) -> Result<Option<(Object<'py>, Option<Object<'py>>)>> {
    let arguments = Arguments::unpack(arguments)?;
    let (like, state) = (&arguments.x, &arguments.state);
    let (call, style) = (Call::new("causal_conv", like)?, Style::new(&arguments)?);
    let mut state = StateArgument::new(&call, state)?;
    if style.shifts_state {
        state = state.into_pool();
    }
    let (x, weight, options) = borrow(&call, &arguments, &style, &state)?;
    if style.shifts_state {
        check_one_state_per_row(&x, options.state.as_ref())?;
        if call.needs_gradient() {
            return Ok(None);
        }
    }
    call.in_place("out", out)?;
    if call.needs_autograd()? {
        return Ok(None);
    }
    let conv = CausalConv::new(x, weight, options)?;
    let y = call.out_or_new(out, || style.output_spec(conv.output_spec()))?;
    let last = call.allocate_optional(conv.state_spec())?;
    let (y_view, last_view) = (style.write(call.result(&y)?)?, call.optional_result(&last)?);
    call.run(conv.plan(y_view, last_view, &call.context(x.device())?)?)?;
    Ok(Some((y, last)))
}

/// Validates a forward pass that returns no state, and runs nothing.
#[pyfunction]
pub fn check_causal_conv<'py>(arguments: &Bound<'py, PyTuple>, out: &Object<'py>) -> Result<()> {
    let arguments = Arguments::unpack(arguments)?;
    let (call, style) = (Call::new("causal_conv", &arguments.x)?, Style::new(&arguments)?);
    let state = StateArgument::new(&call, &arguments.state)?;
    let (x, weight, options) = borrow(&call, &arguments, &style, &state)?;
    let (conv, out) = (CausalConv::new(x, weight, options)?, call.in_place("out", out)?);
    call.needs_autograd()?;
    let context = call.context(x.device())?;
    Ok(out.map_or(Ok(()), |out| conv.plan(out, None, &context).map(drop))?)
}

/// The gradients that have the axes of x.
fn per_token<T>(all: &mut ConvGradients<T>) -> [&mut Option<T>; 4] {
    [&mut all.x, &mut all.residual, &mut all.input_gate, &mut all.output_gate]
}

/// The `wanted` ones among the gradients of x, the weight, the bias, the residual, the state and
/// the two gates.
#[pyfunction]
pub fn causal_conv_backward<'py>(
    arguments: &Bound<'py, PyTuple>,
    d_out: &Object<'py>,
    d_final_state: &Object<'py>,
    wanted: [Object<'py>; 7],
) -> Result<Option<[Option<Object<'py>>; 7]>> {
    let arguments = Arguments::unpack(arguments)?;
    let (like, state) = (&arguments.x, &arguments.state);
    let (call, style) = (Call::new("causal_conv_backward", like)?, Style::new(&arguments)?);
    let state = StateArgument::new(&call, state)?;
    let (x, weight, options) = borrow(&call, &arguments, &style, &state)?;
    let d_out = style.read("d_out", call.input("d_out", d_out)?)?;
    let d_final_state = call.optional("d_final_state", d_final_state)?;
    if call.needs_autograd()? {
        return Ok(None);
    }
    let backward = CausalConvBackward::new(x, weight, options, d_out, d_final_state)?;
    let mut specs = backward.gradient_specs();
    for spec in per_token(&mut specs) {
        *spec = spec.take().map(|spec| style.spec(spec));
    }
    let gradients = call.allocate_wanted(specs.into_array(), wanted)?;
    let mut views = ConvGradients::from_array(call.results(&gradients)?);
    for view in per_token(&mut views) {
        *view = view.take().map(|view| style.write(view)).transpose()?;
    }
    call.run(backward.plan(views, &call.context(x.device())?)?)?;
    Ok(Some(gradients))
}
