//! The forward inputs of the plain call.

use chunkwise_core::attention::AttentionInputs;
use chunkwise_core::{DType, Error, Report, Result, ScratchLayout, Strided};

use super::gates;
use super::place::{Place, by_token, by_update, with_columns, without_columns};
use super::rows::Rows;
use crate::Cuda;

/// The kernels around the plain call number their warps in 30 bits, and the heads of a token in 20.
const MAX_HEAD_TOKENS: usize = 1 << 35;
const MAX_HEADS: usize = 1 << 20;

/// A tensor of the plain call: a view of the caller's, or a stand-in in scratch memory.
pub(super) struct StandIn(Option<Place>);

impl StandIn {
    /// For a tensor `[B, T, heads, columns]` or `[B, T, heads, columns, n]`. A view will do unless its
    /// values are `changed`, or it has no evenly spaced row for each of the `updates`.
    pub fn new(
        tensor: &Strided,
        updates: usize,
        changed: bool,
        scratch: &mut ScratchLayout,
    ) -> Self {
        let is_viewed = !changed
            && by_update(tensor).is_some()
            && tensor.shape().get(4).map_or(1, |&n| n) == updates;
        Self((!is_viewed).then(|| Place::for_updates(tensor, updates, scratch)))
    }

    pub fn is_copied(&self) -> bool {
        self.0.is_some()
    }

    /// What the plain call gets in place of `tensor`.
    pub fn rows(&self, tensor: &Strided, scratch: *mut u8) -> Result<Strided> {
        match &self.0 {
            Some(place) => place.at(scratch),
            None => Ok(by_update(tensor).expect("the plan has checked this layout")),
        }
    }

    /// The stand-in as `[B, T, heads, columns, n]`, if there is one.
    pub fn by_token(&self, updates: usize, scratch: *mut u8) -> Result<Option<Strided>> {
        self.0.as_ref().map(|place| by_token(place.at(scratch)?, updates)).transpose()
    }
}

pub(super) struct Plain {
    /// q, k and v.
    vectors: [StandIn; 3],
    beta: Option<StandIn>,
    /// `[B, T n, HV, channels]`, after the gate.
    log_decay: Option<Place>,
    /// `cu_seqlens`, in updates.
    offsets: Option<Place>,
}

impl Plain {
    /// The plain call's q has `query_rows` rows for each token.
    pub fn new(
        inputs: &AttentionInputs,
        query_rows: usize,
        scratch: &mut ScratchLayout,
    ) -> Result<Self> {
        let (updates, device, sequences) = (inputs.updates, inputs.v.device(), &inputs.sequences);
        let head_tokens = gates::positions(inputs).saturating_mul(inputs.value_heads);
        if head_tokens > MAX_HEAD_TOKENS || inputs.value_heads > MAX_HEADS {
            let expected = format!(
                "[B, T, HV, V] with HV up to {MAX_HEADS} and B T HV up to {MAX_HEAD_TOKENS}, for these options on a GPU"
            );
            return Err(Error::shape("v", expected, &inputs.output_shape()));
        }
        let vectors = [
            StandIn::new(&inputs.q, query_rows, false, scratch),
            StandIn::new(&inputs.k, updates, false, scratch),
            StandIn::new(&inputs.v, updates, inputs.scales_values(), scratch),
        ];
        let beta = inputs
            .rule
            .beta()
            .map(|beta| StandIn::new(&with_columns(beta), updates, false, scratch));
        let log_decay =
            inputs.decay.map(|_| Place::new(&decay_shape(inputs), DType::F32, device, scratch));
        let offsets = sequences.offsets.filter(|_| updates > 1);
        let offsets = offsets.map(|x| Place::new(x.shape(), DType::I64, device, scratch));
        Ok(Self { vectors, beta, log_decay, offsets })
    }

    /// That of the plain call, with the arguments that were copied for it.
    pub fn report(&self, inner: Report) -> Report {
        let mut report = Report::new("attention_rewritten", false);
        let stand_ins =
            ["q", "k", "v", "beta"].into_iter().zip(self.vectors.iter().chain(&self.beta));
        report.copied.extend(stand_ins.filter(|x| x.1.is_copied()).map(|x| x.0));
        report.copied.extend(self.log_decay.as_ref().map(|_| "log_decay"));
        for name in inner.copied {
            if !report.copied.contains(&name) {
                report.copied.push(name);
            }
        }
        report
    }

    fn offsets(&self, scratch: *mut u8) -> Result<Option<Strided>> {
        self.offsets.as_ref().map(|place| place.at(scratch)).transpose()
    }

    /// The inputs of the plain call.
    pub fn inputs(&self, given: &AttentionInputs, scratch: *mut u8) -> Result<AttentionInputs> {
        let mut plain = *given;
        for (tensor, stand_in) in
            [&mut plain.q, &mut plain.k, &mut plain.v].into_iter().zip(&self.vectors)
        {
            *tensor = stand_in.rows(tensor, scratch)?;
        }
        if let Some((beta, stand_in)) = plain.rule.beta_mut().zip(self.beta.as_ref()) {
            *beta = without_columns(&stand_in.rows(&with_columns(beta), scratch)?)?;
        }
        if let Some((decay, place)) = plain.decay.as_mut().zip(self.log_decay.as_ref()) {
            (decay.values, decay.per_token, decay.gate) = (place.at(scratch)?, true, None);
            if !decay.per_channel {
                decay.values =
                    without_columns(&decay.values)?.repeat_along_new_axis(3, given.key_dim);
            }
        }
        plain.sequences.tokens *= given.updates;
        plain.sequences.offsets = self.offsets(scratch)?.or(given.sequences.offsets);
        (plain.updates, plain.skip, plain.skip_per_channel) = (1, None, false);
        Ok(plain)
    }

    /// Queues the writing of every stand-in.
    ///
    /// # Safety
    /// As for [`chunkwise_core::Plan::run`].
    pub unsafe fn fill(
        &self,
        cuda: &Cuda<'_>,
        inputs: &AttentionInputs,
        scratch: *mut u8,
    ) -> Result<()> {
        let log_decay = self.log_decay.as_ref().map(|x| by_token(x.at(scratch)?, inputs.updates));
        // SAFETY: the caller's contract.
        unsafe { gates::apply(cuda, inputs, log_decay.transpose()?, self.offsets(scratch)?)? };
        let tensors = [(inputs.q, false), (inputs.k, false), (inputs.v, inputs.scales_values())];
        let tensors =
            tensors.into_iter().chain(inputs.rule.beta().map(|x| (with_columns(x), false)));
        for ((tensor, scales), stand_in) in tensors.zip(self.vectors.iter().chain(&self.beta)) {
            let Some(target) = stand_in.by_token(inputs.updates, scratch)? else { continue };
            let mut rows = Rows::copying(tensor, target);
            rows.scales = scales;
            // SAFETY: the caller's contract, and the stand-in has the tensor's shape.
            unsafe { rows.run(cuda, inputs)? };
        }
        Ok(())
    }
}

/// `[B, T n, HV, channels]`, with one channel for a decay per head.
pub(super) fn decay_shape(inputs: &AttentionInputs) -> [usize; 4] {
    let channels = if inputs.decay.is_some_and(|x| x.per_channel) { inputs.key_dim } else { 1 };
    let sequences = &inputs.sequences;
    [sequences.batch, sequences.tokens * inputs.updates, inputs.value_heads, channels]
}

/// Each token's last update in a tensor `[B, T, heads, columns, n]`.
pub(super) fn last_update(tensor: Strided) -> Result<Strided> {
    tensor.narrow(4, tensor.shape()[4] - 1, 1)
}
