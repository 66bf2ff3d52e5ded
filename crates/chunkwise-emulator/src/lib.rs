//! A GPU in host memory, on which tests run the unchanged CUDA kernels.
//!
//! `program` compiles a kernel with the host's C++ compiler against the headers in `include/`, which
//! stand in for CUDA's built-ins and for `kernels/ptx/`. Those call `machine`, which runs threads as
//! fibers and checks what they do. `docs/internals/emulator.md` says what it catches and what it
//! cannot show.

mod emulator;
mod lock;
mod machine;
mod program;
mod sources;
mod tensor_map;

pub use emulator::Emulator;
