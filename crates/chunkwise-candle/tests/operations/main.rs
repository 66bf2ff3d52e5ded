//! The adapter against `chunkwise` itself on the CPU, with every option changed from its default.
//! With the feature `cuda`, each test also runs on a GPU, on two kinds of stream.

mod forward;
mod inputs;
mod memory;
