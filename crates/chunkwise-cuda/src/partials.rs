//! The last step of a weight's gradient: adding up partial sums, in a fixed order.

use chunkwise_core::{Result, Strided};

use crate::params::TensorParam;
use crate::{Cuda, Kernel, Launch};

const MAX_WARPS: usize = 32;

#[repr(C)]
struct Params {
    partials: *const f32,
    count: i64,
    planes: i64,
    columns: i64,
    leading: TensorParam<2>,
    last: TensorParam<1>,
}

pub(crate) fn kernel() -> Kernel {
    Kernel::new::<Params>("sum_partials", "partials/sum.cu").int("kMaxWarps", MAX_WARPS)
}

/// Partial sums `[count, planes, columns]` of f32 in scratch memory, and where their totals go.
#[derive(Clone, Copy)]
pub(crate) struct Partials {
    pub count: usize,
    pub planes: usize,
    pub columns: usize,
    /// `[columns, planes - 1]`, for all planes but the last.
    pub leading: Option<Strided>,
    /// `[columns]`, for the last plane.
    pub last: Option<Strided>,
}

impl Partials {
    /// `count` partial sums that are each shaped like `total`, which has one or two axes.
    pub fn of(count: usize, total: Option<Strided>) -> Result<Self> {
        let (planes, columns, leading, last) = match total.filter(|x| !x.is_empty()) {
            Some(rows) if rows.shape().len() == 2 => {
                let (planes, columns) = (rows.shape()[0], rows.shape()[1]);
                let last = rows.narrow(0, planes - 1, 1)?.transpose(0, 1)?;
                (planes, columns, Some(rows.transpose(0, 1)?), Some(last))
            }
            row => (1, row.map_or(0, |row| row.len()), None, row),
        };
        Ok(Self { count, planes, columns, leading, last })
    }

    fn are_wanted(&self) -> bool {
        self.leading.is_some() || self.last.is_some()
    }

    pub fn scratch_bytes(&self) -> usize {
        let one = (self.planes * size_of::<f32>()).saturating_mul(self.columns);
        if self.are_wanted() { one.saturating_mul(self.count) } else { 0 }
    }

    /// Where partial sum `index` goes, or null if no total is wanted.
    pub fn at(&self, scratch: *mut u8, index: usize) -> *mut f32 {
        let address = scratch.cast::<f32>().wrapping_add(index * self.planes * self.columns);
        if self.are_wanted() { address } else { std::ptr::null_mut() }
    }

    /// Queues the adding.
    ///
    /// # Safety
    /// The stream's earlier work fills `scratch`, and the totals are writable and of those shapes.
    pub unsafe fn sum(&self, cuda: &Cuda<'_>, scratch: *mut u8) -> Result<()> {
        if !self.are_wanted() {
            return Ok(());
        }
        let params = Params {
            partials: scratch.cast(),
            count: self.count as i64,
            planes: self.planes as i64,
            columns: self.columns as i64,
            leading: TensorParam::new(&self.leading),
            last: TensorParam::new(&self.last),
        };
        let threads = 32 * (self.count / 8).clamp(1, MAX_WARPS) as u32;
        let shared_bytes = (MAX_WARPS * 32 * size_of::<f32>()) as u32;
        let launch = Launch::new(self.planes * self.columns.div_ceil(32), threads, shared_bytes);
        // SAFETY: the caller's contract.
        unsafe { cuda.launch(&kernel(), &launch.early(cuda.gpu.facts()), &params) }
    }
}
