//! Wide accesses, `cp.async` and TMA.

use chunkwise_cuda::{Launch, Swizzle};

use crate::rig::{Params, Rig, assert_same, kernel};

pub fn wide_stores_are_made_only_where_wanted(rig: &Rig) {
    let out = rig.output::<u32>(64);
    rig.launch(
        &kernel!("copies", "wide_stores"),
        Launch::new(1, 8, 0),
        Params::new(&[out.data], &[]),
    );
    let is_stored = |i: u32| (i / 8) & [1, 1, 1, 1, 2, 2, 4, 0][i as usize % 8] != 0;
    let expected: Vec<u32> = (0..64).map(|i| if is_stored(i) { i % 8 } else { u32::MAX }).collect();
    assert_same("words", &out.read(), &expected);
}

pub fn wide_loads_keep_their_words_in_order(rig: &Rig) {
    let (input, out) = (rig.buffer(&Vec::from_iter(0..12u32)), rig.output::<u32>(12));
    let params = Params::new(&[input.data, out.data], &[]);
    rig.launch(&kernel!("copies", "wide_loads"), Launch::new(1, 3, 0), params);
    assert_same("words", &out.read(), &[8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3]);
}

pub fn cp_async_copies_and_fills_with_zeros(rig: &Rig) {
    let values: Vec<u8> = (0..2048).map(|i| (i % 251 + 1) as u8).collect();
    let (input, out) = (rig.buffer(&values), rig.output::<u8>(2048));
    let params = Params::new(&[input.data, out.data], &[]);
    rig.launch(&kernel!("copies", "thread_copies"), Launch::new(1, 64, 2048), params);
    let is_read = |i: usize| i % 32 < i / 32 % 17 || i % 32 >= 16;
    let expected: Vec<u8> = (0..2048).map(|i| if is_read(i) { values[i] } else { 0 }).collect();
    assert_same("bytes", &out.read(), &expected);
}

pub fn runs_of_bytes_are_loaded_sent_and_stored(rig: &Rig) {
    let (input, out) = (rig.buffer(&Vec::from_iter(0..256u32)), rig.output::<u32>(256));
    let launch = Launch { cluster: 2, ..Launch::new(2, 32, 1568) };
    rig.launch(&kernel!("copies", "relay"), launch, Params::new(&[input.data, out.data], &[]));
    // The second half of each block's words has come back from the other block.
    let vector = |i: u32| (63 - i / 4) ^ (i / 64 % 2 * 32);
    let expected: Vec<u32> = (0..256).map(|i| vector(i) * 4 + i % 4).collect();
    assert_same("words", &out.read(), &expected);
}

/// A tensor with gaps after its rows and planes. Its rows end inside a 16-byte vector.
const SIZES: [i32; 3] = [100, 13, 3];
const STRIDES: [usize; 3] = [1, 104, 1400];
const LEN: usize = 3 * 1400;

/// Each swizzle with the width of its boxes, which have 10 rows and 2 planes.
const BOXES: [(Swizzle, usize); 2] = [(Swizzle::None, 24), (Swizzle::Bytes128, 64)];

/// For each element of a box's image in shared memory, its index in a tensor of these `sizes`.
fn sources(swizzle: Swizzle, width: usize, at: [i32; 3], sizes: [i32; 3]) -> Vec<Option<usize>> {
    let mut image = vec![None; width * 20];
    for (row, column) in (0..20).flat_map(|row| (0..width).map(move |column| (row, column))) {
        // The box starts two lines of 128 bytes into the pattern.
        let vector = match swizzle {
            Swizzle::None => column / 8,
            Swizzle::Bytes128 => (column / 8) ^ ((row + 2) % 8),
        };
        let index = [at[0] + column as i32, at[1] + row as i32 % 10, at[2] + row as i32 / 10];
        let inside = (0..3).all(|axis| (0..sizes[axis]).contains(&index[axis]));
        image[row * width + 8 * vector + column % 8] =
            inside.then(|| (0..3).map(|axis| index[axis] as usize * STRIDES[axis]).sum());
    }
    image
}

fn move_box(
    rig: &Rig,
    name: &'static str,
    data: [*mut u8; 2],
    shape: (Swizzle, usize),
    at: [i32; 3],
) {
    let ([tensor, image], (swizzle, width)) = (data, shape);
    let axes = [0, 1, 2].map(|axis| [SIZES[axis] as usize, STRIDES[axis], [width, 10, 2][axis]]);
    let params = Params {
        map: rig.map(tensor, &axes, swizzle).unwrap(),
        ..Params::new(&[image], &[at[0], at[1], at[2], 20 * width as i32])
    };
    rig.launch(&kernel!("copies", name), Launch::new(1, 64, 4360), params);
}

pub fn tma_loads_swizzle_and_fill_with_zeros(rig: &Rig) {
    let tensor = rig.buffer(&(1..=LEN as u16).collect::<Vec<_>>());
    for (swizzle, width) in BOXES {
        for at in [[8, 1, 1], [80, 7, 2], [-8, -3, -1], [0, 13, 0]] {
            let image = rig.output::<u16>(20 * width);
            move_box(rig, "box_load", [tensor.data, image.data], (swizzle, width), at);
            let value = |source: Option<usize>| source.map_or(0, |index| index as u16 + 1);
            let expected: Vec<_> =
                sources(swizzle, width, at, SIZES).into_iter().map(value).collect();
            assert_same(&format!("{swizzle:?} at {at:?}"), &image.read(), &expected);
        }
    }
}

pub fn tma_stores_undo_the_swizzle_and_clip(rig: &Rig) {
    // A row's last 16 bytes are written whole, though the tensor ends inside them.
    let written = [104, SIZES[1], SIZES[2]];
    for at in [[8, 1, 1], [0, 7, 2], [0, 13, 0], [80, 7, 2]] {
        for (swizzle, width) in BOXES {
            let image = rig.buffer(&(0..20 * width as u16).collect::<Vec<_>>());
            let (tensor, mut expected) = (rig.output::<u16>(LEN), vec![u16::MAX; LEN]);
            move_box(rig, "box_store", [tensor.data, image.data], (swizzle, width), at);
            for (value, target) in sources(swizzle, width, at, written).into_iter().enumerate() {
                target.into_iter().for_each(|index| expected[index] = value as u16);
            }
            assert_same(&format!("{swizzle:?} at {at:?}"), &tensor.read(), &expected);
        }
    }
}

pub fn bad_tensor_maps_are_refused(rig: &Rig) {
    let tensor = rig.output::<u16>(1024);
    let accepts = |offset, axes: [[usize; 3]; 2], swizzle| {
        rig.map(tensor.data.wrapping_add(offset), &axes, swizzle).is_ok()
    };
    let (columns, rows) = ([128, 1, 64], [4, 128, 4]);
    assert!(accepts(16, [columns, rows], Swizzle::Bytes128));
    assert!(accepts(0, [[8, 1, 64], [1 << 32, 0, 256]], Swizzle::None));
    assert!(!accepts(8, [columns, rows], Swizzle::None));
    assert!(!accepts(0, [[128, 1, 128], rows], Swizzle::Bytes128));
    assert!(!accepts(0, [[128, 1, 4], rows], Swizzle::None));
    for bad in [
        [0, 128, 4],
        [(1 << 32) + 1, 128, 4],
        [4, 132, 4],
        [4, 1 << 39, 4],
        [4, 128, 0],
        [4, 128, 257],
    ] {
        assert!(!accepts(0, [columns, bad], Swizzle::None), "{bad:?}");
    }
}
