//! The inputs of a Gated DeltaNet layer, from after its projections.

use std::fmt;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use chunkwise::{Device, bf16};
use chunkwise_core::attention::{MAX_KEY_DIM, MAX_VALUE_DIM};
use chunkwise_core::conv::MAX_WIDTH;
use chunkwise_core::{Sequences, Strided, check};

use crate::file::Contents;
use crate::host::{HostTensor, Values};

const DEFAULT_HEAD_DIM: usize = 128;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub batch: usize,
    pub tokens: usize,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub taps: usize,
}

impl Sizes {
    /// D: the queries, keys and values side by side.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }
}

/// The tensors that `docs/reference/cli.md` describes, with shapes that fit each other.
pub struct Layer {
    pub sizes: Sizes,
    pub qkv: HostTensor,
    pub conv_weight: HostTensor,
    pub conv_bias: Option<HostTensor>,
    pub a: HostTensor,
    pub b: HostTensor,
    /// Beta is this times the sigmoid of `b`.
    pub beta_scale: f32,
    pub a_log: HostTensor,
    pub dt_bias: HostTensor,
    pub cu_seqlens: Option<HostTensor>,
}

fn described(name: &str, tensor: &HostTensor) -> Result<Strided> {
    match tensor.view() {
        Ok(view) => Ok(view.into()),
        Err(error) => bail!("`{name}` cannot be used: {error}"),
    }
}

fn require_shape(
    name: &'static str,
    tensor: &HostTensor,
    axes: &str,
    shape: &[usize],
) -> Result<()> {
    Ok(check::shape(name, &described(name, tensor)?, axes, shape)?)
}

fn head_dims(tensor: Option<HostTensor>) -> Result<[usize; 2]> {
    let Some(tensor) = tensor else { return Ok([DEFAULT_HEAD_DIM; 2]) };
    require_shape("head_dims", &tensor, "[K and V]", &[2])?;
    let dims = [tensor.get(0), tensor.get(1)];
    ensure!(
        (1.0..=MAX_KEY_DIM as f64).contains(&dims[0])
            && (1.0..=MAX_VALUE_DIM as f64).contains(&dims[1]),
        "`head_dims` must be a K from 1 to {MAX_KEY_DIM} and a V from 1 to {MAX_VALUE_DIM}, got {} and {}",
        dims[0],
        dims[1]
    );
    Ok(dims.map(|dim| dim as usize))
}

fn beta_scale(tensor: Option<HostTensor>) -> Result<f32> {
    let Some(tensor) = tensor else { return Ok(1.0) };
    require_shape("beta_scale", &tensor, "[]", &[])?;
    let scale = tensor.get(0);
    ensure!(scale > 0.0 && scale <= 2.0, "`beta_scale` must be above 0 and up to 2, got {scale}");
    Ok(scale as f32)
}

impl Layer {
    /// Takes its tensors out of a file.
    pub fn read(file: &mut Contents<'_>) -> Result<Self> {
        let qkv = file.required("qkv")?;
        let [batch, tokens, channels] = check::sizes("qkv", &described("qkv", &qkv)?, "[B, T, D]")?;
        ensure!(!qkv.bytes().is_empty(), "`qkv` must not be empty, got shape {:?}", qkv.shape);
        let a_log = file.required("A_log")?;
        let [value_heads] = check::sizes("A_log", &described("A_log", &a_log)?, "[HV]")?;
        let [a, b, dt_bias] = ["a", "b", "dt_bias"].map(|name| file.required(name));
        let (a, b, dt_bias) = (a?, b?, dt_bias?);
        if let [_, _, heads] = a.shape[..]
            && b.shape == a.shape
        {
            require_shape("A_log", &a_log, "[HV]", &[heads])?;
        }
        require_shape("a", &a, "[B, T, HV]", &[batch, tokens, value_heads])?;
        require_shape("b", &b, "[B, T, HV]", &[batch, tokens, value_heads])?;
        require_shape("dt_bias", &dt_bias, "[HV]", &[value_heads])?;
        ensure!(value_heads > 0, "`A_log` must not be empty");

        let [key_dim, value_dim] = head_dims(file.integers("head_dims")?)?;
        let key_heads = channels.saturating_sub(value_heads * value_dim) / (2 * key_dim);
        let mut conv_weight = file.required("conv_weight")?;
        let taps = conv_weight.shape.last().copied().unwrap_or(0);
        let sizes = Sizes { batch, tokens, key_heads, value_heads, key_dim, value_dim, taps };
        ensure!(
            sizes.channels() == channels && value_heads.is_multiple_of(key_heads),
            "`qkv` must have 2 H K + HV V channels for an H that divides HV, got {channels} with \
             HV = {value_heads}, K = {key_dim} and V = {value_dim} (`head_dims` sets K and V)"
        );
        let shapes: [&[usize]; 2] = [&[channels, taps], &[channels, 1, taps]];
        ensure!(
            shapes.contains(&&conv_weight.shape[..]) && (1..=MAX_WIDTH).contains(&taps),
            "`conv_weight` must have shape [D, W] or [D, 1, W] with D = {channels} and W from 1 to \
             {MAX_WIDTH}, got {:?}",
            conv_weight.shape
        );
        conv_weight.shape = vec![channels, taps];
        let conv_bias = file.floats("conv_bias")?;
        conv_bias.iter().try_for_each(|x| require_shape("conv_bias", x, "[D]", &[channels]))?;
        let beta_scale = beta_scale(file.floats("beta_scale")?)?;

        let cu_seqlens = file.integers("cu_seqlens")?;
        if let Some(offsets) = &cu_seqlens {
            // A GPU would report bad offsets only after the layer has run.
            described("cu_seqlens", offsets)?;
            Sequences::new(batch, tokens, Some(offsets.view()?), Device::Cpu)?;
        }
        let layer = Self {
            sizes,
            qkv,
            conv_weight,
            conv_bias,
            a,
            b,
            beta_scale,
            a_log,
            dt_bias,
            cu_seqlens,
        };
        ensure!(layer.sequences().any(|x| !x.is_empty()), "`cu_seqlens` must cover a token");
        Ok(layer)
    }

    /// A layer of Qwen3.5's shape with seeded values, with tokens enough to fill `device`.
    pub fn built_in(device: Device) -> Self {
        let (batch, tokens) = if device == Device::Cpu { (1, 2048) } else { (8, 4096) };
        let (key_heads, value_heads, taps) = (16, 32, 4);
        let [key_dim, value_dim] = [DEFAULT_HEAD_DIM; 2];
        let sizes = Sizes { batch, tokens, key_heads, value_heads, key_dim, value_dim, taps };
        let mut random = fastrand::Rng::with_seed(0);
        let mut draw = |shape: &[usize], most: f32| {
            let choices: [bf16; 256] =
                std::array::from_fn(|i| bf16::from_f32(most * (i as f32 / 127.5 - 1.0)));
            let mut picks = vec![0; shape.iter().product()];
            random.fill(&mut picks);
            let values = picks.iter().map(|&pick| choices[usize::from(pick)]).collect();
            HostTensor { shape: shape.to_vec(), values: Values::BF16(values) }
        };
        // From heads that remember a thousand tokens to heads that forget within one.
        let a_log = (0..value_heads).map(|head| head as f32 * 0.3 - 7.0).collect();
        Self {
            sizes,
            qkv: draw(&[batch, tokens, sizes.channels()], 2.0),
            conv_weight: draw(&[sizes.channels(), taps], 0.5),
            conv_bias: None,
            a: draw(&[batch, tokens, value_heads], 2.0),
            b: draw(&[batch, tokens, value_heads], 2.0),
            beta_scale: 1.0,
            a_log: HostTensor { shape: vec![value_heads], values: Values::F32(a_log) },
            dt_bias: draw(&[value_heads], 1.0),
            cu_seqlens: None,
        }
    }

    /// Each sequence's tokens, counted through all batch rows.
    pub fn sequences(&self) -> impl DoubleEndedIterator<Item = Range<usize>> + ExactSizeIterator {
        let count = self.cu_seqlens.as_ref().map_or(self.sizes.batch, |x| x.shape[0] - 1);
        let boundary = |n| match &self.cu_seqlens {
            Some(offsets) => offsets.get(n) as usize,
            None => n * self.sizes.tokens,
        };
        (0..count).map(move |n| boundary(n)..boundary(n + 1))
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Sizes { batch, tokens, key_heads, value_heads, key_dim, value_dim, .. } = self.sizes;
        match self.cu_seqlens {
            Some(_) => write!(f, "{tokens} tokens in {} sequences", self.sequences().len())?,
            None => write!(f, "{batch} x {tokens} tokens")?,
        }
        let dtype = self.qkv.dtype();
        write!(
            f,
            ", {key_heads} key and {value_heads} value heads of {key_dim} x {value_dim}, {dtype}"
        )
    }
}
