//! When a repeated call is served by a graph, on a GPU that only counts.

use std::ptr::without_provenance_mut as address;
use std::sync::{Arc, Mutex};

use chunkwise_core::attention::{AttentionInputs, AttentionOptions, AttentionProblem};
use chunkwise_core::{DType, Device, Result, View, ViewMut};
use chunkwise_cuda::{
    Arch, Cuda, Facts, Gpu, Graph, Kernel, Launch, Repeats, Stream, TensorMap, TensorMapSpec,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Launch,
    Capture,
    GraphLaunch,
}

const DIRECT: &[Event] = &[Event::Launch; 4];
const REPLAYED: &[Event] = &[Event::GraphLaunch];
const SCRATCH: usize = 1 << 44;

fn stream(number: usize) -> Stream {
    // SAFETY: no driver sees it.
    unsafe { Stream::from_raw(address(number)) }
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<Event>>>);

impl Log {
    const OWN_STREAM: usize = 1;
    const CAPTURED_STREAM: usize = 2;

    fn note(&self, event: Event) {
        self.0.lock().unwrap().push(event);
    }
}

impl Gpu for Log {
    fn facts(&self) -> Facts {
        Facts::typical(Arch::HOPPER)
    }

    fn tensor_map(&self, _: &TensorMapSpec) -> Result<TensorMap> {
        Ok(TensorMap([0; 16]))
    }

    unsafe fn launch(&self, on: Stream, _: &Kernel, _: &Launch, _: *const u8) -> Result<()> {
        if on != stream(Self::OWN_STREAM) {
            self.note(Event::Launch);
        }
        Ok(())
    }

    unsafe fn zero(&self, _: Stream, _: *mut u8, _: usize) -> Result<()> {
        Ok(())
    }

    fn capture(&self, queue: &dyn Fn(Stream) -> Result<()>) -> Option<Box<dyn Graph>> {
        queue(stream(Self::OWN_STREAM)).unwrap();
        self.note(Event::Capture);
        Some(Box::new(self.clone()))
    }
}

impl Graph for Log {
    unsafe fn launch(&self, on: Stream) -> Result<bool> {
        let is_free = on != stream(Self::CAPTURED_STREAM);
        if is_free {
            self.note(Event::GraphLaunch);
        }
        Ok(is_free)
    }
}

#[derive(Clone, Copy)]
struct Call {
    tokens: usize,
    k: usize,
    out: usize,
    scale: f32,
    scratch: usize,
    stream: usize,
}

/// It is split over time, and so has four launches.
const USUAL: Call =
    Call { tokens: 4096, k: 2 << 40, out: 3 << 40, scale: 1.0, scratch: SCRATCH, stream: 0 };

impl Call {
    fn problem(&self) -> AttentionProblem {
        let (shape, strides) = ([1, self.tokens, 2, 128], [0, 256, 128, 1]);
        let (dtype, device) = (DType::BF16, Device::Cuda(0));
        // SAFETY: the host follows no address on a GPU, and this GPU runs nothing.
        let input =
            |at| unsafe { View::from_raw_parts(address(at), dtype, device, &shape, &strides) };
        // SAFETY: as above.
        let out =
            unsafe { ViewMut::from_raw_parts(address(self.out), dtype, device, &shape, &strides) };
        let [q, k] = [1 << 40, self.k].map(|at| input(at).unwrap());
        let mut options = AttentionOptions::default();
        options.scale = Some(self.scale);
        AttentionInputs::new(q, k, q, options).unwrap().with_outputs(out.unwrap(), None).unwrap()
    }

    /// Plans it once, and runs the plan that many times.
    fn run_often(&self, (repeats, log): &Rig, runs: usize) -> Vec<Event> {
        let cuda = Cuda { gpu: log, stream: stream(self.stream) };
        let plan = repeats.plan(cuda, &self.problem()).unwrap();
        // SAFETY: this GPU runs nothing.
        (0..runs).for_each(|_| unsafe { plan.run(address(self.scratch)) }.unwrap());
        std::mem::take(&mut log.0.lock().unwrap())
    }

    fn run(&self, rig: &Rig) -> Vec<Event> {
        self.run_often(rig, 1)
    }
}

type Rig = (Repeats<AttentionProblem>, Log);

fn rig_after(calls: usize) -> Rig {
    let rig = (Repeats::new(), Log::default());
    (0..calls).for_each(|_| drop(USUAL.run(&rig)));
    rig
}

fn captures(events: impl IntoIterator<Item = Event>) -> usize {
    events.into_iter().filter(|&event| event == Event::Capture).count()
}

#[test]
fn the_eighth_call_is_captured_and_later_ones_replayed() {
    let rig = rig_after(0);
    (0..7).for_each(|_| assert_eq!(USUAL.run(&rig), DIRECT));
    assert_eq!(USUAL.run(&rig), [DIRECT, &[Event::Capture]].concat());
    (0..100).for_each(|_| assert_eq!(USUAL.run(&rig), REPLAYED));
    assert_eq!(Call { stream: 3, ..USUAL }.run(&rig), REPLAYED);
}

#[test]
fn a_graph_serves_no_call_that_differs_in_anything() {
    for other in [
        Call { tokens: 4095, ..USUAL },
        Call { k: USUAL.k + 256, ..USUAL },
        Call { out: USUAL.out + 256, ..USUAL },
        Call { scale: 2.0, ..USUAL },
        Call { scratch: SCRATCH + 256, ..USUAL },
    ] {
        let rig = rig_after(9);
        assert_eq!(other.run(&rig), DIRECT);
        assert_eq!(USUAL.run(&rig), REPLAYED);
    }
}

#[test]
fn a_stream_that_is_being_captured_gets_the_launches_themselves() {
    let rig = rig_after(9);
    let captured = Call { stream: Log::CAPTURED_STREAM, ..USUAL };
    (0..100).for_each(|_| assert_eq!(captured.run(&rig), DIRECT));
}

#[test]
fn a_graph_follows_scratch_memory_that_moves_for_good() {
    let (rig, moved) = (rig_after(9), Call { scratch: 2 * SCRATCH, ..USUAL });
    assert_eq!(captures((0..10).flat_map(|_| moved.run(&rig))), 1);
    assert_eq!(moved.run(&rig), REPLAYED);
}

#[test]
fn captures_that_never_pay_become_rare() {
    let rig = rig_after(0);
    let wandering = |n: usize| Call { scratch: SCRATCH + 256 * n, ..USUAL }.run(&rig);
    assert_eq!(captures((0..1000).flat_map(wandering)), 7);
    assert_eq!(captures(USUAL.run_often(&rig_after(7), 20)), 1);
}

#[test]
fn a_single_launch_is_left_alone() {
    let (rig, short) = (rig_after(0), Call { tokens: 100, ..USUAL });
    (0..20).for_each(|_| assert_eq!(short.run(&rig), [Event::Launch]));
}
