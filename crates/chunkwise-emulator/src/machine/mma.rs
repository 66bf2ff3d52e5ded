//! `mma.sync`, `ldmatrix`, `stmatrix` and `movmatrix`.
//!
//! Of an 8 x 8 matrix, lane `l` holds the pair at row `l / 4`, columns `2 (l % 4)` and the next. So
//! the lanes' registers, one after another, are the matrix row by row.

use std::array::from_fn;

use bytemuck::cast;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::clock::{Kind, Stamp};
use super::outcome::{Outcome, ensure};
use super::spaces::Place;
use super::state::{ALL_LANES, Arrivals, Cluster, Collective};

type Matrix = [[u16; 8]; 8];

#[repr(C)]
struct Mma {
    d: [f32; 4],
    a: [u32; 4],
    b: [u32; 2],
    is_bf16: bool,
}

#[repr(C)]
struct Matrices {
    row: usize,
    m: [u32; 4],
    transposed: bool,
}

/// The matrix of which each lane holds `register(lane)`.
fn matrix(register: impl Fn(usize) -> u32) -> Matrix {
    cast::<[u32; 32], _>(from_fn(register))
}

fn transpose(matrix: Matrix) -> Matrix {
    from_fn(|row| from_fn(|column| matrix[column][row]))
}

/// Eight values of bf16 (`is_bf16`) or f16.
#[inline]
pub fn widen(bits: [u16; 8], is_bf16: bool) -> [f32; 8] {
    if is_bf16 {
        return bits.map(|x| f32::from_bits(u32::from(x) << 16));
    }
    let mut values = [0.0; 8];
    cast::<_, [f16; 8]>(bits).convert_to_f32_slice(&mut values);
    values
}

/// The 16 x 16 left operand of which each lane holds `registers(lane)`.
pub fn left_operand(registers: impl Fn(usize) -> [u32; 4], is_bf16: bool) -> [[f32; 16]; 16] {
    let parts: [Matrix; 4] = from_fn(|part| matrix(|lane| registers(lane)[part]));
    from_fn(|row| cast([0, 2].map(|side| widen(parts[side + row / 8][row % 8], is_bf16))))
}

/// `d += a b`, for 8 columns.
#[inline]
pub fn multiply(d: &mut [[f32; 8]; 16], a: &[[f32; 16]; 16], b: &[[f32; 8]; 16]) {
    for (d, a) in d.iter_mut().zip(a) {
        let mut sums = *d;
        for (a, b) in a.iter().zip(b) {
            sums = from_fn(|column| sums[column] + a * b[column]);
        }
        *d = sums;
    }
}

/// The row and column, in 16 x 8 sums, of a lane's `index`th of four.
pub fn position(lane: usize, index: usize) -> (usize, usize) {
    (lane / 4 + index / 2 * 8, lane % 4 * 2 + index % 2)
}

impl Cluster {
    pub fn mma(&mut self, operands: usize) -> Outcome {
        static MMA: Collective =
            Collective { name: "mma", whole_warp: true, execute: Cluster::execute_mma };
        self.gather(&MMA, ALL_LANES, operands, [0; 3])
    }

    fn execute_mma(&mut self, _: Arrivals) -> Outcome {
        // SAFETY: every lane passed an `Mma`.
        let lanes: [&mut Mma; 32] = from_fn(|lane| unsafe { self.operands(lane) });
        let is_bf16 = lanes[0].is_bf16;
        let halves = [0, 1].map(|half| transpose(matrix(|lane| lanes[lane].b[half])));
        let b = from_fn(|row| widen(halves[row / 8][row % 8], is_bf16));
        let mut d = [[0.0; 8]; 16];
        multiply(&mut d, &left_operand(|lane| lanes[lane].a, is_bf16), &b);
        for (lane, operands) in lanes.into_iter().enumerate() {
            for (index, sum) in operands.d.iter_mut().enumerate() {
                let (row, column) = position(lane, index);
                *sum += d[row][column];
            }
        }
        Ok(())
    }

    pub fn mma_tf32(&mut self, operands: usize) -> Outcome {
        static MMA: Collective =
            Collective { name: "mma_tf32", whole_warp: true, execute: Cluster::execute_mma_tf32 };
        self.gather(&MMA, ALL_LANES, operands, [0; 3])
    }

    /// Lane `l` holds column `l % 4` of `a` and that row of `b`, and the fourth after it.
    fn execute_mma_tf32(&mut self, _: Arrivals) -> Outcome {
        // SAFETY: every lane passed an `Mma`.
        let lanes: [&mut Mma; 32] = from_fn(|lane| unsafe { self.operands(lane) });
        let mut registers = lanes.iter().flat_map(|lane| lane.a.iter().chain(&lane.b));
        ensure!(registers.all(|bits| bits & 0x1fff == 0), "an operand of mma_tf32 is not rounded");
        let a: [[f32; 8]; 16] = from_fn(|row| {
            from_fn(|k| f32::from_bits(lanes[row % 8 * 4 + k % 4].a[row / 8 + k / 4 * 2]))
        });
        let b: [[f32; 8]; 8] =
            from_fn(|column| from_fn(|k| f32::from_bits(lanes[4 * column + k % 4].b[k / 4])));
        for (lane, operands) in lanes.into_iter().enumerate() {
            for (index, sum) in operands.d.iter_mut().enumerate() {
                let (row, column) = position(lane, index);
                *sum += a[row].iter().zip(&b[column]).map(|(a, b)| a * b).sum::<f32>();
            }
        }
        Ok(())
    }

    pub fn load_matrices(&mut self, operands: usize) -> Outcome {
        static LOAD: Collective =
            Collective { name: "ldmatrix", whole_warp: true, execute: Cluster::execute_load };
        self.gather(&LOAD, ALL_LANES, operands, [0; 3])
    }

    fn execute_load(&mut self, _: Arrivals) -> Outcome {
        // SAFETY: every lane passed a `Matrices`.
        let mut lanes: [&mut Matrices; 32] = from_fn(|lane| unsafe { self.operands(lane) });
        let read = self.stamp(Kind::Read).by_whole_warp();
        for part in 0..4 {
            let mut rows = Matrix::default();
            for (row, lane) in rows.iter_mut().zip(8 * part..) {
                let place = self.touch_row(lane, lanes[lane].row, read)?;
                *row = bytemuck::pod_read_unaligned(self.shared(place, 16));
            }
            let pairs: [u32; 32] = cast(if lanes[0].transposed { transpose(rows) } else { rows });
            lanes.iter_mut().zip(pairs).for_each(|(lane, pair)| lane.m[part] = pair);
        }
        Ok(())
    }

    pub fn store_matrices(&mut self, operands: usize) -> Outcome {
        static STORE: Collective =
            Collective { name: "stmatrix", whole_warp: true, execute: Cluster::execute_store };
        self.gather(&STORE, ALL_LANES, operands, [0; 3])
    }

    fn execute_store(&mut self, _: Arrivals) -> Outcome {
        // SAFETY: every lane passed a `Matrices`.
        let lanes: [&mut Matrices; 32] = from_fn(|lane| unsafe { self.operands(lane) });
        let write = self.stamp(Kind::Write).by_whole_warp();
        for part in 0..4 {
            let rows = matrix(|lane| lanes[lane].m[part]);
            let rows = if lanes[0].transposed { transpose(rows) } else { rows };
            for (row, lane) in rows.iter().zip(8 * part..) {
                let place = self.touch_row(lane, lanes[lane].row, write)?;
                self.shared(place, 16).copy_from_slice(bytemuck::bytes_of(row));
            }
        }
        Ok(())
    }

    /// Checks the row that `lane` names. A fault is reported as that lane's.
    fn touch_row(&mut self, lane: usize, row: usize, access: Stamp) -> Outcome<Place> {
        let place = self.check_shared(row, 16, 16);
        let touched = place.and_then(|place| self.touch(place, 16, access).map(|()| place));
        touched.inspect_err(|_| self.caller.lane = lane)
    }

    pub fn transpose_matrix(&mut self, operands: usize) -> Outcome {
        static TRANSPOSE: Collective = Collective {
            name: "movmatrix",
            whole_warp: true,
            execute: |cluster, _| {
                // SAFETY: every lane passed its register.
                let lanes: [&mut u32; 32] = from_fn(|lane| unsafe { cluster.operands(lane) });
                let pairs: [u32; 32] = cast(transpose(matrix(|lane| *lanes[lane])));
                lanes.into_iter().zip(pairs).for_each(|(lane, pair)| *lane = pair);
                Ok(())
            },
        };
        self.gather(&TRANSPOSE, ALL_LANES, operands, [0; 3])
    }
}
