//! The `chunkwise` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    chunkwise_cli::run(std::env::args_os().skip(1)).into()
}
