//! What every back end of chunkwise shares: strided views, errors, and one validated problem type
//! per operation. Users name the `chunkwise` crate; this one makes no promise of stability.

pub mod attention;
mod bad_index;
pub mod check;
pub mod conv;
mod device;
mod dtype;
mod error;
mod layout;
mod names;
pub mod norm;
mod overlap;
mod plan;
pub mod projection;
pub mod sampling;
mod sequences;
mod spec;
mod state;
pub mod step;
mod strided;
mod view;
pub mod warmup;

pub use bad_index::BadIndex;
pub use device::Device;
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use layout::{Layout, Tensors};
pub use plan::{Backend, Executor, Plan, Report, SCRATCH_ALIGNMENT, ScratchLayout};
pub use sequences::{Sequences, Span};
pub use spec::TensorSpec;
pub use state::{Pool, Slots, State, States};
pub use strided::{MAX_RANK, PLANNED_ALIGNMENT, Strided};
pub use view::{View, ViewMut};
