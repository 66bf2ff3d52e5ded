//! A view of a slice stays within it, however it is made and reshaped.

#![no_main]

use chunkwise_core::{Result, Strided, View};
use chunkwise_fuzz::Choices;

static DATA: [f32; 1024] = [0.0; 1024];

fn reshape(choices: &Choices<'_>) -> Result<()> {
    let data = &DATA[..choices.size().min(DATA.len())];
    let shape = Vec::from_iter((0..choices.below(10)).map(|_| choices.size()));
    let mut view = match choices.flag() {
        true => View::new(data, &shape)?,
        false => View::strided(data, &shape, &choices.near(&choices.strides(&shape)))?,
    };
    for _ in 0..12 {
        let (tensor, all) = (Strided::from(view), data.as_ptr_range());
        if !tensor.is_empty() {
            let steps = tensor.shape().iter().zip(tensor.strides());
            let reach: u128 = steps.map(|(&size, &step)| (size as u128 - 1) * step as u128).sum();
            let first = tensor.data().addr() as u128;
            assert!(first >= all.start.addr() as u128, "{tensor:?}");
            assert!(first + 4 * reach < all.end.addr() as u128, "{tensor:?}");
        }
        let (axis, sizes) = (choices.below(10), [choices.size(), choices.size()]);
        let changed = match choices.below(3) {
            0 => view.transpose(axis, sizes[0]),
            1 => view.narrow(axis, sizes[0], sizes[1]),
            _ => view.unflatten(axis, sizes),
        };
        view = changed.unwrap_or(view);
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(reshape(&Choices::new(bytes))));
