//! chunkwise's operations as their definitions read: in f64, token by token, on owned arrays. It
//! shares no code with a back end, validates nothing, and panics on shapes that do not fit. Users
//! name the `chunkwise` crate; this one makes no promise of stability.

#![forbid(unsafe_code)]

mod array;
pub mod attention;
pub mod conv;
mod deviation;
#[cfg(test)]
mod differences;
pub mod norm;
pub mod projection;
pub mod sampling;
mod scalar;
pub mod step;

pub use array::Array;
pub use deviation::Deviation;
