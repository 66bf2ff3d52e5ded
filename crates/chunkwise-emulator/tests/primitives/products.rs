//! Tensor-core products. Operands are small integers, so every sum is exact.

use chunkwise_core::DType;
use chunkwise_cuda::Launch;
use half::{bf16, f16};

use crate::rig::{Params, Rig, assert_same, kernel};

fn integers(len: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| random.i8(-9..10).into()).collect()
}

fn narrow(values: &[f32], dtype: DType) -> Vec<u16> {
    let bits = |&x: &f32| match dtype {
        DType::BF16 => bf16::from_f32(x).to_bits(),
        _ => f16::from_f32(x).to_bits(),
    };
    values.iter().map(bits).collect()
}

/// The product of two matrices stored by rows, summed over `inner`.
fn product(a: &[f32], b: &[f32], inner: usize) -> Vec<f32> {
    let columns = b.len() / inner;
    let sum = |row: &[f32], j| row.iter().zip(b.chunks(columns)).map(|(a, b)| a * b[j]).sum();
    a.chunks(inner).flat_map(|row| (0..columns).map(move |j| sum(row, j))).collect()
}

pub fn mma_multiplies_loaded_matrices(rig: &Rig) {
    let [a, b, c] = [1, 2, 3].map(|seed| integers(256, seed));
    let expected: Vec<f32> = product(&a, &b, 16).iter().zip(&c).map(|(ab, c)| ab + c).collect();
    for dtype in [DType::BF16, DType::F16] {
        let ([a, b], out) = ([&a, &b].map(|x| rig.buffer(&narrow(x, dtype))), rig.buffer(&c));
        let params = Params::new(&[a.data, b.data, out.data], &[]);
        rig.launch(&kernel!("mma", "product").alias("T", dtype), Launch::new(1, 32, 1024), params);
        assert_same(&dtype.to_string(), &out.read(), &expected);
    }
}

pub fn mma_multiplies_operands_rounded_to_tf32(rig: &Rig) {
    let [a, b, c] = [(128, 1), (64, 2), (128, 3)].map(|(len, seed)| integers(len, seed));
    let expected: Vec<f32> = product(&a, &b, 8).iter().zip(&c).map(|(ab, c)| ab + c).collect();
    // Each operand is a little above or below its integer, which rounding to nearest restores.
    let [a, b] = [(a, 1.0001), (b, 0.9999)]
        .map(|(values, factor)| rig.buffer(&Vec::from_iter(values.iter().map(|x| x * factor))));
    let (out, kernel) = (rig.buffer(&c), kernel!("mma", "product_tf32").alias("T", DType::BF16));
    rig.launch(&kernel, Launch::new(1, 32, 0), Params::new(&[a.data, b.data, out.data], &[]));
    assert_same("sums", &out.read(), &expected);
}

pub fn matrices_are_stored_and_transposed(rig: &Rig) {
    let (a, out) = (rig.buffer(&(0..256).collect::<Vec<u16>>()), rig.output::<u16>(512));
    let kernel = kernel!("mma", "transpose").alias("T", DType::BF16);
    rig.launch(&kernel, Launch::new(1, 32, 1024), Params::new(&[a.data, a.data, out.data], &[]));
    let source = |i: u16, j: u16| 16 * (i / 8 * 8 + j % 8) + j / 8 * 8 + i % 8;
    let expected: Vec<u16> = (0..512).map(|index| source(index / 16 % 16, index % 16)).collect();
    assert_same("matrices", &out.read(), &expected);
}

/// Whether the left operand is in registers, and whether each operand's major is the outer one.
const FORMS: [[bool; 3]; 6] = [
    [false, false, false],
    [true, false, true],
    [false, true, true],
    [true, false, false],
    [false, true, false],
    [false, false, true],
];

pub fn wgmma_multiplies_swizzled_tiles_in_every_form(rig: &Rig) {
    let check = |n: usize, dtype: DType, [registers, outer_a, outer_b]: [bool; 3]| {
        let (a, b) = (integers(128 * 128, 4), integers(128 * n, 5));
        let expected = product(&a, &b, 128);
        let [a, b] = [a, b].map(|x| rig.buffer(&narrow(&x, dtype)));
        let out = rig.output::<f32>(128 * n);
        let kernel = kernel!("wgmma", "tiles").alias("T", dtype).int("kN", n);
        let kernel =
            kernel.flag("kRegisters", registers).flag("kOuterA", outer_a).flag("kOuterB", outer_b);
        let launch = Launch::new(1, 256, 256 * (256 + n + n.next_multiple_of(64)) as u32);
        rig.launch(&kernel, launch, Params::new(&[a.data, b.data, out.data], &[]));
        assert_same(&kernel.to_string(), &out.read(), &expected);
    };
    // Every form at a width of two subtiles, and every other width with each home of the left operand.
    let widths = [64, 160, 256, 16, 32].into_iter().flat_map(|n| [n, n]);
    let others = widths.zip(FORMS[..4].iter().cycle().skip(2));
    let variants = FORMS.iter().map(|form| (128, form)).chain(others);
    std::thread::scope(|scope| {
        for (index, (n, &form)) in variants.enumerate() {
            scope.spawn(move || {
                check(n, if index % 3 == 1 { DType::F16 } else { DType::BF16 }, form)
            });
        }
    });
}

pub fn wgmma_follows_descriptors_of_every_swizzle(rig: &Rig) {
    let x = integers(64 * 16, 6);
    let transposed: Vec<f32> = (0..16 * 64).map(|i| x[i % 64 * 16 + i / 64]).collect();
    let sums = product(&x, &transposed, 16);
    let held = |(warp, lane, i): (usize, usize, usize)| {
        1.0 + sums[(16 * warp + lane / 4 + i / 2 % 2 * 8) * 64 + i / 4 * 8 + lane % 4 * 2 + i % 2]
    };
    let once: Vec<f32> = (0..4096).map(|i| held((i / 1024, i / 32 % 32, i % 32))).collect();
    let expected = [once.clone(), once.iter().map(|sum| 2.0 * sum).collect()].concat();
    let kernel = kernel!("descriptors", "described");
    // The descriptor's code for each length of a swizzled row, in elements.
    for (code, width) in [(0, 8), (3, 16), (2, 32), (1, 64)] {
        for outer in [false, true] {
            // Elements between groups of eight rows, and between the subtiles that a long row needs.
            let (group, subtile) = if outer { (512, 1024) } else { (1024, 512) };
            let mut image = vec![f32::NAN; 8192];
            for (index, &value) in x.iter().enumerate() {
                let (row, column) =
                    if outer { (index % 16, index / 16) } else { (index / 16, index % 16) };
                let vector = (column % width / 8) ^ (row % 8 * width / 64);
                let start = row / 8 * group + column / width * subtile + row % 8 * width;
                image[start + 8 * vector + column % 8] = value;
            }
            let (leading, stride) =
                if outer && code == 0 { (group, subtile) } else { (subtile, group) };
            let numbers = [(leading / 8) << 16, code << 30 | (stride / 8), outer.into()];
            let (image, out) = (rig.buffer(&narrow(&image, DType::BF16)), rig.output::<f32>(8192));
            let params = Params::new(&[image.data, out.data], &numbers.map(|x| x as i32));
            rig.launch(&kernel, Launch::new(1, 128, 16384), params);
            assert_same(&format!("rows of {width}, outer: {outer}"), &out.read(), &expected);
        }
    }
}
