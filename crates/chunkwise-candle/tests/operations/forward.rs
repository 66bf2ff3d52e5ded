//! Every argument reaches the kernel.

use candle_core::{Tensor, WithDType};
use chunkwise::{self as native, Element, bf16, f16};
use chunkwise_candle::*;

use crate::inputs::{Input, Outcome, assert_holds, assert_same, devices};

/// Sets the same fields in the options of both crates.
macro_rules! set {
    ($ours:expr, $native:expr; $($field:ident = $value:expr),+) => {
        $(($ours.$field, $native.$field) = ($value, $value);)+
    };
    ($ours:expr, $native:expr; $($field:ident: $input:expr),+) => {
        $(($ours.$field, $native.$field) = ((&$input.tensor).into(), $input.view().into());)+
    };
}

fn attention<T: Element + WithDType>() -> Outcome {
    for device in &devices() {
        let [q, k] = [1, 2].map(|seed| Input::<T>::spread(&[1, 40, 2, 8], seed, device));
        let v = Input::<T>::spread(&[1, 40, 4, 6], 3, device);
        let [decay, beta] = [4, 5].map(|seed| Input::<f32>::spread(&[1, 40, 4], seed, device));
        let [a_log, dt_bias] = [6, 7].map(|seed| Input::<f32>::spread(&[4], seed, device));
        let start = Input::<f32>::spread(&[2, 4, 8, 6], 8, device);
        let offsets = Input::list(&[0i64, 3, 38], device);

        let (mut ours, mut theirs) = (Gate::new(&a_log.tensor), native::Gate::new(a_log.view()));
        set!(ours, theirs; dt_bias: dt_bias);
        set!(ours, theirs; lower_bound = Some(-0.3));
        let gates = (Some(ours), Some(theirs));
        let (mut ours, mut theirs) =
            (AttentionOptions::default(), native::AttentionOptions::default());
        (ours.gate, theirs.gate) = gates;
        set!(ours, theirs; log_decay: decay, beta: beta, cu_seqlens: offsets);
        set!(ours, theirs; scale = Some(0.7), normalize_qk = true, qk_eps = 0.5);
        set!(ours, theirs; beta_sigmoid_scale = Some(1.5), return_state = true);
        set!(ours, theirs; batch_invariant = true);
        ours.state = Some(State::Start(&start.tensor));
        theirs.state = Some(native::State::Start(start.view()));

        let actual = linear_attention(&q.tensor, &k.tensor, &v.tensor, ours)?;
        let expected = native::linear_attention(q.view(), k.view(), v.view(), theirs)?;
        assert_same::<T>(&actual.0, &expected.0);
        if size_of::<T>() == size_of::<f32>() {
            assert_same::<f32>(&actual.1.unwrap(), &expected.1.unwrap());
        }
        assert_holds(&start.tensor, &start.values);
    }
    Ok(())
}

#[test]
fn attention_in_every_type() -> Outcome {
    attention::<f32>()?;
    attention::<bf16>()?;
    attention::<f16>()
}

#[test]
fn mamba_2_and_several_updates() -> Outcome {
    for device in &devices() {
        let spread = |shape: &[usize], seed| Input::<f32>::spread(shape, seed, device);
        let (q, dt) = (spread(&[1, 9, 1, 8], 1), spread(&[1, 9, 2], 2));
        let (k, v) = (spread(&[1, 9, 1, 8], 3), spread(&[1, 9, 2, 6], 4));
        let (a_log, skip) = (spread(&[2], 5), spread(&[2, 6], 6));
        let (mut ours, mut theirs) = (Gate::new(&a_log.tensor), native::Gate::new(a_log.view()));
        set!(ours, theirs; dt_limit = Some([0.8, 1.0]), scales_values = true);
        let gates = (Some(ours), Some(theirs));
        let (mut ours, mut theirs) =
            (AttentionOptions::default(), native::AttentionOptions::default());
        (ours.gate, theirs.gate) = gates;
        set!(ours, theirs; log_decay: dt, skip: skip);
        let actual = linear_attention(&q.tensor, &k.tensor, &v.tensor, ours)?;
        let expected = native::linear_attention(q.view(), k.view(), v.view(), theirs)?;
        assert_same::<f32>(&actual.0, &expected.0);

        let (k, v) = (spread(&[1, 9, 3, 1, 8], 3), spread(&[1, 9, 3, 2, 6], 4));
        let beta = spread(&[1, 9, 3, 2], 5);
        let (mut ours, mut theirs) =
            (AttentionOptions::default(), native::AttentionOptions::default());
        set!(ours, theirs; beta: beta);
        set!(ours, theirs; normalize_qk = true);
        let actual = linear_attention(&q.tensor, &k.tensor, &v.tensor, ours)?;
        let expected = native::linear_attention(q.view(), k.view(), v.view(), theirs)?;
        assert_same::<f32>(&actual.0, &expected.0);
    }
    Ok(())
}

#[test]
fn convolution() -> Outcome {
    for device in &devices() {
        let [x, residual] = [1, 2].map(|seed| Input::<f32>::spread(&[1, 9, 5], seed, device));
        let (weight, bias) = (Input::<f32>::spread(&[5, 3], 3, device), [0.5f32, 0., 1., 2., -1.]);
        let (bias, ids) = (Input::list(&bias, device), vec![0, 0, 0, -1, 1, 1]);
        let (offsets, ids) = (Input::list(&[0, 4, 8], device), Input::new(ids, &[1, 6], device));
        let dense = Tensor::from_slice(&x.values, (1, 9, 5), device)?;
        for by_ids in [false, true] {
            let (mut ours, mut theirs) = (ConvOptions::default(), native::ConvOptions::default());
            set!(ours, theirs; bias: bias, residual: residual);
            set!(ours, theirs; activation = ConvActivation::Silu, dilation = 2);
            if by_ids {
                set!(ours, theirs; seq_idx: ids);
                set!(ours, theirs; leading_id = Some(LeadingId::Fixed(7)), negative_ids_pad = true);
            } else {
                set!(ours, theirs; cu_seqlens: offsets);
                set!(ours, theirs; return_state = true);
            }
            let expected = native::causal_conv(x.view(), weight.view(), theirs)?;
            for (x, time_is_fastest) in [(&x.tensor, true), (&dense, false)] {
                let (y, state) = causal_conv(x, &weight.tensor, ours)?;
                assert_same::<f32>(&y, &expected.0);
                assert_eq!(y.stride()[1] == 1, time_is_fastest);
                assert_eq!(state.is_some(), !by_ids);
                if let Some(state) = state {
                    let expected = expected.1.as_ref().unwrap();
                    assert_eq!(state.stride(), expected.spec().strides);
                    assert_eq!(state.dims(), [2, 5, 4]);
                    // The second sequence is tokens 4 to 7.
                    let kept = state.get(1)?.t()?;
                    assert_holds(&kept, &dense.to_vec3::<f32>()?[0][4..8].concat());
                }
            }
        }
    }
    Ok(())
}

#[test]
fn norm_and_projection() -> Outcome {
    for device in &devices() {
        let [x, gate] = [1, 2].map(|seed| Input::<f32>::spread(&[2, 3, 7], seed, device));
        let weight = Input::<f32>::spread(&[7], 3, device);
        let (mut ours, mut theirs) = (NormOptions::default(), native::NormOptions::default());
        set!(ours, theirs; weight: weight);
        set!(ours, theirs; activation = NormActivation::Sigmoid, eps = 0.25, gate_first = true);
        let expected = native::gated_rms_norm(x.view(), gate.view(), theirs)?;
        assert_same::<f32>(&gated_rms_norm(&x.tensor, &gate.tensor, ours)?, &expected);

        let [weight, bias] = [&[18, 7][..], &[18]].map(|x| Input::<f32>::spread(x, 4, device));
        let rows = Interleaving { offset: 2, width: 3, period: 6 };
        let (mut ours, mut theirs) =
            (ProjectionOptions::default(), native::ProjectionOptions::default());
        set!(ours, theirs; bias: bias);
        set!(ours, theirs; heads = Some(1..3));
        let expected = native::interleaved_linear(x.view(), weight.view(), rows, theirs)?;
        assert_same::<f32>(&interleaved_linear(&x.tensor, &weight.tensor, rows, ours)?, &expected);
    }
    Ok(())
}

#[test]
fn min_p_and_sampling() -> Outcome {
    for device in &devices() {
        let x = Input::<f32>::spread(&[16, 50], 1, device);
        let [min_p, temperature] = [2, 3].map(|seed| Input::<f32>::spread(&[16], seed, device));
        let (top_k, top_p) = (Input::list(&[9i64], device), Input::<f32>::spread(&[16], 4, device));
        let (mut ours, mut theirs) = (MinPOptions::default(), native::MinPOptions::default());
        set!(ours, theirs; top_k: top_k, top_p: top_p);
        let expected = native::min_p_renorm(x.view(), min_p.view().into(), theirs)?;
        assert_same::<f32>(&min_p_renorm(&x.tensor, (&min_p.tensor).into(), ours)?, &expected);

        let [seed, offset] = [5, 9].map(|value| Input::list(&[value as i64], device));
        let (mut ours, mut theirs) = (SampleOptions::default(), native::SampleOptions::default());
        let expected = native::sample(x.view(), 3.into(), theirs)?;
        assert_same::<i64>(&sample(&x.tensor, 3.into(), ours)?, &expected);
        set!(ours, theirs; temperature: temperature, min_p: min_p, offset: offset);
        set!(ours, theirs; top_k: top_k, top_p: top_p);
        let expected = native::sample(x.view(), seed.view().into(), theirs)?;
        assert_same::<i64>(&sample(&x.tensor, (&seed.tensor).into(), ours)?, &expected);
    }
    Ok(())
}

#[test]
fn a_decoding_step_on_two_pools() -> Outcome {
    for device in &devices() {
        let spread = |shape: &[usize], seed| Input::<f32>::spread(shape, seed, device);
        let (x, gate) = (spread(&[2, 2, 14], 1), spread(&[2, 2, 2, 3], 2));
        let (weight, bias, norm) = (spread(&[14, 4], 3), spread(&[14], 4), spread(&[3], 5));
        let (mut history, mut states) = (spread(&[4, 14, 3], 6), spread(&[4, 2, 4, 3], 7));
        let beta = spread(&[2, 2, 2], 8);
        let [read, write, after] = [[2, 1], [0, 3], [1, 2]].map(|x| Input::list(&x, device));

        let (mut ours, mut theirs) = (StepOptions::default(), native::StepOptions::default());
        set!(ours, theirs; conv_bias: bias);
        set!(ours, theirs; conv_activation = ConvActivation::Identity);
        set!(ours.attention, theirs.attention; beta: beta);
        set!(ours.norm, theirs.norm; weight: norm);
        let tensors = [history.tensor.clone(), states.tensor.clone()];
        let mut pools = tensors.each_ref().map(Pool::new);
        let mut native_pools = [history.view_mut(), states.view_mut()].map(native::Pool::new);
        for (ours, theirs) in pools.iter_mut().zip(&mut native_pools) {
            set!(ours, theirs; read: read, write: write, after: after);
            set!(ours, theirs; null_slot = 1);
        }

        let y = decode_step(&x.tensor, &weight.tensor, &gate.tensor, pools[0], pools[1], ours)?;
        let [conv_state, state] = native_pools;
        let (x, weight, gate) = (x.view(), weight.view(), gate.view());
        assert_same::<f32>(&y, &native::decode_step(x, weight, gate, conv_state, state, theirs)?);
        assert_holds(&history.tensor, &history.values);
        assert_holds(&states.tensor, &states.values);
    }
    Ok(())
}
