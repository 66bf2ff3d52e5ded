//! Runs a grid. Each thread is a fiber, which calls `hooks` for all that it does beyond arithmetic.
//! A hook is a method of [`state::Cluster`], in the file of its kind of instruction. The data that it
//! works on is in `state`, which is built from `clock`, `global_history`, `spaces` and `units`.

mod barrier;
mod clock;
mod cp_async;
mod fiber;
mod global_history;
mod global_race;
mod hooks;
mod mbarrier;
mod memory;
mod mma;
mod outcome;
mod race;
mod report;
mod scheduler;
mod spaces;
mod state;
mod tma;
mod units;
mod warp;
mod wgmma;

pub use global_history::GlobalHistory;
pub use hooks::hooks;
pub use scheduler::run;
pub use spaces::Tensors;
pub use state::Grid;
