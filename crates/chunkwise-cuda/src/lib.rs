//! chunkwise's CUDA back end. Users name the `chunkwise` crate; this one makes no promise of
//! stability.
//!
//! Each operation's module plans and launches the kernels in the folder of the same name under
//! `kernels/`. They talk to a [`Gpu`], which is the driver in [`runtime`] or, in tests, an emulation.

mod arch;
mod attention;
mod catalogue;
mod conv;
mod copy;
mod faults;
mod gpu;
mod heuristics;
mod index_check;
mod kernel;
mod norm;
mod params;
mod partials;
mod projection;
pub mod runtime;
mod sampling;
mod sources;
mod step;
mod tensor32;
mod tensor_map;
mod warmup;

pub use arch::Arch;
pub use catalogue::catalogue;
pub use faults::FaultRecord;
pub use gpu::{Cuda, Facts, Gpu, Launch, Stream};
pub use kernel::Kernel;
pub use projection::projection_is_tuned;
pub use sources::{Files, include_closure, source};
pub use tensor_map::{Swizzle, TensorMap, TensorMapAxis, TensorMapSpec};
pub use warmup::kernels_of;
