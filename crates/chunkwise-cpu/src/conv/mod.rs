//! The convolution on the CPU.

use chunkwise_core::conv::{ConvBackwardProblem, ConvProblem};
use chunkwise_core::{Backend, DType, Error, Plan, Report, Result, Strided};

use crate::Cpu;

impl Backend<ConvProblem> for Cpu<'_> {
    fn plan<'s>(self, problem: ConvProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        Ok(Box::new(Forward(problem)))
    }
}

struct Forward(ConvProblem);

/// # Safety
/// The floating tensor is writable host memory, and `index` is inside it.
unsafe fn write(tensor: &Strided, index: &[usize], value: f32) {
    let address = tensor.address(index);
    // SAFETY: the caller's contract.
    unsafe {
        match tensor.dtype() {
            DType::BF16 => address.cast::<half::bf16>().write(half::bf16::from_f32(value)),
            DType::F16 => address.cast::<half::f16>().write(half::f16::from_f32(value)),
            _ => address.cast::<f32>().write(value),
        }
    }
}

impl Forward {
    /// # Safety
    /// As for [`Plan::run`], and the sequence and the channel are the problem's.
    unsafe fn channel(&self, sequence: usize, channel: usize) {
        let ConvProblem { inputs, out, .. } = &self.0;
        let (states, kept) = (&inputs.states, inputs.state_len);
        // SAFETY: validation proved the shapes, the offsets and the slots.
        unsafe {
            let span = inputs.sequences.span(sequence);
            let start = states.source.zip(states.start(sequence));
            let old = (0..kept)
                .map(|i| start.map_or(0.0, |(state, slot)| state.read_float(&[slot, channel, i])));
            let new = span.tokens.clone().map(|t| inputs.x.read_float(&[span.row, t, channel]));
            let history: Vec<f32> = old.chain(new).collect();
            let id = |token| inputs.ids.map_or(0, |ids| ids.at(span.row, token));
            for (step, token) in span.tokens.clone().enumerate() {
                let (index, mut sum) = ([span.row, token, channel], 0.0);
                for tap in 0..inputs.width {
                    let back = (inputs.width - 1 - tap) * inputs.dilation;
                    if id(token.saturating_sub(back)) == id(token) {
                        sum +=
                            inputs.weight.read_float(&[channel, tap]) * history[kept + step - back];
                    }
                }
                sum += inputs.bias.map_or(0.0, |bias| bias.read_float(&[channel]));
                let sum = if inputs.silu { sum / (1.0 + (-sum).exp()) } else { sum };
                let sum = sum + inputs.residual.map_or(0.0, |added| added.read_float(&index));
                let pads = states.is_padding(sequence)
                    || id(token) < 0 && inputs.ids.is_some_and(|ids| ids.negative_pads);
                write(out, &index, if pads { 0.0 } else { sum });
            }
            let Some(target) = &states.target else { return };
            for (slot, after) in states.stores(sequence, span.tokens.len()) {
                (0..kept).for_each(|i| write(target, &[slot, channel, i], history[after + i]));
            }
        }
    }
}

impl Plan for Forward {
    fn report(&self) -> Report {
        Report::new("conv_scalar", false)
    }

    fn scratch_bytes(&self) -> usize {
        0
    }

    unsafe fn run(&self, _: *mut u8) -> Result<()> {
        let ConvProblem { inputs, out, .. } = &self.0;
        for channel in 0..inputs.channels {
            // SAFETY: the caller's contract, and the loops stay inside the problem.
            unsafe {
                (0..inputs.sequences.count).for_each(|sequence| self.channel(sequence, channel));
                inputs.sequences.padding().for_each(|token| write(out, &[0, token, channel], 0.0));
            }
        }
        Ok(())
    }
}

impl Backend<ConvBackwardProblem> for Cpu<'_> {
    fn plan<'s>(self, _: ConvBackwardProblem) -> Result<Box<dyn Plan + 's>>
    where
        Self: 's,
    {
        Err(Error::Runtime("the convolution's backward pass has no CPU kernel yet".to_owned()))
    }
}
