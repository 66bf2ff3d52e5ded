//! Plans that outlive their tensors.

use chunkwise::{
    AttentionOptions, Call, Context, DType, DecodeStep, Device, GatedRmsNorm, LinearAttention,
    NormOptions, Pool, ReusablePlan, Sample, SampleOptions, StepOptions, Tensor, View, ViewMut,
    decode_step,
};

const SHAPE: [usize; 4] = [1, 4, 1, 1];

fn attention<'a>(x: View<'a>, scale: f32, out: &'a mut Tensor) -> Call<'a> {
    let mut options = AttentionOptions::default();
    options.scale = Some(scale);
    LinearAttention::new(x, x, x, options).unwrap().with_outputs(out.view_mut(), None).unwrap()
}

fn filled(value: f32, shape: &[usize]) -> Tensor {
    Tensor::from_slice(&vec![value; shape.iter().product()], shape, Device::Cpu).unwrap()
}

fn run(plan: &ReusablePlan<'_>, call: Call<'_>) -> chunkwise::Result<()> {
    let bytes = plan.scratch_bytes();
    plan.run(call, Some(ViewMut::new(&mut vec![0xFFu8; bytes], &[bytes])?))
}

#[test]
fn a_call_that_does_not_fit_is_refused_by_name_and_writes_nothing() {
    let (wide, mut out) = (filled(1.0, &[1, 8, 1, 1]), filled(7.0, &SHAPE));
    let first = wide.view().narrow(1, 0, 4).unwrap();
    let plan = ReusablePlan::new(&attention(first, 1.0, &mut out), &Context::default()).unwrap();
    let mut refusal = |x, scale| run(&plan, attention(x, scale, &mut out)).unwrap_err().to_string();
    let shifted = refusal(wide.view().narrow(1, 1, 4).unwrap(), 1.0);
    assert!(shifted.starts_with("`q` must be as in the planned call"), "{shifted}");
    let repeated = refusal(View::strided(&[1.0f32], &SHAPE, &[0; 4]).unwrap(), 1.0);
    assert!(repeated.contains("got f32[1, 4, 1, 1] with strides [0, 0, 0, 0]"), "{repeated}");
    assert!(refusal(first, 2.0).starts_with("`options` must be those of the planned call"));
    let norm = GatedRmsNorm::new(first, first, NormOptions::default()).unwrap();
    let other = run(&plan, norm.with_output(out.view_mut()).unwrap()).unwrap_err().to_string();
    assert!(other.starts_with("`call` must be of the planned operation"), "{other}");
    assert_eq!(out.to_vec::<f32>().unwrap(), [7.0; 4]);

    run(&plan, attention(wide.view().narrow(1, 4, 4).unwrap(), 1.0, &mut out)).unwrap();
    assert_eq!(out.to_vec::<f32>().unwrap(), [1.0, 2.0, 3.0, 4.0]);
}

#[test]
fn one_plan_of_a_step_serves_every_layer() {
    let layer = |value: f32| {
        [&[1, 1, 3][..], &[3, 2], &[1, 1, 1, 1], &[1, 3, 1], &[1, 1, 1, 1], &[1, 1, 1, 1]]
            .map(|shape| filled(value, shape))
    };
    fn call([x, weight, gate, history, state, out]: &mut [Tensor; 6]) -> Call<'_> {
        let (history, state) = (Pool::new(history.view_mut()), Pool::new(state.view_mut()));
        let step = DecodeStep::new(
            x.view(),
            weight.view(),
            gate.view(),
            history,
            state,
            StepOptions::default(),
        );
        step.unwrap().with_output(out.view_mut()).unwrap()
    }
    let plan = ReusablePlan::new(&call(&mut layer(f32::NAN)), &Context::default()).unwrap();
    for value in [0.5, 2.0] {
        let (mut held, [x, weight, gate, mut history, mut state, _]) = (layer(value), layer(value));
        run(&plan, call(&mut held)).unwrap();
        let pools = (Pool::new(history.view_mut()), Pool::new(state.view_mut()));
        let out = decode_step(
            x.view(),
            weight.view(),
            gate.view(),
            pools.0,
            pools.1,
            StepOptions::default(),
        );
        for (actual, expected) in held[3..].iter().zip([history, state, out.unwrap()]) {
            assert_eq!(actual.to_vec::<f32>().unwrap(), expected.to_vec::<f32>().unwrap());
        }
    }
}

#[test]
fn a_plan_of_a_draw_takes_any_seed() {
    let logits = filled(0.0, &[1, 4096]);
    let mut id = Tensor::zeros(&[1], DType::I64, Device::Cpu).unwrap();
    let draw =
        |seed: u64| Sample::new(logits.view(), seed.into(), SampleOptions::default()).unwrap();
    let plan = ReusablePlan::new(&draw(0).with_output(id.view_mut()).unwrap(), &Context::default())
        .unwrap();
    for seed in [1, 2] {
        run(&plan, draw(seed).with_output(id.view_mut()).unwrap()).unwrap();
        let expected =
            chunkwise::sample(logits.view(), seed.into(), SampleOptions::default()).unwrap();
        assert_eq!(id.to_vec::<i64>().unwrap(), expected.to_vec::<i64>().unwrap());
    }
}
