//! Every threshold and tuned size of the plans, with the chip and the shape that it was measured on.
//!
//! Each operation has a module. A choice that differs by architecture takes the GPU's
//! [`Facts`](crate::Facts). Only Hopper has been measured, so the other architectures use its figures
//! unless a comment says otherwise. Limits that a kernel needs to be correct stay beside its plan.

pub(crate) mod backward;
pub(crate) mod conv;
pub(crate) mod decode;
pub(crate) mod general;
pub(crate) mod norm;
pub(crate) mod prefill;
pub(crate) mod projection;
pub(crate) mod sampling;
pub(crate) mod ssd;
pub(crate) mod step;
pub(crate) mod tf32;
