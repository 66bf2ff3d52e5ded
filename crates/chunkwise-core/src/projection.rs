//! The interleaved projection: its options and their validation.

use std::ops::Range;

use crate::check::{self, Named};
use crate::layout::tensors;
use crate::{Error, Result, Strided, TensorSpec, Tensors, View, ViewMut};

/// Which rows of a weight belong to one projection: `width` of every `period`, from `offset` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interleaving {
    /// The projection's first row within a head.
    pub offset: usize,
    /// Its rows in each head, 1 or more.
    pub width: usize,
    /// All rows of a head, at least `offset + width`.
    pub period: usize,
}

/// The optional arguments of the interleaved projection.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ProjectionOptions<'a> {
    /// `[heads * period]`, interleaved like the weight.
    pub bias: Option<View<'a>>,
    /// The heads to compute. By default all.
    pub heads: Option<Range<usize>>,
}

/// The validated inputs of the projection. Every tensor has a type of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ProjectionInputs {
    /// The product of x's leading sizes.
    pub tokens: usize,
    /// The summed size.
    pub inner: usize,
    /// The number of chosen heads.
    pub heads: usize,
    /// Output columns per head, 1 or more.
    pub width: usize,
    /// `[..., inner]`.
    pub x: Strided,
    /// `[heads, width, inner]`: the chosen rows alone.
    pub weight: Strided,
    /// `[heads, width]`.
    pub bias: Option<Strided>,
    /// The weight and bias as they were given.
    whole: (Strided, Option<Strided>),
}

/// The projection, validated.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ProjectionProblem {
    /// What is read.
    pub inputs: ProjectionInputs,
    /// `[..., heads * width]`.
    pub out: Strided,
}

impl ProjectionInputs {
    /// Validates everything but the tensor that takes the result.
    pub fn new(
        x: View<'_>,
        weight: View<'_>,
        Interleaving { offset, width, period }: Interleaving,
        options: ProjectionOptions<'_>,
    ) -> Result<Self> {
        let (x, weight, bias) = (x.into(), weight.into(), options.bias.map(Strided::from));
        let tensors: [Named<'_>; 3] =
            [("x", Some(&x)), ("weight", Some(&weight)), ("bias", bias.as_ref())];
        check::floats_on(x.device(), &tensors)?;
        if width == 0 {
            return Err(Error::value("width", "1 or more", width));
        }
        if offset.checked_add(width).is_none_or(|end| end > period) {
            let expected = format!("at least `offset` + `width` = {offset} + {width}");
            return Err(Error::value("period", expected, period));
        }
        let [rows, inner] = check::sizes("weight", &weight, "[heads * period, in]")?;
        if !rows.is_multiple_of(period) {
            let expected = format!("[heads * period, in] with period = {period}");
            return Err(Error::shape("weight", expected, weight.shape()));
        }
        let Some((_, leading)) = x.shape().split_last().filter(|(last, _)| **last == inner) else {
            return Err(Error::shape("x", format!("[..., in] with in = {inner}"), x.shape()));
        };
        if let Some(bias) = &bias {
            check::shape("bias", bias, "[heads * period]", &[rows])?;
        }
        let all = rows / period;
        let heads = options.heads.unwrap_or(0..all);
        if heads.start > heads.end || heads.end > all {
            let expected = format!("a range within the weight's {all} heads");
            return Err(Error::value("heads", expected, format!("{heads:?}")));
        }
        let choose = |tensor: Strided| {
            let by_head = tensor.unflatten(0, [all, period])?;
            by_head.narrow(0, heads.start, heads.len())?.narrow(1, offset, width)
        };
        Ok(Self {
            tokens: leading.iter().product(),
            inner,
            heads: heads.len(),
            width,
            x,
            weight: choose(weight)?,
            bias: bias.map(choose).transpose()?,
            whole: (weight, bias),
        })
    }

    /// The size of the output's last axis.
    pub fn columns(&self) -> usize {
        self.heads * self.width
    }

    /// The output, where the caller has no other wish.
    pub fn output_spec(&self) -> TensorSpec {
        let leading = &self.x.shape()[..self.x.shape().len() - 1];
        let shape = [leading, &[self.columns()]].concat();
        TensorSpec::contiguous(&shape, self.x.dtype(), self.x.device())
    }

    /// Validates the tensor that takes the result.
    pub fn with_output(self, out: ViewMut<'_>) -> Result<ProjectionProblem> {
        let out = Strided::from(out);
        check::shaped_float("out", &out, "[..., heads * width]", &self.output_spec().shape)?;
        let written = [("out", Some(&out))];
        check::on_device(self.x.device(), &written)?;
        let (weight, bias) = &self.whole;
        let read = [("x", Some(&self.x)), ("weight", Some(weight)), ("bias", bias.as_ref())];
        check::disjoint(&written, &read)?;
        Ok(ProjectionProblem { inputs: self, out })
    }
}

/// Where the tokens of a tensor `[..., last]` start: its leading axes, merged where they can be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenAxes(Vec<(usize, usize)>);

impl TokenAxes {
    /// Those of a tensor with one axis or more.
    pub fn of(tensor: &Strided) -> Self {
        let leading = tensor.shape().iter().zip(tensor.strides()).rev().skip(1);
        let mut axes: Vec<(usize, usize)> = Vec::new();
        for (&size, &stride) in leading.filter(|(size, _)| **size > 1) {
            match axes.last_mut() {
                Some((faster, step)) if faster.checked_mul(*step) == Some(stride) => {
                    *faster *= size
                }
                _ => axes.push((size, stride)),
            }
        }
        Self(axes)
    }

    /// Each axis's size and stride, the fastest first. A single token has none.
    pub fn axes(&self) -> &[(usize, usize)] {
        &self.0
    }

    /// The offset of a token's first element.
    pub fn offset(&self, mut token: usize) -> usize {
        let along = |&(size, stride): &(usize, usize)| {
            let index = token % size;
            token /= size;
            index * stride
        };
        self.0.iter().map(along).sum()
    }
}

impl Tensors for ProjectionInputs {
    fn visit(&mut self, _: &'static str, visit: &mut dyn FnMut(&'static str, &mut Strided)) {
        visit("x", &mut self.x);
        for (weight, bias) in
            [(&mut self.whole.0, &mut self.whole.1), (&mut self.weight, &mut self.bias)]
        {
            visit("weight", weight);
            bias.visit("bias", visit);
        }
    }
}

tensors!(ProjectionProblem: inputs, out);
