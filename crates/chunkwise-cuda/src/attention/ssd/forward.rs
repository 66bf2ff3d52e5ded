//! The forward pass: one scan.

use chunkwise_core::attention::AttentionProblem;
use chunkwise_core::{Plan, Report, Result, ScratchLayout};

use super::scan::{NAME, Purpose, Scan};
use crate::Cuda;
use crate::attention::lengths::Lengths;
use crate::attention::params::ProblemParam;
use crate::attention::rows::is_mappable;
use crate::copy::Source;

pub(in crate::attention) struct Forward<'g> {
    cuda: Cuda<'g>,
    scan: Scan,
    lengths: Lengths,
    /// q, k and v.
    sources: [Source; 3],
    scratch: ScratchLayout,
}

impl<'g> Forward<'g> {
    /// For a problem that the scan [takes](super::takes).
    pub fn new(cuda: Cuda<'g>, problem: &AttentionProblem, lengths: Lengths) -> Self {
        let (inputs, mut scratch) = (&problem.inputs, ScratchLayout::default());
        let sources =
            [inputs.q, inputs.k, inputs.v].map(|x| Source::new(x, is_mappable(&x), &mut scratch));
        let scan = Scan::new(Purpose::Outputs, inputs, cuda.gpu.facts());
        Self { cuda, scan, lengths, sources, scratch }
    }
}

impl Plan<AttentionProblem> for Forward<'_> {
    fn report(&self) -> Report {
        let mut report = Report::new(NAME, true);
        let named = ["q", "k", "v"].into_iter().zip(&self.sources);
        report.copied.extend(named.filter(|x| x.1.is_copied()).map(|x| x.0));
        report
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes()
    }

    unsafe fn run(&self, problem: &AttentionProblem, scratch: *mut u8) -> Result<()> {
        let (mut inputs, out) = (problem.inputs, Some(&problem.out));
        // SAFETY: the caller's contract, and what TMA cannot read is copied first.
        unsafe {
            for (tensor, source) in
                [&mut inputs.q, &mut inputs.k, &mut inputs.v].into_iter().zip(&self.sources)
            {
                *tensor = source.get(&self.cuda, tensor, scratch)?;
            }
            let param = ProblemParam::new(&self.cuda, &inputs, out).only(self.lengths);
            self.scan.launch(&self.cuda, param, &inputs, out, std::ptr::null_mut())
        }
    }
}
