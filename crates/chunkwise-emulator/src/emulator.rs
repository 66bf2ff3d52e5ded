//! The emulated GPU as a plan sees it.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use chunkwise_core::{Error, Result};
use chunkwise_cuda::{Arch, Facts, Gpu, Kernel, Launch, Stream, TensorMap, TensorMapSpec};

use crate::lock::lock;
use crate::machine::{self, GlobalHistory, Grid, Tensors};
use crate::program::Program;
use crate::tensor_map::Map;

const MAX_PARAM_BYTES: usize = 4096;

/// The variable that names a folder, in which each entry point that has run leaves an empty file.
const LAUNCHED: &str = "CHUNKWISE_EMULATOR_LAUNCHED";

/// A GPU whose memory is the host's. A launch returns when the kernel has ended, or with an error
/// that describes its first fault.
#[derive(Clone, Debug)]
pub struct Emulator {
    facts: Facts,
    seed: u64,
    ignores_global_races: bool,
    tensors: Arc<Mutex<Vec<Range<usize>>>>,
}

impl Emulator {
    /// A GPU of any kind, with seed 0.
    pub fn new(facts: Facts) -> Self {
        Self { facts, seed: 0, ignores_global_races: false, tensors: Arc::default() }
    }

    /// An H100, but for its number of SMs.
    pub fn hopper(sm_count: u32) -> Self {
        Self::new(Facts { sm_count, ..Facts::typical(Arch::HOPPER) })
    }

    /// The oldest architecture, with the least shared memory that any supported GPU has.
    pub fn ampere(sm_count: u32) -> Self {
        Self::new(Facts { sm_count, shared_bytes: 99 << 10, ..Facts::typical(Arch::AMPERE) })
    }

    /// The same GPU and memory, with blocks, warps, lanes and copies in another order. Any eight
    /// seeds in a row give four extreme orders and four random ones.
    pub fn with_seed(&self, seed: u64) -> Self {
        Self { seed, ..self.clone() }
    }

    /// The same GPU and memory, for calls whose bad indices make two sequences share global memory.
    pub fn ignoring_global_races(&self) -> Self {
        Self { ignores_global_races: true, ..self.clone() }
    }

    /// Lets kernels touch these bytes, which must be valid whenever one is launched.
    pub fn allow(&self, data: *mut u8, bytes: usize) {
        let start = data.expose_provenance();
        lock(&self.tensors).push(start..start + bytes);
    }

    /// Takes back one [`Emulator::allow`] of the same bytes.
    pub fn forbid(&self, data: *mut u8, bytes: usize) {
        let mut tensors = lock(&self.tensors);
        if let Some(index) = tensors.iter().position(|x| *x == (data.addr()..data.addr() + bytes)) {
            tensors.swap_remove(index);
        }
    }

    fn tensors(&self) -> Tensors {
        Tensors::new(lock(&self.tensors).clone())
    }

    /// Refuses what the driver would.
    fn check(&self, kernel: &Kernel, launch: &Launch, program: &Program) -> Result<(), String> {
        let has_clusters = self.facts.arch >= Arch::HOPPER;
        let threads = if program.bounds.threads == 0 { 1024 } else { program.bounds.threads };
        let limits = [
            ("blocks", launch.blocks, 1..=i32::MAX as u32),
            ("threads in a block", launch.threads, 1..=threads.min(1024)),
            ("bytes of shared memory", launch.shared_bytes, 0..=self.facts.shared_bytes),
            (
                "blocks in a cluster",
                launch.cluster,
                1..=if has_clusters { self.facts.cluster_limit } else { 1 },
            ),
            ("bytes of parameters", kernel.param_bytes as u32, 0..=MAX_PARAM_BYTES as u32),
        ];
        for (what, value, allowed) in limits {
            if !allowed.contains(&value) {
                return Err(format!("the launch has {value} {what}, outside {allowed:?}"));
            }
        }
        if !launch.blocks.is_multiple_of(launch.cluster) {
            return Err(format!("{} blocks are no whole number of clusters", launch.blocks));
        }
        if launch.programmatic && !has_clusters {
            return Err(format!("{} has no programmatic launch", self.facts.arch));
        }
        Ok(())
    }
}

#[repr(C, align(64))]
struct Params([u8; MAX_PARAM_BYTES]);

impl Gpu for Emulator {
    fn facts(&self) -> Facts {
        self.facts
    }

    fn tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        let map = match self.facts.arch {
            arch if arch < Arch::HOPPER => Err(format!("{arch} has no TMA")),
            _ => Map::new(spec),
        };
        map.map(Map::encode).map_err(|why| Error::Runtime(format!("{spec:?} is refused: {why}")))
    }

    unsafe fn launch(
        &self,
        _: Stream,
        kernel: &Kernel,
        launch: &Launch,
        params: *const u8,
    ) -> Result<()> {
        let run = || {
            let program = Program::get(kernel, self.facts.arch, machine::hooks)?;
            self.check(kernel, launch, program)?;
            let mut copy = Params([0; MAX_PARAM_BYTES]);
            // SAFETY: the caller's struct has that size, which `check` has bounded.
            unsafe { params.copy_to_nonoverlapping(copy.0.as_mut_ptr(), kernel.param_bytes) };
            let start = copy.0.as_ptr().expose_provenance();
            let (params, tensors) = (start..start + kernel.param_bytes, self.tensors());
            let (facts, launch) = (self.facts, *launch);
            let history = GlobalHistory::new(self.ignores_global_races).into();
            let grid = Grid { program, facts, launch, params, tensors, history };
            machine::run(grid, self.seed)
        };
        run().map_err(|fault| {
            let (arch, seed) = (self.facts.arch, self.seed);
            Error::Runtime(format!("{fault}\n  in {kernel}\n  {arch}, seed {seed}, {launch:?}"))
        })?;
        let Some(folder) = std::env::var_os(LAUNCHED) else { return Ok(()) };
        std::fs::write(Path::new(&folder).join(kernel.name), "")
            .map_err(|error| Error::Runtime(format!("{LAUNCHED} is {folder:?}: {error}")))
    }

    unsafe fn zero(&self, _: Stream, data: *mut u8, bytes: usize) -> Result<()> {
        let tensors = self.tensors();
        if bytes > 0 && !tensors.hold(data.addr(), bytes) {
            let place = tensors.describe(data.addr());
            return Err(Error::Runtime(format!("stray zeroing of {bytes} bytes {place}")));
        }
        // SAFETY: the caller's contract.
        unsafe { data.write_bytes(0, bytes) };
        Ok(())
    }
}
