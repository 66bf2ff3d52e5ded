//! What one thread does with its own values.

use chunkwise_cuda::Launch;
use half::{bf16, f16};

use crate::rig::{Params, Rig, assert_same, kernel};

/// Runs a kernel of `values.cu` on each row of `input`.
fn map_rows<I, O>(rig: &Rig, name: &'static str, input: &[I], number: i32) -> Vec<O>
where
    I: bytemuck::Pod,
    O: bytemuck::Pod,
{
    let (rows, out) = (rig.buffer(input), rig.output(input.len()));
    let params = Params::new(&[rows.data, out.data], &[number]);
    rig.launch(&kernel!("values", name), Launch::new(input.len(), 1, 0), params);
    out.read()
}

pub fn conversions_round_to_nearest_even(rig: &Rig) {
    let ties = [1.0 + 2f32.powi(-8), 1.0 + 3.0 * 2f32.powi(-8), 1.0 + 2f32.powi(-11), 65520.0];
    let edges = [0.0, -0.0, 1e-40, 3e-8, 6e-8, 1e-5, 65519.0, f32::MAX, f32::NEG_INFINITY];
    let mut random = fastrand::Rng::with_seed(1);
    let others = (0..200).map(|_| (random.f32() - 0.5) * 2f32.powi(random.i32(-20..20)));
    let input: Vec<f32> = ties.into_iter().chain(edges).chain(others).collect();
    let expected = |&x: &f32| {
        let (bfloat, half) = (bf16::from_f32(x), f16::from_f32(x));
        let bits = [bfloat.to_bits(), half.to_bits()].map(u32::from);
        let pairs = [0xc000_0000 | bits[0], bits[1] << 16 | 0xc000];
        let wide = [bfloat.to_f32(), half.to_f32()].map(f32::to_bits);
        let finite = 0xc000_0000 | u32::from(half.clamp(f16::MIN, f16::MAX).to_bits());
        [bits[0], bits[1], pairs[0], pairs[1], wide[0], wide[1], finite]
    };
    let expected: Vec<_> = input.iter().map(expected).collect();
    assert_same("conversions", &map_rows(rig, "convert", &input, 0), &expected);
    let nan: Vec<[u32; 7]> = map_rows(rig, "convert", &[f32::from_bits(0xff80_0001)], 0);
    assert_eq!(nan[0][..2], [0x7fff; 2]);
    assert_eq!(nan[0][6], 0xc000_7fff);
}

pub fn pairs_are_multiplied_and_added_with_one_rounding(rig: &Rig) {
    let bfloat: fn(f32) -> u16 = |x| bf16::from_f32(x).to_bits();
    for (number, bits, step) in
        [(1, bfloat, 2f32.powi(-7)), (0, |x| f16::from_f32(x).to_bits(), 2f32.powi(-10))]
    {
        let pair = |first, second| u32::from(bits(first)) | u32::from(bits(second)) << 16;
        // The first product is a tie that an addend too small for f32 sums decides. The second
        // cancels all but its lowest bit.
        let tiny = -2f32.powi(-24);
        let input =
            [pair(3.0, 1.0 + step), pair(1.0 + step, 1.0 + step), pair(tiny, -1.0 - 2.0 * step)];
        let actual: Vec<u32> = map_rows(rig, "fma_pairs", &[input], number);
        assert_same("pairs", &actual, &[pair(3.0 + 2.0 * step, step * step)]);
    }
}

pub fn the_larger_magnitudes_of_pairs_ignore_nan(rig: &Rig) {
    let pair = |x: [f32; 2]| bytemuck::cast::<_, u32>(x.map(|x| f16::from_f32(x).to_bits()));
    let cases = [
        [[-3.0, 1.0], [2.0, -0.5], [3.0, 1.0]],
        [[0.0, -6e-8], [f32::NEG_INFINITY, -0.0], [f32::INFINITY, 6e-8]],
        [[f32::NAN, -2.0], [-1.0, f32::NAN], [1.0, 2.0]],
    ];
    let actual: Vec<u32> = map_rows(rig, "max_abs", &cases.map(|x| [pair(x[0]), pair(x[1])]), 0);
    assert_same("pairs", &actual, &cases.map(|x| pair(x[2])));
}

pub fn special_functions_are_close_and_flush_subnormals(rig: &Rig) {
    let input: Vec<f32> = (1..200).map(|i| i as f32 * 0.37).collect();
    for (x, actual) in input.iter().zip(map_rows::<_, [f32; 4]>(rig, "special", &input, 0)) {
        let x = f64::from(*x);
        for (actual, exact) in actual.into_iter().zip([x.exp2(), x.log2(), 1.0 / x, x.powf(-0.5)]) {
            let error = (f64::from(actual) - exact).abs();
            assert!(error <= 5e-7 * exact.abs().max(1.0), "{actual} for {exact}, at {x}");
        }
    }
    let edges = map_rows::<_, [f32; 4]>(rig, "special", &[1e-40f32, -130.0, 3e38], 0);
    assert_eq!(edges[0], [1.0, f32::NEG_INFINITY, f32::INFINITY, f32::INFINITY]);
    assert_eq!((edges[1][0], edges[2][0], edges[2][2]), (0.0, f32::INFINITY, 0.0));
}

pub fn built_ins_treat_edge_values_as_cuda_does(rig: &Rig) {
    let values = [0.0, -0.0, 1e-40, 2.5, -3.5, 5e9, 3e19, f32::NEG_INFINITY, f32::NAN];
    let mut input: Vec<_> = values.iter().flat_map(|&x| values.map(|y| [x, y])).collect();
    // Which NaN two NaNs give is left open.
    input.pop();
    let expected = |&[x, y]: &[f32; 2]| {
        let (a, b) = (x.to_bits(), y.to_bits());
        let numbers = || [x, y].into_iter().filter(|x| !x.is_nan());
        let larger = numbers().max_by(f32::total_cmp).unwrap().to_bits();
        let (joined, swapped) =
            (u64::from(a) << 32 | u64::from(b), u64::from(b) << 32 | u64::from(a));
        [
            larger.into(),
            numbers().min_by(f32::total_cmp).unwrap().to_bits().into(),
            if numbers().count() == 2 { larger.into() } else { 0x7fff_ffff },
            if x.is_nan() { 1 << 63 } else { x as u64 },
            (joined as f32).to_bits().into(),
            ((u128::from(joined) * u128::from(swapped)) >> 64) as u64,
            if a == 0 { 0 } else { u64::from(a.trailing_zeros()) + 1 },
            a.count_ones().into(),
        ]
    };
    let expected: Vec<[u64; 8]> = input.iter().map(expected).collect();
    assert_same("built-ins", &map_rows(rig, "built_ins", &input, 0), &expected);
}
