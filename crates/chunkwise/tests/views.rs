//! A view never reaches outside its memory.

use chunkwise::{AttentionOptions, DType, Device, Error, Result, Tensor, View, linear_attention};

fn argument<T>(outcome: Result<T>) -> &'static str {
    match outcome.err().expect("it was accepted") {
        Error::Value { name, .. } | Error::Type { name, .. } => name,
        other => panic!("{other}"),
    }
}

#[test]
fn a_shape_must_fit_its_slice() {
    let data = [0.0f32; 6];
    assert_eq!(argument(View::new(&data, &[2, 2])), "data");
    assert_eq!(argument(View::new(&data, &[7])), "data");
    assert_eq!(argument(View::strided(&data, &[2, 3], &[4, 1])), "data");
    assert_eq!(argument(View::strided(&data, &[2, 3], &[1])), "strides");
    assert_eq!(argument(View::new(&data[..1], &[1; 9])), "shape");
    assert!(View::strided(&data, &[2, 3], &[3, 1]).is_ok());
    assert!(View::strided(&data, &[1000, 1], &[0, usize::MAX]).is_ok());
}

#[test]
fn sizes_that_overflow_are_refused() {
    let (data, half) = ([0.0f32; 6], 1 << (usize::BITS - 1));
    assert_eq!(argument(View::strided(&data, &[3], &[half])), "shape");
    assert_eq!(argument(View::strided(&data, &[half, 2], &[0, 0])), "shape");
    assert_eq!(argument(View::new(&data[..0], &[half, 2])), "shape");
    assert_eq!(argument(Tensor::zeros(&[half, 2], DType::F32, Device::Cpu)), "shape");
}

#[test]
fn a_raw_address_must_hold_whole_elements() {
    let data = [0.0f32; 2];
    for address in [std::ptr::null(), data.as_ptr().cast::<u8>().wrapping_add(1)] {
        // SAFETY: such an address is refused, so no view of it comes to exist.
        let view = unsafe { View::from_raw_parts(address, DType::F32, Device::Cpu, &[1], &[1]) };
        assert_eq!(argument(view), "data");
    }
}

#[test]
fn derived_views_stay_inside_the_original() {
    let view = View::new(&[0.0f32; 6], &[2, 3]).unwrap();
    assert_eq!(argument(view.transpose(0, 2)), "axis");
    assert_eq!(argument(view.narrow(1, 2, 2)), "len");
    assert_eq!(argument(view.narrow(1, usize::MAX, 2)), "len");
    assert_eq!(argument(view.unflatten(1, [2, 2])), "sizes");
    assert_eq!(view.narrow(1, 3, 0).unwrap().shape(), [2, 0]);
}

#[test]
fn derived_and_repeating_views_name_the_right_elements() -> Result<()> {
    let channel_first = View::new(&[9.0f32, 9.0, 1.0, 2.0, 10.0, 20.0], &[1, 3, 2])?;
    let v = channel_first.narrow(1, 1, 2)?.transpose(1, 2)?.unflatten(2, [1, 2])?;
    let ones = View::strided(&[1.0f32], &[1, 2, 1, 1], &[0; 4])?;
    let (out, _) = linear_attention(ones, ones, v, AttentionOptions::default())?;
    assert_eq!(out.to_vec::<f32>()?, [1.0, 10.0, 3.0, 30.0]);
    assert_eq!(argument(out.to_vec::<i32>()), "T");
    Ok(())
}

/// Only the pages that are touched take up memory.
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
#[test]
fn a_slot_may_lie_more_than_two_billion_elements_in() -> Result<()> {
    use std::io::Write;

    use chunkwise::{Pool, State, bf16};

    const SLOTS: usize = (1 << 31) + 2;
    let Ok(mut states) = bytemuck::try_zeroed_vec::<bf16>(SLOTS) else {
        let _ = writeln!(std::io::stderr(), "SKIPPED a far slot: 4 GiB cannot be reserved");
        return Ok(());
    };
    states[SLOTS - 1] = bf16::from_f32(4.0);
    for tokens in [1, 20] {
        let mut pool = Pool::new(chunkwise::ViewMut::new(&mut states, &[SLOTS, 1, 1, 1])?);
        pool.read = Some(View::new(&[SLOTS as i64 - 1], &[1])?);
        let mut options = AttentionOptions::default();
        options.state = Some(State::Pool(pool));
        let ones = View::strided(&[1.0f32], &[1, tokens, 1, 1], &[0; 4])?;
        linear_attention(ones, ones, ones, options)?;
    }
    assert_eq!(states[SLOTS - 1].to_f32(), 25.0);
    Ok(())
}
