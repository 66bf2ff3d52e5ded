//! [`chunkwise`]'s forward operations on [candle](candle_core) tensors: on the CPU, and with the
//! feature `cuda` on NVIDIA GPUs.
//!
//! Each function is the one of the same name in [`chunkwise`], which has the shapes and the
//! mathematics. Inputs are read where they lie, whatever their strides, and results are written
//! straight into new candle tensors. Only a [`Pool`] is changed in place.
//!
//! The delta rule with beta 0.5 closes half of the gap to `v` with each token:
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use chunkwise_candle::{AttentionOptions, linear_attention};
//!
//! let ones = Tensor::ones((1, 4, 1, 1), DType::F32, &Device::Cpu)?;
//! let beta = Tensor::full(0.5f32, (1, 4, 1), &Device::Cpu)?;
//! let mut options = AttentionOptions::default();
//! options.beta = Some(&beta);
//! let (o, _) = linear_attention(&ones, &ones, &ones, options)?;
//! assert_eq!(o.flatten_all()?.to_vec1::<f32>()?, [0.5, 0.75, 0.875, 0.9375]);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! # Errors
//! Bad input is refused by name before anything is written. So is a tensor that tracks gradients,
//! since none would reach it: pass its [`detach`](candle_core::Tensor::detach).

mod arguments;
mod attention;
mod borrowed;
mod conv;
mod journal;
mod norm;
mod projection;
mod run;
mod sampling;
mod state;
mod step;
mod storage;

pub use attention::{AttentionOptions, Gate, linear_attention};
pub use chunkwise::{
    ChannelOrder, ConvActivation, Interleaving, JournalOptions, LeadingId, NormActivation,
};
pub use conv::{ConvOptions, causal_conv};
pub use journal::Journal;
pub use norm::{NormOptions, gated_rms_norm};
pub use projection::{ProjectionOptions, interleaved_linear};
pub use sampling::{MinPOptions, PerRow, SampleOptions, min_p_renorm, sample};
pub use state::{Pool, State};
pub use step::{StepOptions, decode_step};
