//! `wgmma`, a warp's 16 rows at a time.
//!
//! The operands are read at once, since `race` reports any write to them until the warp has waited.
//! The sums are held back until that wait, and meanwhile the accumulators hold a NaN of their own.

use std::array::from_fn;
use std::slice;

use super::clock::{Agent, Kind, Stamp};
use super::mma::{left_operand, multiply, position, widen};
use super::outcome::{Outcome, ensure};
use super::spaces::{Place, SHARED_START};
use super::state::{ALL_LANES, Arrivals, Cluster, Collective};
use super::units::Product;
use crate::tensor_map::swizzled;

const PENDING: f32 = f32::from_bits(0x7fc0_beef);

/// One lane's operands.
#[repr(C)]
struct Wgmma {
    d: *mut f32,
    a_registers: *const [u32; 4],
    a: u64,
    b: u64,
    count: u32,
    is_bf16: bool,
    a_outer: bool,
    b_outer: bool,
    accumulate: bool,
}

impl Product {
    /// Calls `visit` with each accumulator and its sum.
    ///
    /// # Safety
    /// The warp's lanes are paused, and their accumulators are still in scope.
    unsafe fn each(&mut self, mut visit: impl FnMut(&mut f32, &mut f32)) {
        for (lane, &registers) in self.accumulators.iter().enumerate() {
            // SAFETY: the caller's contract. A lane has four registers for each 8 columns.
            let registers = unsafe { slice::from_raw_parts_mut(registers, 4 * self.sums.len()) };
            for (registers, sums) in registers.chunks_exact_mut(4).zip(&mut self.sums) {
                for (index, register) in registers.iter_mut().enumerate() {
                    let (row, column) = position(lane, index);
                    visit(register, &mut sums[row][column]);
                }
            }
        }
    }
}

/// An operand in shared memory, as a grid of 8 x 8 matrices whose rows are 16 bytes.
struct Descriptor {
    start: usize,
    leading_bytes: usize,
    stride_bytes: usize,
    row_bytes: usize,
    /// Whether a row runs along the axis that is not summed.
    outer: bool,
}

impl Descriptor {
    fn new(bits: u64, outer: bool) -> Outcome<Self> {
        ensure!(bits >> 49 & 7 == 0, "a descriptor's base offset is not emulated");
        let field = |shift: u32| (bits >> shift & 0x3fff) as usize * 16;
        let row_bytes = [16, 128, 64, 32][(bits >> 62) as usize];
        Ok(Self {
            start: field(0),
            leading_bytes: field(16),
            stride_bytes: field(32),
            row_bytes,
            outer,
        })
    }

    /// The address of a row of the matrix at `group` along the free axis and `half` along the other.
    fn address(&self, group: usize, half: usize, row: usize) -> usize {
        let Self { start, leading_bytes, stride_bytes, row_bytes, outer } = *self;
        let side_by_side = row_bytes / 16;
        let matrix = match (side_by_side, outer) {
            (1, _) => group * stride_bytes + half * leading_bytes,
            (_, false) => group * stride_bytes + half * 16,
            (_, true) => {
                let subtile = group >> side_by_side.ilog2();
                subtile * leading_bytes + (group & (side_by_side - 1)) * 16 + half * stride_bytes
            }
        };
        swizzled(start + matrix + row * row_bytes, row_bytes)
    }
}

impl Cluster {
    pub fn wgmma(&mut self, operands: usize) -> Outcome {
        static WGMMA: Collective =
            Collective { name: "wgmma", whole_warp: true, execute: Cluster::issue_product };
        self.gather(&WGMMA, ALL_LANES, operands, [0; 3])
    }

    /// Reads 8 rows or columns of an operand along M or N, each with its 16 values along K.
    fn read_group(
        &mut self,
        operand: &Descriptor,
        group: usize,
        is_bf16: bool,
        read: Stamp,
    ) -> Outcome<[[f32; 8]; 16]> {
        let (rank, len) = (self.rank(), self.block().shared.len());
        let mut rows = [[0.0; 8]; 16];
        for (index, row) in rows.iter_mut().enumerate() {
            let address = operand.address(group, index / 8, index % 8);
            let offset = address.wrapping_sub(SHARED_START);
            ensure!(
                offset < len && offset + 16 <= len,
                "stray read by wgmma at byte {} of the launch's {len} bytes of shared memory",
                offset as isize
            );
            let place = Place { rank, offset };
            self.touch(place, 16, read)?;
            *row = widen(bytemuck::pod_read_unaligned(self.shared(place, 16)), is_bf16);
        }
        Ok(if operand.outer { rows } else { from_fn(|k| from_fn(|i| rows[k / 8 * 8 + i][k % 8])) })
    }

    fn issue_product(&mut self, _: Arrivals) -> Outcome {
        // SAFETY: every lane passed a `Wgmma`.
        let lanes: [&Wgmma; 32] = from_fn(|lane| unsafe { &*self.operands(lane) });
        let Wgmma { a_registers, a, b, count, is_bf16, a_outer, b_outer, accumulate, .. } =
            *lanes[0];
        let agree =
            lanes.iter().all(|x| (x.a, x.b, x.count, x.accumulate) == (a, b, count, accumulate));
        ensure!(agree, "lanes disagree on the descriptors or the shape of a wgmma");
        let warp = self.warp_in_block(self.caller.warp);
        ensure!(warp / 4 < self.block().warps.len() / 4, "wgmma needs a whole warpgroup");

        self.warp().products_issued += 1;
        let mut read = self.stamp(Kind::WgmmaRead).by_whole_warp();
        (read.agent, read.time) = (Agent::products(self.caller.warp), self.warp().products_issued);
        let left = if a_registers.is_null() {
            let operand = Descriptor::new(a, a_outer)?;
            let top = self.read_group(&operand, warp % 4 * 2, is_bf16, read)?;
            let halves = [top, self.read_group(&operand, warp % 4 * 2 + 1, is_bf16, read)?];
            from_fn(|row| from_fn(|k| halves[row / 8][k][row % 8]))
        } else {
            // SAFETY: the lanes are paused in the call that they passed these arrays to.
            left_operand(|lane| unsafe { *lanes[lane].a_registers }, is_bf16)
        };

        let mut product = self.take_accumulators(lanes.map(|lane| lane.d), count as usize, read)?;
        let right = Descriptor::new(b, b_outer)?;
        for (group, sums) in product.sums.iter_mut().enumerate() {
            if !accumulate {
                *sums = Default::default();
            }
            multiply(sums, &left, &self.read_group(&right, group, is_bf16, read)?);
        }
        self.warp().products.push(product);
        Ok(())
    }

    /// A product that starts from the accumulators' values, or from the product in flight on them.
    fn take_accumulators(
        &mut self,
        accumulators: [*mut f32; 32],
        count: usize,
        read: Stamp,
    ) -> Outcome<Product> {
        let start = accumulators[0];
        for (_, earlier) in &mut self.warp().products.items {
            let (other, other_count) = (earlier.accumulators[0], 4 * earlier.sums.len());
            if (other, other_count) == (start, count) {
                return Ok(Product { accumulators, sums: std::mem::take(&mut earlier.sums), read });
            }
            let apart =
                other.wrapping_add(other_count) <= start || start.wrapping_add(count) <= other;
            ensure!(
                other_count == 0 || apart,
                "products of two shapes share accumulators in flight"
            );
        }
        let mut product = Product { accumulators, sums: vec![Default::default(); count / 4], read };
        // SAFETY: the lanes are paused in the call that they passed the accumulators to.
        unsafe { product.each(|register, sum| *sum = std::mem::replace(register, PENDING)) };
        Ok(product)
    }

    pub fn wgmma_commit(&mut self) -> Outcome {
        static COMMIT: Collective = Collective {
            name: "wgmma_commit",
            whole_warp: true,
            execute: |cluster, _| {
                cluster.warp().products.commit();
                Ok(())
            },
        };
        self.gather(&COMMIT, ALL_LANES, 0, [0; 3])
    }

    pub fn wgmma_wait(&mut self, pending: u32) -> Outcome {
        static WAIT: Collective =
            Collective { name: "wgmma_wait", whole_warp: true, execute: Cluster::retire_products };
        self.gather(&WAIT, ALL_LANES, 0, [pending, 0, 0])
    }

    fn retire_products(&mut self, arrived: Arrivals) -> Outcome {
        while let Some(mut product) = self.warp().products.pop(arrived.uniform[0]) {
            let mut untouched = true;
            // SAFETY: the lanes are paused. Accumulators that have left their scope are still on the
            // lane's stack, and are written only as long as nothing else has used that place.
            unsafe {
                product.each(|register, sum| {
                    untouched &= register.to_bits() == PENDING.to_bits();
                    if untouched {
                        *register = *sum;
                    }
                });
            }
            ensure!(
                untouched,
                "accumulators were written in flight\n  of the wgmma by {}\n  found at the wait",
                self.describe(product.read.caller())
            );
            self.warp().clock.set(product.read.agent, product.read.time);
        }
        Ok(())
    }
}
