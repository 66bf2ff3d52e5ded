"""`torch.compile` and the registered operators."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import chunkwise
from chunkwise._arguments import flatten_pool
from chunkwise.compat import causal_conv1d, fla, helion, lfm3, mindspeed, mmgp, tokenspeed
from reference import assert_near, leaves

pytestmark = pytest.mark.usefixtures("device")


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


def layer(x, taps, a_log, conv_state, state, offsets):
    options = dict(cu_seqlens=offsets, return_state=torch.is_tensor(state))
    y, conv_final = chunkwise.causal_conv(x, taps, activation="silu", state=conv_state, **options)
    q, k, v = y.view(*y.shape[:2], 3, 2, 8).unbind(2)
    fused = dict(normalize_qk=True, gate=chunkwise.Gate(a_log), beta_sigmoid_scale=1.0)
    o, final = chunkwise.linear_attention(
        q, k, v, log_decay=x[..., :2], beta=x[..., 2:4], state=state, **fused, **options
    )
    return chunkwise.gated_rms_norm(o, v), conv_final, final


def test_one_graph_serves_every_length_forward_and_backward():
    function = compiled(layer)
    for stance, cuts in [
        ("default", [0, 3, 4, 4, 7, 11]),
        ("fail_on_recompile", [0, *range(9, 19)]),
    ]:
        count = len(cuts) - 1
        inputs = leaves((1, cuts[-1], 48), (48, 4), (2,), (count, 48, 3), (count, 2, 8, 8))
        with torch.compiler.set_stance(stance):
            results = [run(*inputs, torch.tensor(cuts)) for run in (function, layer)]
        got, want = ([*y, *torch.autograd.grad(sum(x.sum() for x in y), inputs)] for y in results)
        for a, b in zip(got, want, strict=True):
            assert_near(a, b)


@torch.no_grad()
def test_inductor_updates_pools_where_they_lie():
    def step(x, taps, a_log, conv_slots, slots, indices):
        pools = chunkwise.Pool(conv_slots, indices), chunkwise.Pool(slots[:, 1].mT, indices)
        return layer(x, taps, a_log, *pools, None)[0]

    inputs, indices = leaves((2, 1, 48), (48, 4), (2,)), torch.tensor([4, 1])
    pools = torch.randn(999, 3, 48).mT, torch.randn(999, 2, 2, 8, 8)
    twins = [x.clone() for x in pools]
    got, [code] = run_and_get_code(torch.compile(step, fullgraph=True), *inputs, *pools, indices)
    assert torch.equal(got, step(*inputs, *twins, indices))
    assert all(map(torch.equal, pools, twins))
    allocations = [line for line in code.splitlines() if "= empty_strided" in line and "(" in line]
    assert allocations
    assert not any("999" in line for line in allocations)


@torch.no_grad()
def test_the_decoding_step_compiles_once_for_every_batch():
    def step(x, taps, a_log, conv_slots, slots, indices):
        return chunkwise.decode_step(
            *(x, taps, x[..., :16].view(-1, 1, 2, 8)),
            conv_state=chunkwise.Pool(conv_slots, indices),
            state=chunkwise.Pool(slots, indices),
            log_decay=x[..., :2],
            gate=chunkwise.Gate(a_log),
        )

    function, weights = compiled(step), leaves((48, 4), (2,))
    pools = torch.randn(9, 48, 3), torch.randn(9, 2, 8, 8)
    twins = [x.clone() for x in pools]
    for stance, rows in [("default", 5), ("fail_on_recompile", 7)]:
        x, indices = torch.randn(rows, 1, 48), torch.randperm(9)[:rows].clone()
        with torch.compiler.set_stance(stance):
            got = function(x, *weights, *pools, indices)
        assert torch.equal(got, step(x, *weights, *twins, indices))
        assert all(map(torch.equal, pools, twins))


def test_compiled_draws_without_a_seed_differ():
    function = compiled(lambda logits: torch.cat([chunkwise.sample(logits) for _ in range(2)]))
    assert len(torch.cat([function(torch.zeros(2, 100_000)) for _ in range(2)]).unique()) == 8


@torch.no_grad()
def test_sampling_and_the_projection_compile_once_for_every_step():
    def step(x, weight, cuts, number):
        logits = chunkwise.interleaved_linear(
            x, weight, offset=2, width=3, period=5, heads=range(1, 4)
        )
        kept = chunkwise.min_p_renorm(logits.softmax(1), cuts, out=torch.empty_like(logits))
        return kept, chunkwise.sample(
            logits, top_k=5, top_p=cuts, seed=(1 << 64) - 5, offset=number
        )

    function, weight = compiled(step), torch.randn(20, 6)
    for stance, rows in [("default", 7), ("fail_on_recompile", 30)]:
        inputs = torch.randn(rows, 6), weight, torch.rand(rows), 100 + rows
        with torch.compiler.set_stance(stance):
            assert all(map(torch.equal, function(*inputs), step(*inputs)))


@torch.no_grad()
def test_drop_ins_update_their_states_when_compiled():
    def step(x, taps, cache, state):
        y = lfm3.lfm3_causal_conv1d_update(x, cache, taps).view(2, 1, 2, 4)
        options = dict(initial_state=state, output_final_state=True, state_v_first=True)
        return *fla.fused_recurrent_kda(y, y, y, -y.abs(), y[..., 0].sigmoid(), **options), cache

    x, taps, cache, state = leaves((2, 8, 1), (8, 7), (2, 8, 7), (2, 2, 4, 4))
    got, want = (run(x, taps, cache.clone(), state) for run in (compiled(step), step))
    assert all(map(torch.equal, got, want))


# Each takes x `[2, 6, 2, 4]`, between 0 and 1, and a weight `[8, 7]`.
DROP_INS = {
    "linear_attn": lambda x, w: fla.chunk_linear_attn(x, x, x)[0],
    "retention": lambda x, w: fla.fused_recurrent_retention(x, x, x, reverse=True)[0],
    "simple_gla": lambda x, w: fla.chunk_simple_gla(x, x, x, -x[..., 0], -w[0, :2].abs())[0],
    "gla": lambda x, w: fla.chunk_gla(x, x, x, -x)[0],
    "delta_rule": lambda x, w: fla.chunk_delta_rule(x, x, x, x[..., 0])[0],
    "kda": lambda x, w: fla.chunk_kda(
        x, x, x, x, x[..., 0], use_gate_in_kernel=True, A_log=w[0, :2], dt_bias=w[:, 0]
    )[0],
    "product": lambda x, w: fla.chunk_gated_delta_product(
        x[:, :3], x, x, -x[:, :3, :, 0], x[..., 0], 2
    )[0],
    "fla_conv": lambda x, w: fla.causal_conv1d(x, w, residual=x, output_final_state=True)[0],
    "fla_norm": lambda x, w: fla.rms_norm_gated(x, x, w[0, :4], None),
    "causal_conv1d": lambda x, w: causal_conv1d.causal_conv1d_fn(x.flatten(2).mT, w),
    "lfm3": lambda x, w: lfm3.lfm3_causal_conv1d(x.flatten(2).mT, w),
    "mindspeed": lambda x, w: mindspeed.CausalConv1dFunction.apply(x.flatten(2), w.T)[0],
    "helion_chunked": lambda x, w: helion.chunked_linear_attn_reference(x, x, x, -x),
    "helion_recurrent": lambda x, w: helion.naive_recurrent_reference(x, x, x, -x),
    "helion_step": lambda x, w: helion.recurrent_step_reference(*[x[:, :, :1]] * 3, x.mT @ x)[0],
    "tokenspeed": lambda x, w: tokenspeed.min_p_renorm_prob(x[0, 0], x[0, 1, :, 0]),
    "mmgp": lambda x, w: mmgp.rows(x, w[:, :4], None, 1, 2, 2, 0, 4),
}


@pytest.mark.parametrize("name", DROP_INS)
def test_each_drop_in_is_one_graph(name):
    inputs = torch.rand(2, 6, 2, 4), torch.randn(8, 7)
    torch.compiler.reset()
    function = torch.compile(DROP_INS[name], fullgraph=True, dynamic=True, backend="eager")
    assert torch.equal(function(*inputs), DROP_INS[name](*inputs))


def test_a_compiled_inference_operation_raises_only_when_asked_for_a_gradient():
    probs = torch.tensor([[0.1, 0.3, 0.3]], requires_grad=True)
    kept = compiled(chunkwise.min_p_renorm)(probs, 0.5)
    assert kept.tolist() == [[0, 0.5, 0.5]]
    with pytest.raises(NotImplementedError, match="min_p_renorm is for inference"):
        kept.sum().backward()


def test_a_compiled_call_refuses_a_pool_where_a_gradient_is_needed():
    x, taps, slots = *leaves((1, 2, 3), (3, 4)), torch.ones(1, 3, 3)
    with pytest.raises(Exception, match="no gradient is needed"):
        compiled(lambda: chunkwise.causal_conv(x, taps, state=chunkwise.Pool(slots)))()
    assert (slots == 1).all()


def operator_calls():
    """Arguments for each operator, in layouts that change those of its results."""
    q, k, v, g, beta, state, a_log, dt_bias = leaves(
        *[(1, 5, 1, 4)] * 2, (1, 5, 2, 3), (1, 5, 2, 4), (1, 5, 2), (2, 2, 3, 4), (2,), (2, 4)
    )
    x, taps, bias, history = leaves((2, 6, 5), (6, 4), (6,), (2, 6, 3))
    x, state = (tensor.detach().mT.requires_grad_() for tensor in (x, state))
    offsets, rows = torch.tensor([0, 2, 5]), torch.rand(3, 6)
    gates = a_log, dt_bias, -5.0, None, False, *leaves((2, 3)), offsets, None, True, 1e-6, 1.0
    convolved = x, taps, bias, None, history, *leaves(x.shape, x.shape)
    per_row = None, None, rows[:, 0].clone(), None, None, None
    native_style = False, None, False, None, False, False
    return {
        "linear_attention": (q, k, v, True, None, g, beta, state, *gates),
        "causal_conv": (*convolved, None, None, None, "silu", 1, True, *native_style),
        "gated_rms_norm": (x, x.detach().cos(), bias, "sigmoid", 1e-5, True),
        "min_p_renorm": (rows, None, None, None, False, 0.3, 4, 0.9),
        "sample": (rows, *per_row, False, 0.7, 4, 0.0, 0.1, 3, 4),
        "interleaved_linear": (rows, taps.detach().T, None, 1, 1, 2, None),
    }


@pytest.mark.parametrize(
    "name",
    [
        "linear_attention",
        "causal_conv",
        "gated_rms_norm",
        "min_p_renorm",
        "sample",
        "interleaved_linear",
    ],
)
def test_operators_pass_opcheck(name):
    operators, arguments = torch.ops.chunkwise, operator_calls()[name]
    torch.library.opcheck(getattr(operators, name), arguments)
    wanted = [torch.is_tensor(x) and x.requires_grad for x in arguments]
    arguments = [x.detach() if torch.is_tensor(x) else x for x in arguments]
    out, final = (*getattr(operators, name)(*arguments), None)[:2]
    differentiable = {
        "linear_attention": (0, 1, 2, 5, 6, 7, 8, 9, 13),
        "causal_conv": range(7),
        "gated_rms_norm": range(3),
    }
    if name in differentiable:
        upstream = out, final, [wanted[index] for index in differentiable[name]]
        torch.library.opcheck(getattr(operators, f"{name}_backward"), (*arguments, *upstream))
    pool = ()
    if final is not None:
        state, return_state = (7, 3) if name == "linear_attention" else (4, 12)
        arguments[state], arguments[return_state] = None, False
        pool = flatten_pool(chunkwise.Pool(final, torch.tensor([1, 0])))
    torch.library.opcheck(getattr(operators, f"{name}_into"), (*arguments, out, None, *pool))


def test_the_decoding_steps_operator_passes_opcheck():
    x, taps, out = torch.randn(2, 1, 24), torch.randn(24, 4), torch.zeros(2, 1, 1, 8)
    layer = (
        x,
        taps,
        torch.randn_like(out),
        None,
        None,
        "silu",
        None,
        "vkq",
        None,
        "silu",
        1e-6,
        True,
    )
    recurrence = *[None] * 7, False, None, None, None, True, 1e-6, None
    states, slots = (torch.randn(3, 24, 3), torch.randn(3, 1, 8, 8)), torch.tensor([2, 0])
    pools = [field for x in states for field in flatten_pool(chunkwise.Pool(x, slots))]
    arguments = *layer, *recurrence, out, None, *pools
    torch.library.opcheck(torch.ops.chunkwise.decode_step_into, arguments)
