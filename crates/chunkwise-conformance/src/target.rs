//! The back ends that cases run on.

use std::cell::{OnceCell, RefCell};
use std::fmt;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use chunkwise_core::{Backend, Device, Error, Report};
use chunkwise_cpu::Cpu;
use chunkwise_cuda::runtime::DeviceHandle;
use chunkwise_cuda::{Cuda, Facts, FaultRecord, Gpu, Stream};
use chunkwise_emulator::Emulator;

use crate::kind::{Kind, Threads};
use crate::memory::{GUARD, Memory, POISON};

/// A back end, set up in one way.
#[derive(Clone)]
pub struct Target {
    pub(crate) kind: Kind,
}

thread_local! {
    /// Tests share a GPU, so each has a record of its own.
    static GPU_FAULTS: OnceCell<&'static FaultRecord> = const { OnceCell::new() };
    /// What the runs inside [`Target::faults_of`] have reported.
    static EXPECTED: RefCell<Option<Vec<Error>>> = const { RefCell::new(None) };
}

/// Says so where the test runner does not capture it.
fn skip(reason: impl fmt::Display) -> Vec<Target> {
    let test = std::thread::current();
    let _ = writeln!(std::io::stderr(), "SKIPPED {}: {reason}", test.name().unwrap_or("a test"));
    Vec::new()
}

impl Target {
    /// The CPU at each SIMD level that it has, best first, each with another number of threads.
    pub fn cpu() -> Vec<Self> {
        let levels = chunkwise_cpu::levels().into_iter().zip([3, 1, 2].into_iter().cycle());
        levels.map(|(level, threads)| Self { kind: Kind::Cpu(level, Threads(threads)) }).collect()
    }

    /// The first real GPU, if there is one.
    pub fn gpu() -> Vec<Self> {
        match DeviceHandle::get(0) {
            Ok(device) => vec![Self { kind: Kind::Gpu(device) }],
            Err(error) if std::env::var_os("CHUNKWISE_REQUIRE_GPU").is_some() => panic!("{error}"),
            Err(error) => skip(error),
        }
    }

    /// An emulated Hopper and an emulated Ampere, so small that little work must be divided.
    /// `CHUNKWISE_EMULATOR_GPU` can name one of them.
    pub fn emulated() -> Vec<Self> {
        if !cfg!(target_os = "linux") {
            return skip("the emulator needs Linux");
        }
        let [hopper, ampere] = [Emulator::hopper(3), Emulator::ampere(2)].map(Self::emulating);
        match std::env::var("CHUNKWISE_EMULATOR_GPU").as_deref() {
            Ok("hopper") => vec![hopper],
            Ok("ampere") => vec![ampere],
            Ok(other) => panic!("CHUNKWISE_EMULATOR_GPU must be hopper or ampere, got {other:?}"),
            Err(_) => vec![hopper, ampere],
        }
    }

    /// A target on `emulator`, whose every run takes the next seed. The first comes from the test's
    /// name and `CHUNKWISE_EMULATOR_SEED`.
    pub fn emulating(emulator: Emulator) -> Self {
        let offset = std::env::var("CHUNKWISE_EMULATOR_SEED").map_or(0, |seed| {
            seed.parse().expect("CHUNKWISE_EMULATOR_SEED must be a whole number")
        });
        let name = std::thread::current().name().unwrap_or_default().bytes().map(u64::from).sum();
        Self { kind: Kind::Emulated(emulator, Arc::new(u64::wrapping_add(name, offset).into())) }
    }

    /// The same target, but with this many SMs if it is an emulation.
    pub fn with_sm_count(&self, count: u32) -> Self {
        match &self.kind {
            Kind::Emulated(emulator, _) if emulator.facts().uses_wgmma() => {
                Self::emulating(Emulator::hopper(count))
            }
            Kind::Emulated(..) => Self::emulating(Emulator::ampere(count)),
            _ => self.clone(),
        }
    }

    /// The same target, for calls whose bad indices make two sequences share memory.
    pub fn ignoring_global_races(&self) -> Self {
        match &self.kind {
            Kind::Emulated(emulator, _) => Self::emulating(emulator.ignoring_global_races()),
            _ => self.clone(),
        }
    }

    /// The same back end with its work ordered in other ways, which must give the same bits.
    pub fn rescheduled(&self) -> Vec<Self> {
        match self.kind {
            Kind::Cpu(level, _) => {
                [1, 2, 7].map(|threads| Self { kind: Kind::Cpu(level, Threads(threads)) }).into()
            }
            _ => vec![self.clone()],
        }
    }

    /// The device that its tensors are on.
    pub fn device(&self) -> Device {
        if self.is_cpu() { Device::Cpu } else { Device::Cuda(0) }
    }

    /// Whether it is the CPU back end, which refuses the bad indices that a GPU must survive.
    pub fn is_cpu(&self) -> bool {
        matches!(self.kind, Kind::Cpu(..))
    }

    /// Whether it is the CPU at a level that comes with bf16 dot products.
    pub fn has_bf16_dots(&self) -> bool {
        matches!(self.kind, Kind::Cpu(level, _) if chunkwise_cpu::has_bf16_dots(level))
    }

    /// Whether it is an emulation, for which cases should stay small.
    pub fn is_emulated(&self) -> bool {
        matches!(self.kind, Kind::Emulated(..))
    }

    /// What kind of GPU it is, if it is one.
    pub fn facts(&self) -> Option<Facts> {
        match &self.kind {
            Kind::Cpu(..) => None,
            Kind::Gpu(device) => Some(device.facts()),
            Kind::Emulated(emulator, _) => Some(emulator.facts()),
        }
    }

    /// The message of the bad index that each run in `work` reports, if it reports one. Anywhere
    /// else, such a report fails the test.
    pub fn faults_of(&self, work: impl FnOnce()) -> Vec<String> {
        EXPECTED.set(Some(Vec::new()));
        work();
        EXPECTED.take().unwrap_or_default().iter().map(Error::to_string).collect()
    }

    /// Runs `work`, which must make one call, and requires its report of a bad index to have `words`.
    #[track_caller]
    pub fn assert_reports<R>(&self, words: &str, work: impl FnOnce() -> R) {
        let faults = self.faults_of(|| drop(work()));
        assert!(matches!(&faults[..], [fault] if fault.contains(words)), "{words}: {faults:?}");
    }

    /// Plans `problem`, runs it with scratch memory full of NaN, and waits for it.
    ///
    /// # Safety
    /// `problem` is as its validation left it, and is made of this target's tensors, all alive.
    pub unsafe fn run<P>(&self, problem: P) -> Report
    where
        for<'a> Cpu<'a>: Backend<P>,
        for<'a> Cuda<'a>: Backend<P>,
    {
        let stream = Stream::default();
        let seeded;
        let own_faults = FaultRecord::default();
        let record = std::ptr::from_ref(&own_faults).cast_mut().cast();
        let faults = match self.kind {
            Kind::Gpu(device) => {
                GPU_FAULTS.with(|cell| *cell.get_or_init(|| device.new_fault_record().unwrap()))
            }
            _ => &own_faults,
        };
        let plan = match &self.kind {
            Kind::Cpu(level, threads) => Cpu { executor: threads, level: *level }.plan(&problem),
            Kind::Gpu(device) => Cuda { gpu: *device, stream, faults }.plan(&problem),
            Kind::Emulated(emulator, seed) => {
                seeded = emulator.with_seed(seed.fetch_add(1, Ordering::Relaxed));
                emulator.allow(record, size_of::<FaultRecord>());
                Cuda { gpu: &seeded, stream, faults }.plan(&problem)
            }
        };
        let plan = plan.unwrap_or_else(|error| panic!("{self} has no plan: {error}"));
        let (report, used) = (plan.report(), GUARD..GUARD + plan.scratch_bytes());
        let scratch = Memory::new(&self.kind, &vec![POISON; used.end + GUARD], used.clone());
        // SAFETY: the caller's contract, and the scratch memory is as the plan asks.
        let mut outcome = unsafe { plan.run(&problem, scratch.data()) };
        match &self.kind {
            Kind::Cpu(..) => {}
            Kind::Gpu(device) => outcome = outcome.and_then(|()| device.synchronize()),
            Kind::Emulated(emulator, _) => emulator.forbid(record, size_of::<FaultRecord>()),
        }
        outcome.unwrap_or_else(|error| panic!("{} failed on {self}: {error}", report.kernel));
        if let Some(fault) = faults.take() {
            EXPECTED.with_borrow_mut(|expected| match expected {
                Some(expected) => expected.push(fault),
                None => panic!("{} reported on {self}: {fault}", report.kernel),
            });
        }
        let bytes = scratch.read();
        let mut guards = bytes[..used.start].iter().chain(&bytes[used.end..]);
        assert!(guards.all(|&byte| byte == POISON), "{} wrote outside its scratch", report.kernel);
        report
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::Cpu(level, Threads(threads)) => {
                write!(
                    f,
                    "the CPU with {} and {threads} threads",
                    chunkwise_cpu::level_name(*level)
                )
            }
            Kind::Gpu(device) => write!(f, "a GPU with {:?}", device.facts()),
            Kind::Emulated(emulator, _) => write!(f, "an emulated GPU with {:?}", emulator.facts()),
        }
    }
}
