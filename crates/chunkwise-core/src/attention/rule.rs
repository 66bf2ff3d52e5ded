//! The rule by which a token updates the state, and how often it does.

use super::AttentionOptions;
use crate::{Error, Result, Strided, Tensors, check};

/// The most delta updates that a token makes.
pub const MAX_UPDATES: usize = 4;
/// Where the caller's k, v and beta have their axis of updates, if they have one.
pub(super) const UPDATE_AXIS: usize = 2;

/// How a token updates the state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// `S <- S + k v^T`.
    Additive,
    /// `S <- S + beta k (v - S^T k)^T`.
    Delta(DeltaRule),
}

/// The delta rule's validated arguments.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaRule {
    /// `[B, T, HV]`, or with several updates `[B, T, HV, n]`.
    pub beta: Strided,
    /// The factor on the sigmoid of `beta`, if that holds logits.
    pub sigmoid_scale: Option<f32>,
}

impl Rule {
    pub(super) fn new(
        options: &AttentionOptions<'_>,
        updates: Option<usize>,
        sizes: [usize; 3],
    ) -> Result<Self> {
        let sigmoid_scale = options.beta_sigmoid_scale;
        sigmoid_scale.map_or(Ok(()), |scale| check::not_negative("beta_sigmoid_scale", scale))?;
        match options.beta {
            Some(beta) => {
                let beta = per_update("beta", beta.into(), updates, "HV", &sizes)?;
                Ok(Self::Delta(DeltaRule { beta, sigmoid_scale }))
            }
            None if sigmoid_scale.is_some() => {
                Err(Error::value("beta", "given with `beta_sigmoid_scale`", "none"))
            }
            None if updates.is_some() => {
                Err(Error::value("beta", "given where k has an axis of updates", "none"))
            }
            None => Ok(Self::Additive),
        }
    }

    /// Whether it is the delta rule.
    pub fn is_delta(&self) -> bool {
        self.beta().is_some()
    }

    /// [`DeltaRule::beta`].
    pub fn beta(&self) -> Option<&Strided> {
        match self {
            Self::Additive => None,
            Self::Delta(delta) => Some(&delta.beta),
        }
    }

    /// [`DeltaRule::beta`], to be replaced.
    pub fn beta_mut(&mut self) -> Option<&mut Strided> {
        match self {
            Self::Additive => None,
            Self::Delta(delta) => Some(&mut delta.beta),
        }
    }

    /// [`DeltaRule::sigmoid_scale`].
    pub fn sigmoid_scale(&self) -> Option<f32> {
        match self {
            Self::Additive => None,
            Self::Delta(delta) => delta.sigmoid_scale,
        }
    }
}

impl Tensors for Rule {
    fn visit(&mut self, _: &'static str, visit: &mut dyn FnMut(&'static str, &mut Strided)) {
        self.beta_mut().into_iter().for_each(|beta| visit("beta", beta));
    }
}

/// n, if k is `[B, T, n, H, K]`.
pub(super) fn given_updates(k: &Strided) -> Result<Option<usize>> {
    match *k.shape() {
        [_, _, updates @ 1..=MAX_UPDATES, _, _] => Ok(Some(updates)),
        [_, _, _, _, _] => {
            let expected = format!("[B, T, n, H, K] with n from 1 to {MAX_UPDATES}");
            Err(Error::shape("k", expected, k.shape()))
        }
        _ => Ok(None),
    }
}

/// Requires a tensor `[B, T, rest]` of these `sizes`, or with `updates` one `[B, T, n, rest]`. Gives
/// it with the axis of updates last, or without it for n = 1.
pub(super) fn per_update(
    name: &'static str,
    tensor: Strided,
    updates: Option<usize>,
    rest: &str,
    sizes: &[usize],
) -> Result<Strided> {
    let Some(updates) = updates else {
        if tensor.shape() != sizes {
            check::shape(name, &tensor, &format!("[B, T, {rest}]"), sizes)?;
        }
        return Ok(tensor);
    };
    let shape = with_update_axis(sizes, updates);
    check::shape(name, &tensor, &format!("[B, T, n, {rest}]"), &shape)?;
    Ok(tensor.move_to_end(UPDATE_AXIS))
}

/// The shape `[B, T, n, ...]` for the `sizes` `[B, T, ...]`.
pub(super) fn with_update_axis(sizes: &[usize], updates: usize) -> Vec<usize> {
    [&sizes[..UPDATE_AXIS], &[updates], &sizes[UPDATE_AXIS..]].concat()
}
