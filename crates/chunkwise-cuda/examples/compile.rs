//! Compiles the kernels with NVRTC, which needs no GPU, and fails if a tuned one spills registers
//! or loses an optimisation.
//!
//!     cargo run -p chunkwise-cuda --example compile -- [OPTION]... [WORD]...
//!
//! Only variants whose description holds every WORD are compiled. The compiler's logs are kept in
//! the kernel cache, so a variant is compiled again only after a file that it includes has changed.
//!
//!     --arch 90       An architecture, by default that one. It may be repeated.
//!     --every N       Only every N-th variant, and other ones for each architecture.
//!     --out FOLDER    Keeps the machine code, for `nvdisasm`.

use std::error::Error;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use chunkwise_cuda::runtime::{Nvrtc, compile_log};
use chunkwise_cuda::{Arch, Kernel, catalogue};
use rayon::prelude::*;

/// The number in front of `label` in the compiler's log.
fn figure(log: &str, label: &str) -> Option<u32> {
    log[..log.find(label)?].split_whitespace().next_back()?.parse().ok()
}

fn check(kernel: &Kernel, arch: Arch, out: Option<&PathBuf>) -> Result<String, Box<dyn Error>> {
    let nvrtc = Nvrtc::get()?;
    let log = if let Some(folder) = out {
        let compiled = nvrtc.compile(kernel, arch)?;
        std::fs::create_dir_all(folder)?;
        // With the options' names too, it could be longer than a file's name may be.
        let description = kernel.to_string();
        let values =
            Vec::from_iter(description.split(' ').filter_map(|word| word.rsplit('=').next()));
        let name = format!("{}.{arch}.cubin", values.join(","));
        std::fs::write(folder.join(name), &compiled.cubin)?;
        compiled.log
    } else {
        compile_log(nvrtc, kernel, arch)?
    };
    let (Some(registers), Some(stack)) =
        (figure(&log, " registers,"), figure(&log, " bytes stack"))
    else {
        return Err(format!("the compiler did not report on {kernel}:\n{log}").into());
    };
    // The notes numbered C75xx say that `wgmma`s were serialised, or that a wait for them was added.
    let is_slowed = stack > 0 || log.contains("Performance Loss") || log.contains("(C75");
    if log.contains("warning") || kernel.tuned && is_slowed {
        return Err(format!("{arch} {kernel}:\n{log}").into());
    }
    Ok(format!("{arch:7} {registers:3} registers {stack:4} B stack  {kernel}"))
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let (mut archs, mut out, mut words) = (Vec::new(), None, Vec::new());
    let mut every = NonZeroUsize::MIN;
    let mut arguments = std::env::args().skip(1);
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--arch" => archs.push(Arch(arguments.next().ok_or("--arch needs a number")?.parse()?)),
            "--every" => every = arguments.next().ok_or("--every needs a number")?.parse()?,
            "--out" => out = Some(arguments.next().ok_or("--out needs a folder")?.into()),
            _ => words.push(argument),
        }
    }
    if archs.is_empty() {
        archs.push(Arch::HOPPER);
    }
    let nvrtc = Nvrtc::get()?;
    println!("{nvrtc}");
    let mut jobs = Vec::new();
    for (index, &arch) in archs.iter().enumerate() {
        let target = nvrtc.target(arch)?;
        let mut kernels = catalogue(arch);
        kernels.retain(|kernel| words.iter().all(|word| kernel.to_string().contains(word)));
        let first = index * every.get() / archs.len();
        let mut kernels = Vec::from_iter(kernels.into_iter().skip(first).step_by(every.get()));
        if target != arch && archs.contains(&target) {
            println!("{arch} takes the code of {target}, so one kernel stands for all");
            kernels.truncate(1);
        }
        jobs.extend(kernels.into_iter().map(|kernel| (kernel, arch)));
    }
    if jobs.is_empty() {
        return Err(format!("no kernel matches {words:?}").into());
    }
    let passes = |(kernel, arch): &&(Kernel, Arch)| {
        let outcome = check(kernel, *arch, out.as_ref());
        outcome.map(|line| println!("{line}")).map_err(|error| eprintln!("FAILED {error}")).is_ok()
    };
    let passed = jobs.par_iter().filter(passes).count();
    println!("kernels: {passed} passed, {} failed", jobs.len() - passed);
    Ok(if passed == jobs.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
