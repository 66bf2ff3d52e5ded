//! The causal convolution on the CPU.
//!
//! Lanes lie across channels. Tensors that are not dense f32 in that order pass through tiles in
//! scratch memory, so each pass has one kernel, and every layout gives the same bits.
//!
//! A step is `dilation` tokens. A dilated convolution is that many undilated ones side by side.

mod backward;
mod forward;
mod grid;
mod segment;
mod taps;
mod tile;
