//! A call is refused or carried out: it never panics, hangs or leaves its tensors.

#![no_main]

use chunkwise_core::attention::*;
use chunkwise_core::conv::*;
use chunkwise_core::norm::*;
use chunkwise_core::projection::*;
use chunkwise_core::sampling::*;
use chunkwise_core::step::*;
use chunkwise_core::{Pool, Result, State, View};
use chunkwise_fuzz::{Choices, Tensors};

struct Call<'a> {
    choices: &'a Choices<'a>,
    tensors: Tensors<'a>,
    /// B and T.
    rows: [usize; 2],
    sequences: usize,
    offsets: Option<View<'static>>,
    /// The axis of updates in k, v and beta.
    updates: Option<usize>,
}

impl<'a> Call<'a> {
    fn new(choices: &'a Choices<'a>) -> Result<Self> {
        let tensors = Tensors::new(choices);
        let (sequences, tokens, packed) = (choices.size(), choices.size(), choices.flag());
        let offset = |n: usize| n.saturating_mul(tokens / sequences.max(1));
        let offsets = packed.then(|| tensors.indices(&[sequences.wrapping_add(1)], offset));
        let rows = [if packed { 1 } else { sequences }, tokens];
        let updates = (choices.below(4) == 0).then(|| choices.below(6));
        Ok(Self { choices, rows, sequences, offsets: offsets.transpose()?, updates, tensors })
    }

    fn shape(&self, rest: &[usize]) -> Vec<usize> {
        [&self.rows, rest].concat()
    }

    fn per_token(&self, rest: &[usize]) -> Result<View<'static>> {
        self.tensors.input(&self.shape(rest))
    }

    fn per_update(&self, rest: &[usize]) -> Vec<usize> {
        [&self.rows, self.updates.as_slice(), rest].concat()
    }

    fn pool(&self, state: &[usize]) -> Result<Pool<'static>> {
        let Self { choices, tensors, sequences, .. } = self;
        let stores = choices.size();
        let slots = if choices.flag() { choices.size() } else { sequences.wrapping_mul(stores) };
        let mut pool = Pool::new(tensors.written(&[&[slots], state].concat(), None)?);
        let shape = &[*sequences, stores][..1 + choices.below(2)];
        let table = |shape: &[usize], step: usize| {
            choices.flag().then(|| tensors.indices(shape, |n| n.wrapping_mul(step))).transpose()
        };
        pool.read = table(&shape[..1], *shape.get(1).unwrap_or(&1))?;
        (pool.write, pool.after) = (table(shape, 1)?, table(shape, 3)?);
        pool.null_slot = choices.pick(&[-1, 0, 1, i64::MAX, i64::MIN]);
        Ok(pool)
    }

    fn state(&self, state: &[usize]) -> Result<Option<State<'static>>> {
        Ok(match self.choices.below(3) {
            0 => None,
            1 => Some(State::Start(self.tensors.input(&[&[self.sequences], state].concat())?)),
            _ => Some(State::Pool(self.pool(state)?)),
        })
    }

    /// H and K, and HV and V.
    fn heads(&self) -> [[usize; 2]; 2] {
        let [heads, group, key_dim, value_dim] = [(); 4].map(|()| self.choices.size());
        [[heads, key_dim], [heads.wrapping_mul(group), value_dim]]
    }

    fn attention_options(&self, heads: usize, key_dim: usize) -> Result<AttentionOptions<'static>> {
        let Self { choices, tensors, .. } = self;
        let number = || choices.flag().then(|| choices.number());
        let decay = &[heads, key_dim][..1 + choices.below(2)];
        let mut options = AttentionOptions::default();
        options.log_decay =
            if choices.flag() { tensors.optional(&[heads])? } else { Some(self.per_token(decay)?) };
        options.beta = tensors.optional(&self.per_update(&[heads]))?;
        options.skip = if choices.flag() { tensors.optional(&[heads])? } else { None };
        if let Some(a_log) = tensors.optional(&[heads])? {
            let mut gate = Gate::new(a_log);
            (gate.dt_bias, gate.lower_bound) = (tensors.optional(decay)?, number());
            gate.dt_limit = choices.flag().then(|| [choices.number(), choices.number()]);
            gate.scales_values = choices.flag();
            options.gate = Some(gate);
        }
        (options.scale, options.beta_sigmoid_scale) = (number(), number());
        (options.normalize_qk, options.qk_eps) = (choices.flag(), choices.number());
        (options.cu_seqlens, options.batch_invariant) = (self.offsets, choices.flag());
        Ok(options)
    }

    fn attention(&self) -> Result<()> {
        let (tensors, [keys, values]) = (&self.tensors, self.heads());
        let (q, k) = (self.per_token(&keys)?, tensors.input(&self.per_update(&keys))?);
        let v = tensors.input(&self.per_update(&values))?;
        let state = [values[0], keys[1], values[1]];
        let mut options = self.attention_options(values[0], keys[1])?;
        (options.state, options.return_state) = (self.state(&state)?, self.choices.flag());
        if self.choices.flag() {
            let d_last = tensors.optional(&[&[self.sequences], &state[..]].concat())?;
            let d_out = self.per_token(&values)?;
            let inputs = AttentionBackwardInputs::new(q, k, v, options, d_out, d_last)?;
            let gradients = tensors.outputs(inputs.gradient_specs().into_array())?;
            return tensors.run(inputs.with_outputs(AttentionGradients::from_array(gradients))?);
        }
        let inputs = AttentionInputs::new(q, k, v, options)?;
        let [last] = tensors.outputs([inputs.state_spec()])?;
        tensors.run(inputs.with_outputs(tensors.output(&inputs.output_spec())?, last)?)
    }

    fn conv(&self) -> Result<()> {
        let Self { choices, tensors, .. } = self;
        let [channels, width, dilation, spare] = [(); 4].map(|()| choices.size());
        let state = [channels, width.wrapping_sub(1).wrapping_mul(dilation).wrapping_add(spare)];
        let (x, weight) = (self.per_token(&[channels])?, tensors.input(&[channels, width])?);
        let mut options = ConvOptions::default();
        options.bias = tensors.optional(&[channels])?;
        options.residual = tensors.optional(&self.shape(&[channels]))?;
        options.input_gate = tensors.optional(&self.shape(&[channels]))?;
        options.output_gate = tensors.optional(&self.shape(&[channels]))?;
        options.activation = choices.pick(&[ConvActivation::Identity, ConvActivation::Silu]);
        (options.dilation, options.cu_seqlens) = (dilation, self.offsets);
        if choices.flag() {
            let shape = self.rows.map(|size| if choices.flag() { choices.size() } else { size });
            options.seq_idx = Some(tensors.indices(&shape, |token| token / 3)?);
            options.negative_ids_pad = choices.flag();
            options.leading_id =
                choices.pick(&[None, Some(LeadingId::First), Some(LeadingId::Fixed(-1))]);
        }
        (options.state, options.return_state) = (self.state(&state)?, choices.flag());
        if choices.flag() {
            let d_last = tensors.optional(&[self.sequences, state[0], state[1]])?;
            let d_out = self.per_token(&[channels])?;
            let inputs = ConvBackwardInputs::new(x, weight, options, d_out, d_last)?;
            let gradients = tensors.outputs(inputs.gradient_specs().into_array())?;
            return tensors.run(inputs.with_outputs(ConvGradients::from_array(gradients))?);
        }
        let inputs = ConvInputs::new(x, weight, options)?;
        let [last] = tensors.outputs([inputs.state_spec()])?;
        tensors.run(inputs.with_outputs(tensors.output(&inputs.output_spec())?, last)?)
    }

    fn norm(&self) -> Result<()> {
        let (tensors, row) = (&self.tensors, [self.choices.size(), self.choices.size()]);
        let (x, gate) = (self.per_token(&row)?, self.per_token(&row)?);
        let mut options = NormOptions::default();
        options.weight = tensors.optional(&row[self.choices.below(2)..])?;
        (options.eps, options.gate_first) = (self.choices.number(), self.choices.flag());
        if self.choices.flag() {
            let inputs = NormBackwardInputs::new(x, gate, options, self.per_token(&row)?)?;
            let gradients = tensors.outputs(inputs.gradient_specs().into_array())?;
            return tensors.run(inputs.with_outputs(NormGradients::from_array(gradients))?);
        }
        let inputs = NormInputs::new(x, gate, options)?;
        tensors.run(inputs.with_output(tensors.output(&inputs.output_spec())?)?)
    }

    fn step(&self) -> Result<()> {
        let (tensors, [keys, values]) = (&self.tensors, self.heads());
        let [key_channels, value_channels] = [keys, values].map(|x| x[0].wrapping_mul(x[1]));
        let of_update = key_channels.wrapping_add(value_channels);
        let channels = of_update.wrapping_mul(self.updates.unwrap_or(1)).wrapping_add(key_channels);
        let (x, gate) = (self.per_token(&[channels])?, self.per_token(&values)?);
        let weight = tensors.input(&[channels, self.choices.size()])?;
        let conv_pool = self.pool(&[channels, self.choices.size()])?;
        let pool = self.pool(&[values[0], keys[1], values[1]])?;
        let mut options = StepOptions::default();
        options.attention = self.attention_options(values[0], keys[1])?;
        options.channel_order = self.choices.pick(&[ChannelOrder::Qkv, ChannelOrder::Vkq]);
        let inputs = StepInputs::new(x, weight, gate, conv_pool, pool, options)?;
        tensors.run(inputs.with_output(tensors.output(&inputs.output_spec())?)?)
    }

    fn sampling(&self) -> Result<()> {
        let Self { choices, tensors, rows, .. } = self;
        let float = || -> Result<_> {
            Ok(tensors
                .optional(&rows[..1])?
                .map_or(PerRow::Number(choices.number()), PerRow::Tensor))
        };
        let integer = || match choices.flag() {
            true => tensors.indices(&rows[..1], |row| row).map(PerRow::Tensor),
            false => Ok(PerRow::Number(choices.size() as u64)),
        };
        let values = tensors.input(rows)?;
        if choices.flag() {
            let mut options = MinPOptions::default();
            (options.top_k, options.top_p) = (integer()?, float()?);
            let inputs = MinPInputs::new(values, float()?, options)?;
            return tensors.run(inputs.with_output(tensors.output(&inputs.output_spec())?)?);
        }
        let mut options = SampleOptions::default();
        (options.temperature, options.min_p, options.offset) = (float()?, float()?, integer()?);
        (options.top_k, options.top_p) = (integer()?, float()?);
        let inputs = SampleInputs::new(values, integer()?, options)?;
        tensors.run(inputs.with_output(tensors.output(&inputs.output_spec())?)?)
    }

    fn projection(&self) -> Result<()> {
        let Self { choices, tensors, .. } = self;
        let [inner, heads, offset, width, period] = [(); 5].map(|()| choices.size());
        let rows = heads.wrapping_mul(period);
        let (x, weight) = (self.per_token(&[inner])?, tensors.input(&[rows, inner])?);
        let mut options = ProjectionOptions::default();
        options.bias = tensors.optional(&[rows])?;
        options.heads = choices.flag().then(|| choices.size()..choices.size());
        let inputs =
            ProjectionInputs::new(x, weight, Interleaving { offset, width, period }, options)?;
        tensors.run(inputs.with_output(tensors.output(&inputs.output_spec())?)?)
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let choices = Choices::new(bytes);
    let operations =
        [Call::attention, Call::conv, Call::norm, Call::step, Call::sampling, Call::projection];
    let operation = choices.pick(&operations);
    let _ = Call::new(&choices).and_then(|call| operation(&call));
});
