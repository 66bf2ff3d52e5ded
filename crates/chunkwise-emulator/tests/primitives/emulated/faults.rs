//! Wrong kernels, which the emulation must catch under every seed, and name the line of.

use chunkwise_cuda::{Gpu, Launch, Swizzle};
use chunkwise_emulator::Emulator;

use crate::rig::{Params, Rig, kernel};

/// A fault's number, the comment on a line that its report must name, and words of the report.
type Fault = (i32, &'static str, &'static str);

fn line_of(comment: &str) -> String {
    let mut lines = include_str!("../kernels/faults.cu").lines();
    let index = lines.position(|line| line.ends_with(&format!("// {comment}"))).unwrap();
    format!("faults.cu:{}\n", index + 1)
}

/// Runs a kernel on `floats` zeros and a map of 64 x 64 ones, and gives the floats or the report.
fn run(
    rig: &Rig,
    name: &'static str,
    launch: Launch,
    floats: usize,
    fault: i32,
) -> Result<Vec<f32>, String> {
    let (values, tile) = (rig.buffer(&vec![0f32; floats]), rig.buffer(&[0x3f80u16; 4096]));
    let map = rig.map(tile.data, &[[64, 1, 64], [64, 64, 64]], Swizzle::Bytes128).unwrap();
    let params = Params { map, ..Params::new(&[values.data], &[fault]) };
    let outcome = rig.try_launch(&kernel!("faults", name), launch, params);
    outcome.map(|()| values.read()).map_err(|error| error.to_string())
}

fn assert_caught(name: &'static str, launch: Launch, floats: usize, faults: &[Fault]) {
    for rig in Rig::emulated() {
        run(&rig, name, launch, floats, 0).unwrap_or_else(|report| panic!("{report}"));
        for &(fault, comment, words) in faults {
            let Err(report) = run(&rig, name, launch, floats, fault) else {
                panic!("fault {fault} of {name} is not caught");
            };
            let (line, placed) = (line_of(comment), report.replace(" < ", "\n"));
            assert!(report.contains(words) && placed.contains(&line), "{words}, {line}{report}");
        }
    }
}

#[test]
fn stray_accesses_and_races_are_caught() {
    let faults = [
        (1, "read", "before wait_for_earlier_kernels"),
        (2, "read", "stray read of 4 bytes at byte 256 of a tensor of 256 bytes"),
        (3, "stage", "stray write of 4 bytes at byte 256 of the launch's 256 bytes of shared"),
        (4, "vector", "it needs a multiple of 16"),
        (5, "vector", "stray read"),
        (6, "index", "an index is outside its array"),
        (7, "lane", "race at byte"),
        (8, "warp", "race at byte"),
        (9, "reuse", "race at byte"),
        (10, "copy", "still in flight"),
        (11, "write", "stray write of 4 bytes at byte -4 of a tensor"),
        (12, "write", "divided by zero"),
    ];
    assert_caught(
        "accesses",
        Launch { programmatic: true, ..Launch::new(1, 64, 256) },
        64,
        &faults,
    );
}

#[test]
fn a_deadlock_names_what_is_waited_for() {
    let faults = [
        (1, "arrive", "is not initialised"),
        (2, "phase", "shared memory, whose phase 0 lacks 1 of 65 arrivals"),
        (2, "phase", "wait for the mbarrier at byte 8 of block"),
        (3, "named", "wait for barrier 3, which has 64 of 96 threads"),
        (4, "lanes", "wait for lanes 0xffffffff at __syncwarp"),
        (5, "flag", "wait for the flag at byte 0 of a tensor of 4 bytes to reach 3"),
        (6, "poll", "a loop does not end"),
    ];
    assert_caught("waits", Launch::new(2, 64, 16), 1, &faults);
    assert_caught("registers", Launch::new(1, 512, 0), 1, &[(1, "grow", "wait for 200 registers")]);
}

#[test]
fn blocks_that_wait_for_each_other_must_fit_the_gpu_together() {
    let report = run(&Rig::Emulated(Emulator::hopper(1)), "waits", Launch::new(2, 64, 16), 1, 0);
    assert!(report.unwrap_err().contains("there is no room for the other 1 blocks"));
}

#[test]
fn missing_waits_and_fences_are_caught() {
    let faults = [
        (1, "loaded", "lacks 0 of 1 arrivals and 16 bytes"),
        (2, "load", "does not start on 16 bytes"),
        (3, "load", "a block ends without waiting for this copy"),
        (4, "product", "earlier: a write by a TMA load"),
        (5, "product", "stray read by wgmma"),
        (6, "product", "accumulators were written in flight"),
        (8, "product", "a warp ends without waiting for this wgmma"),
        (9, "change", "earlier: a read by wgmma"),
        (10, "change", "missing async_proxy_fence"),
        (11, "overwrite", "earlier: a read by a TMA store"),
        (12, "store", "a thread ends without waiting for this TMA store"),
    ];
    assert_caught("asynchronous", Launch::new(1, 128, 8200), 128, &faults);
}

#[test]
fn blocks_of_a_cluster_must_be_running() {
    let faults = [(1, "send", "has not started"), (2, "send", " end")];
    assert_caught("mail", Launch { cluster: 2, ..Launch::new(2, 1, 16) }, 1, &faults);
}

#[test]
fn unwritten_shared_memory_and_sums_in_flight_are_nan() {
    let (rig, launch) = (Rig::Emulated(Emulator::hopper(1)), Launch::new(1, 128, 8200));
    assert_eq!(run(&rig, "asynchronous", launch, 128, 0).unwrap(), [16.0; 128]);
    assert!(run(&rig, "asynchronous", launch, 128, 7).unwrap().iter().all(|x| x.is_nan()));
    let unwritten = run(&rig, "unwritten", Launch::new(1, 64, 256), 64, 0).unwrap();
    assert!(unwritten.iter().all(|x| x.is_nan()));
}

#[test]
fn races_in_global_memory_are_caught() {
    let faults = [1, 2, 3].map(|fault| (fault, "receive", "of a tensor of 260 bytes\n  earlier"));
    assert_caught("handed", Launch::new(2, 64, 0), 65, &faults);
}

#[test]
fn the_seed_chooses_the_order() {
    let tickets = |seed| {
        let rig = Rig::Emulated(Emulator::hopper(2).with_seed(seed));
        let values = run(&rig, "tickets", Launch::new(2, 64, 0), 129, 0).unwrap();
        values[..128].iter().map(|x| x.to_bits()).collect::<Vec<_>>()
    };
    assert!(tickets(0).into_iter().eq((0..128).rev()));
    assert!(tickets(1).into_iter().eq(0..128));
    assert_eq!(tickets(4), tickets(4));
    assert_ne!(tickets(4), tickets(12));
}

#[test]
fn launches_that_the_driver_would_refuse_are_refused() {
    let fine = Launch::new(2, 512, 0);
    let (hopper, ampere) = (Emulator::hopper(2), Emulator::ampere(2));
    let refused = [
        (&hopper, Launch { threads: 513, ..fine }, "513 threads in a block"),
        (&hopper, Launch { shared_bytes: 232_449, ..fine }, "232449 bytes of shared memory"),
        (&hopper, Launch { blocks: 17, cluster: 17, ..fine }, "17 blocks in a cluster"),
        (&hopper, Launch { blocks: 3, cluster: 2, ..fine }, "no whole number of clusters"),
        (&ampere, Launch { cluster: 2, ..fine }, "2 blocks in a cluster"),
        (&ampere, Launch { programmatic: true, ..fine }, "no programmatic launch"),
    ];
    for (emulator, launch, words) in refused {
        let (rig, params) = (Rig::Emulated(emulator.clone()), Params::new(&[], &[]));
        let error = rig.try_launch(&kernel!("faults", "registers"), launch, params).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn memory_that_was_taken_back_is_out_of_bounds() {
    let (emulator, mut bytes) = (Emulator::hopper(1), [1u8; 8]);
    let data = bytes.as_mut_ptr();
    // SAFETY: every range is within `bytes`.
    let zero = |len| unsafe { emulator.zero(Default::default(), data, len) }.is_ok();
    emulator.allow(data, 4);
    assert!(!zero(5) && zero(3));
    emulator.forbid(data, 4);
    assert!(!zero(4));
    assert_eq!(bytes, [0, 0, 0, 1, 1, 1, 1, 1]);
}
