//! What linear attention and its pools refuse, and that a refusal writes nothing.

use chunkwise::{
    AttentionGradients, AttentionOptions, Context, DType, Device, Error, Gate, LinearAttention,
    LinearAttentionBackward, Pool, Result, State, View, ViewMut, linear_attention,
};

static ONES: [f32; 16384] = [1.0; 16384];

/// B = 1, T = 3, H = 2, HV = 4, K = 5 and V = 6.
const KEYS: [usize; 4] = [1, 3, 2, 5];
const VALUES: [usize; 4] = [1, 3, 4, 6];
const STATE_LEN: usize = 4 * 5 * 6;

fn ones(shape: &[usize]) -> View<'static> {
    View::new(&ONES[..shape.iter().product()], shape).unwrap()
}

fn indices(values: &[i32]) -> Option<View<'_>> {
    Some(View::new(values, &[values.len()]).unwrap())
}

fn call<'a>(change: impl FnOnce(&mut AttentionOptions<'a>)) -> Result<LinearAttention<'a>> {
    let mut options = AttentionOptions::default();
    change(&mut options);
    LinearAttention::new(ones(&KEYS), ones(&KEYS), ones(&VALUES), options)
}

/// Requires an error about the argument `name` that mentions `detail`.
#[track_caller]
fn assert_refused<T>(outcome: Result<T>, name: &str, detail: &str) {
    let message = outcome.err().expect("it was accepted").to_string();
    assert!(message.starts_with(&format!("`{name}` ")) && message.contains(detail), "{message}");
}

#[test]
fn shapes_of_q_k_and_v() {
    let cases: [([&[usize]; 3], &str, &str); 8] = [
        ([&[3, 2, 5], &KEYS, &VALUES], "q", "[B, T, H, K], got [3, 2, 5]"),
        ([&[1, 3, 2, 257], &[1, 3, 2, 257], &VALUES], "q", "from 1 to 256"),
        ([&[1, 3, 0, 5], &[1, 3, 0, 5], &VALUES], "q", "H >= 1"),
        ([&KEYS, &[1, 3, 2, 4], &VALUES], "k", "[1, 3, 2, 5], got [1, 3, 2, 4]"),
        ([&KEYS, &KEYS, &[1, 2, 4, 6]], "v", "got [1, 2, 4, 6]"),
        ([&KEYS, &KEYS, &[1, 3, 3, 6]], "v", "a multiple of H = 2"),
        ([&KEYS, &KEYS, &[1, 3, 4, 1025]], "v", "from 1 to 1024"),
        ([&KEYS, &KEYS, &[1, 3, 4, 0]], "v", "from 1 to 1024"),
    ];
    for (shapes, name, detail) in cases {
        let [q, k, v] = shapes.map(ones);
        assert_refused(linear_attention(q, k, v, AttentionOptions::default()), name, detail);
    }
}

#[test]
fn shapes_and_values_of_options() {
    assert_refused(call(|x| x.log_decay = Some(ones(&[1, 3, 2]))), "log_decay", "got [1, 3, 2]");
    assert_refused(call(|x| x.beta = Some(ones(&[4]))), "beta", "[1, 3, 4], got [4]");
    let transposed = State::Start(ones(&[1, 4, 6, 5]));
    assert_refused(call(|x| x.state = Some(transposed)), "state", "[1, 4, 5, 6]");
    assert_refused(call(|x| x.scale = Some(f32::NAN)), "scale", "finite, got NaN");
    assert_refused(call(|x| x.qk_eps = -1.0), "qk_eps", "0 or more, got -1");
    assert_refused(call(|x| x.beta_sigmoid_scale = Some(1.0)), "beta", "`beta_sigmoid_scale`");
}

#[test]
fn gates() {
    let gated = |a_log: &[usize], dt_bias: &[usize], lower_bound| {
        let mut gate = Gate::new(ones(a_log));
        (gate.dt_bias, gate.lower_bound) = (Some(ones(dt_bias)), lower_bound);
        call(|x| (x.log_decay, x.gate) = (Some(ones(&[1, 3, 4])), Some(gate)))
    };
    assert!(gated(&[4], &[4], Some(-5.0)).is_ok());
    assert_refused(gated(&[2], &[4], None), "a_log", "[4], got [2]");
    assert_refused(gated(&[4], &[4, 5], None), "dt_bias", "[4], got [4, 5]");
    assert_refused(gated(&[4], &[4], Some(1.0)), "lower_bound", "0 or below, got 1");
    assert_refused(call(|x| x.gate = Some(Gate::new(ones(&[4])))), "log_decay", "`gate`");
}

#[test]
fn types_and_devices() {
    let integers = View::new(&[0i32; 12], &[1, 3, 4]).unwrap();
    assert!(matches!(call(|x| x.beta = Some(integers)), Err(Error::Type { name: "beta", .. })));
    assert_refused(call(|x| x.cu_seqlens = Some(ones(&[2]))), "cu_seqlens", "i32 or i64, got f32");
    // SAFETY: it has no elements.
    let [q, on_gpu] = [Device::Cpu, Device::Cuda(0)].map(|device| unsafe {
        View::from_raw_parts(std::ptr::null(), DType::F32, device, &[1, 0, 1, 1], &[1; 4]).unwrap()
    });
    let outcome = linear_attention(q, q, on_gpu, AttentionOptions::default());
    assert_refused(outcome, "v", "cpu like the other tensors, got cuda:0");
}

#[test]
fn offsets() {
    for (offsets, detail) in [
        (&[][..], "[N + 1]"),
        (&[1, 3], "1 at position 0"),
        (&[0, 2, 1], "1 at position 2"),
        (&[0, 4], "at most T = 3"),
        (&[0, -1], "-1 at position 1"),
    ] {
        assert_refused(call(|x| x.cu_seqlens = indices(offsets)), "cu_seqlens", detail);
    }
    let (x, mut options) = (ones(&[2, 3, 1, 1]), AttentionOptions::default());
    options.cu_seqlens = indices(&[0, 3]);
    assert_refused(linear_attention(x, x, x, options), "cu_seqlens", "B = 2");
}

#[test]
fn outputs() {
    let (mut out, mut state, context) = ([7.0f32; 72], [7.0f32; STATE_LEN], Context::default());
    let mut plan =
        |return_state, shape: &[usize], strides: &[usize], state_shape: Option<&[usize]>| {
            let out = ViewMut::strided(&mut out, shape, strides).unwrap();
            let state = state_shape.map(|shape| ViewMut::new(&mut state, shape).unwrap());
            call(|x| x.return_state = return_state)?.plan(out, state, &context).map(drop)
        };
    let dense = [72, 24, 6, 1];
    assert_refused(plan(false, &[1, 3, 4, 5], &dense, None), "out", "got [1, 3, 4, 5]");
    assert_refused(plan(false, &VALUES, &[0, 0, 6, 1], None), "out", "overlap itself");
    assert_refused(plan(false, &VALUES, &[0, 20, 6, 1], None), "out", "overlap itself");
    assert_refused(plan(true, &VALUES, &dense, None), "final_state", "got none");
    assert_refused(plan(false, &VALUES, &dense, Some(&[1, 4, 5, 6])), "final_state", "without");
    assert_refused(plan(true, &VALUES, &dense, Some(&[1, 4, 6, 5])), "final_state", "[1, 4, 5, 6]");
    assert!(out.iter().chain(&state).all(|&x| x == 7.0));
}

#[test]
fn an_output_may_lie_between_an_inputs_elements_but_not_on_them() {
    let mut memory = [1.0f32, 0.0, 1.0, 0.0, 1.0, 0.0];
    let (data, shape, strides) = (memory.as_mut_ptr(), [1, 3, 1, 1], [0, 2, 0, 0]);
    let run = |out_start| {
        // SAFETY: both views lie in `memory`, which nothing else uses meanwhile.
        let (v, out) = unsafe {
            let out = data.add(out_start).cast();
            (
                View::from_raw_parts(data.cast(), DType::F32, Device::Cpu, &shape, &strides)?,
                ViewMut::from_raw_parts(out, DType::F32, Device::Cpu, &shape, &strides)?,
            )
        };
        let call =
            LinearAttention::new(ones(&shape), ones(&shape), v, AttentionOptions::default())?;
        run_plan(call, out)
    };
    assert_refused(run(0), "out", "overlap `v`");
    run(1).unwrap();
    assert_eq!(memory, [1.0, 1.0, 1.0, 2.0, 1.0, 3.0]);
}

fn run_plan<'a>(call: LinearAttention<'a>, out: ViewMut<'a>) -> Result<()> {
    let mut plan = call.plan(out, None, &Context::default())?;
    let bytes = plan.scratch_bytes();
    plan.run(Some(ViewMut::new(&mut vec![0u8; bytes], &[bytes])?))
}

#[test]
fn scratch_memory() {
    let mut out = [7.0f32; 72];
    let view = ViewMut::new(&mut out, &VALUES).unwrap();
    let mut plan = call(|_| {}).unwrap().plan(view, None, &Context::default()).unwrap();
    let bytes = plan.scratch_bytes();
    let mut memory = vec![0u8; 2 * bytes];
    assert_refused(plan.run(None), "scratch", &format!("{bytes} bytes or more, got 0"));
    let short = ViewMut::strided(&mut memory, &[bytes - 1], &[1]).unwrap();
    assert_refused(plan.run(Some(short)), "scratch", "bytes or more");
    let sparse = ViewMut::strided(&mut memory, &[bytes], &[2]).unwrap();
    assert_refused(plan.run(Some(sparse)), "scratch", "dense");
    drop(plan);
    assert_eq!(out, [7.0; 72]);
}

/// Two sequences over a pool of `slots`. An empty table is left out.
fn pooled(slots: usize, [read, write, after]: [&[i32]; 3], return_state: bool) -> Result<()> {
    let (mut states, mut out) = (vec![7.0f32; slots * STATE_LEN], [7.0f32; 72]);
    let mut pool = Pool::new(ViewMut::new(&mut states, &[slots, 4, 5, 6])?);
    [pool.read, pool.write, pool.after] =
        [read, write, after].map(|table| indices(table).filter(|_| !table.is_empty()));
    let outcome = call(|x| {
        (x.cu_seqlens, x.state) = (indices(&[0, 1, 3]), Some(State::Pool(pool)));
        x.return_state = return_state;
    })
    .and_then(|call| run_plan(call, ViewMut::new(&mut out, &VALUES)?));
    assert_eq!(states.iter().chain(&out).all(|&x| x == 7.0), outcome.is_err());
    outcome
}

#[test]
fn pools() {
    pooled(3, [&[2, -1], &[2, 0], &[1, 9]], false).unwrap();
    pooled(3, [&[0, 0], &[1, 2], &[]], false).unwrap();
    assert_refused(pooled(3, [&[]; 3], true), "return_state", "pool");
    assert_refused(pooled(1, [&[]; 3], false), "state", "a slot for each of 2 sequences");
    let cases: [([&[i32]; 3], &str, &str); 9] = [
        ([&[0], &[], &[]], "read", "[2], got [1]"),
        ([&[0, 3], &[], &[]], "read", "3 for sequence 1"),
        ([&[0, 1], &[0, 1, 2], &[]], "write", "N = 2"),
        ([&[0, 1], &[3, 1], &[]], "write", "3 for sequence 0"),
        ([&[0, 1], &[2, 2], &[]], "write", "slot 2 twice"),
        ([&[1, 1], &[], &[]], "write", "slot 1 twice"),
        ([&[0, 1], &[1, 2], &[]], "read", "slot 1 for sequence 1, which 0 writes"),
        ([&[0, 1], &[], &[1]], "after", "got [1]"),
        ([&[0, 1], &[], &[1, -1]], "after", "-1 for sequence 1"),
    ];
    for (tables, name, detail) in cases {
        assert_refused(pooled(3, tables, false), name, detail);
    }
}

#[test]
fn arguments_of_the_backward_pass() {
    let backward = |state, d_out: &[usize], d_final_state: Option<&[usize]>| {
        let mut options = AttentionOptions::default();
        (options.state, options.log_decay) = (state, Some(ones(&[4])));
        let [q, v, d_out] = [&KEYS, &VALUES, d_out].map(ones);
        LinearAttentionBackward::new(q, q, v, options, d_out, d_final_state.map(ones))
    };
    let mut slots = [0.0f32; STATE_LEN];
    let pool = Pool::new(ViewMut::new(&mut slots, &[1, 4, 5, 6]).unwrap());
    assert_refused(backward(Some(State::Pool(pool)), &VALUES, None), "state", "a pool");
    assert_refused(backward(None, &KEYS, None), "d_out", "got [1, 3, 2, 5]");
    assert_refused(backward(None, &VALUES, Some(&[1, 4, 6, 5])), "d_final_state", "[1, 4, 5, 6]");
    let cases: [(usize, [&[usize]; 2], &str, &str); 5] = [
        (0, [&VALUES, &[72, 24, 6, 1]], "d_q", "[1, 3, 2, 5], got [1, 3, 4, 6]"),
        (2, [&VALUES, &[0, 0, 6, 1]], "d_v", "overlap itself"),
        (3, [&[1, 3, 4], &[12, 4, 1]], "d_log_decay", "[4], got [1, 3, 4]"),
        (4, [&[1, 3, 4], &[12, 4, 1]], "d_beta", "only with `beta`"),
        (6, [&[4], &[1]], "d_a_log", "only with `a_log`"),
    ];
    for (index, [shape, strides], name, detail) in cases {
        let (mut memory, mut views) = ([0.0f32; 72], [const { None }; 9]);
        views[index] = Some(ViewMut::strided(&mut memory, shape, strides).unwrap());
        let mut options = AttentionOptions::default();
        options.log_decay = Some(ones(&[4]));
        let [q, v] = [&KEYS[..], &VALUES].map(ones);
        let call = LinearAttentionBackward::new(q, q, v, options, v, None).unwrap();
        let plan = call.plan(AttentionGradients::from_array(views), &Context::default());
        assert_refused(plan, name, detail);
    }
}
