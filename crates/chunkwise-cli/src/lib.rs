//! The `chunkwise` command. It is a library so that the Python package can have the command too, and
//! makes no promise of stability.

#![forbid(unsafe_code)]

mod check;
mod console;
mod doctor;
mod file;
mod host;
mod layer;
mod limit;
mod machine;
mod run;
mod warmup;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use clap::Parser;

use crate::console::{Console, printable};

/// Kernels for hybrid language models, on CUDA and the CPU
#[derive(Parser)]
#[command(name = "chunkwise", version)]
enum Command {
    /// Run a Gated DeltaNet layer's conv and attention on the best device, check them and time them
    Run {
        /// The layer's inputs, as safetensors: qkv, conv_weight, a, b, A_log, dt_bias, head_dims,
        /// and optionally conv_bias, beta_scale and cu_seqlens [default: a built-in layer of
        /// Qwen3.5's shape]
        file: Option<PathBuf>,
        /// Write the layer's `out` and `state` to this safetensors file, if the check passes
        #[arg(short, long)]
        out: Option<PathBuf>,
    },
    /// Say what was found on this machine, and why a GPU is or is not used
    Doctor,
    /// Compile a model's GPU kernels into the cache, ahead of its first request
    Warmup(warmup::Arguments),
}

/// Runs the command with the `arguments` that follow its name, and returns its exit status: 0, 1 for
/// a failure, or 2 for wrong usage. It prints to the process's standard output and standard error.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let command = match Command::try_parse_from(["chunkwise".into()].into_iter().chain(arguments)) {
        Ok(command) => command,
        // clap reports `--help` and `--version` as errors too.
        Err(message) => {
            let _ = message.print();
            return if message.use_stderr() { 2 } else { 0 };
        }
    };
    let outcome = match command {
        Command::Run { file, out } => run::run(file.as_deref(), out.as_deref(), &mut Console),
        Command::Warmup(arguments) => warmup::run(arguments, &mut Console),
        Command::Doctor => doctor::report(&mut Console).map_err(Into::into),
    };
    let Err(error) = outcome else { return 0 };
    let _ = writeln!(io::stderr(), "error: {}", printable(format!("{error:#}")));
    1
}
