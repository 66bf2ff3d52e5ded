//! The host mirrors of `kernels/attention/common/problem.cuh`.

use chunkwise_core::Strided;
use chunkwise_core::attention::AttentionInputs;

use super::gates::Gates;
use super::lengths::{Lengths, MAX_TOKENS};
use crate::Cuda;
use crate::index_check::IndexCheck;
use crate::params::{SequencesParam, StatesParam, TensorParam};

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct ProblemParam {
    q: TensorParam<4>,
    k: TensorParam<4>,
    v: TensorParam<4>,
    out: TensorParam<4>,
    update_strides: [usize; 2],
    gates: Gates,
    sequences: SequencesParam,
    states: StatesParam<4>,
    check: IndexCheck,
    value_heads: i32,
    group: i32,
    key_dim: i32,
    value_dim: i32,
    scale: f32,
    norm_eps: f32,
    normalize: bool,
    min_tokens: u8,
    listed: bool,
}

impl ProblemParam {
    pub fn new(cuda: &Cuda<'_>, inputs: &AttentionInputs, out: Option<&Strided>) -> Self {
        Self {
            q: TensorParam::new(&inputs.q),
            k: TensorParam::new(&inputs.k),
            v: TensorParam::new(&inputs.v),
            out: TensorParam::new(out),
            update_strides: [&inputs.k, &inputs.v].map(|x| x.strides().get(4).map_or(0, |&x| x)),
            gates: Gates::new(inputs).expect("64-bit strides fit"),
            sequences: (&inputs.sequences).into(),
            states: (&inputs.states).into(),
            check: IndexCheck::new(cuda, &inputs.sequences, &inputs.states),
            value_heads: inputs.value_heads as i32,
            group: (inputs.value_heads / inputs.key_heads) as i32,
            key_dim: inputs.key_dim as i32,
            value_dim: inputs.value_dim as i32,
            scale: inputs.scale,
            norm_eps: inputs.norm_eps.unwrap_or_default(),
            normalize: inputs.norm_eps.is_some(),
            min_tokens: 0,
            listed: false,
        }
    }

    /// The same problem, for those sequences alone.
    pub fn only(self, lengths: Lengths) -> Self {
        let long = matches!(lengths, Lengths::Long | Lengths::Listed);
        Self {
            min_tokens: if long { MAX_TOKENS as u8 + 1 } else { 0 },
            listed: lengths == Lengths::Listed,
            check: self.check.only_if(lengths != Lengths::Listed),
            ..self
        }
    }

    /// The same problem for a kernel that scans the `updates` of each token. This comes after [`Self::only`].
    pub fn by_update(mut self, updates: usize) -> Self {
        (self.sequences.unit, self.states.unit) = (updates as i32, updates as u8);
        self.min_tokens *= updates as u8;
        self
    }

    /// The same problem for a kernel that leaves the check of the indices to another.
    pub fn unchecked(self) -> Self {
        Self { check: self.check.only_if(false), ..self }
    }

    /// The same problem, whose indices this launch checks only if `wanted`.
    pub fn checking_if(self, wanted: bool) -> Self {
        Self { check: self.check.only_if(wanted), ..self }
    }

    pub fn check(&self) -> &IndexCheck {
        &self.check
    }

    /// The same problem, for the launch that only summarises pieces of its sequences.
    pub fn without_outputs(self) -> Self {
        Self { check: self.check.only_if(false), out: TensorParam::new(None), ..self }
    }
}
