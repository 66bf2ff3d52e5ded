import math

import pytest
import torch
import torch.nn.functional as F

import chunkwise
import reference
from reference import FLOATS, TOLERANCE, assert_near, assert_same_gradients, leaves

pytestmark = pytest.mark.usefixtures("device")


def layer(tokens=70, *, batch=1, states=None, dtype=torch.float32, size=32):
    """One key head under two value heads, with slow decay, so that the state matters."""
    return {
        "q": torch.randn(batch, tokens, 1, size).to(dtype),
        "k": F.normalize(torch.randn(batch, tokens, 1, size), dim=-1).to(dtype),
        "v": torch.randn(batch, tokens, 2, size).to(dtype),
        "log_decay": -0.1 * torch.rand(batch, tokens, 2),
        "beta": torch.rand(batch, tokens, 2),
        "state": torch.randn(states or batch, 2, size, size),
    }


def check(arguments, plain=None):
    """`plain` spells the same call without the fused options."""
    o, final = chunkwise.linear_attention(**arguments, return_state=True)
    want_o, want_final = reference.attention(**(plain or arguments))
    assert (o.dtype, final.dtype) == (arguments["v"].dtype, torch.float32)
    # On tensor cores f16 operands are rounded to bf16, so that a state may exceed f16's range.
    tolerance = 1e-3 if o.dtype == torch.float16 else TOLERANCE[o.dtype]
    assert_near(o, want_o, tolerance)
    assert_near(final, want_final, tolerance)


def unit_vectors(tokens, dtype=torch.float32):
    return torch.eye(128, dtype=dtype)[0].expand(1, tokens, 1, 128)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tokens", [1, 130])
def test_gated_delta_rule_matches_the_recurrence(dtype, tokens):
    check(layer(tokens, batch=2, dtype=dtype, size=128))


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("decay_shape", [None, (2,), (1, 70, 2), (1, 70, 2, 32)])
def test_each_member_of_the_family_matches_the_recurrence(delta, decay_shape):
    arguments = layer() | {"log_decay": decay_shape and -torch.rand(decay_shape), "scale": 0.3}
    check(arguments if delta else arguments | {"beta": None})


@pytest.mark.parametrize("lower_bound", [None, -3.0])
def test_the_fused_norm_gate_and_sigmoid_equal_the_separate_ones(lower_bound):
    raw = layer() | {"log_decay": torch.randn(1, 70, 2), "beta": torch.randn(1, 70, 2)}
    gate = chunkwise.Gate(torch.tensor([-3.0, 0.5]), torch.tensor([0.7, -2.0]), lower_bound)
    step, rate = raw["log_decay"].double() + gate.dt_bias, gate.a_log.double().exp()
    plain = raw | {x: raw[x] / (raw[x].square().sum(-1, True) + 0.5).sqrt() for x in "qk"}
    plain["beta"] = 1.5 * raw["beta"].sigmoid()
    plain["log_decay"] = (
        -rate * F.softplus(step) if lower_bound is None else lower_bound * (rate * step).sigmoid()
    )
    check(raw | dict(normalize_qk=True, qk_eps=0.5, gate=gate, beta_sigmoid_scale=1.5), plain)


@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_packed_sequences_keep_apart_and_padding_is_zero(index):
    check(layer(90, states=4) | {"cu_seqlens": torch.tensor([0, 3, 3, 69, 85], dtype=index)})


def test_no_tokens_pass_the_state_through():
    arguments = layer(0)
    o, final = chunkwise.linear_attention(**arguments, return_state=True)
    assert o.shape == (1, 0, 2, 32)
    assert torch.equal(final, arguments["state"])


def test_a_pool_reads_and_writes_the_named_slots():
    arguments, slots = layer(5, batch=3), torch.randn(5, 2, 32, 32)
    before, read = slots.clone(), torch.tensor([4, 3, 3])
    pool = chunkwise.Pool(slots, read, torch.tensor([0, 1, 3]), torch.tensor([2, 5, 5]), 3)
    o, final = chunkwise.linear_attention(**arguments | {"state": pool})
    start = torch.cat([before[4:], torch.zeros(2, 2, 32, 32)])
    want_o, after_all = reference.attention(**arguments | {"state": start})
    two_tokens = {name: x[:, :2] for name, x in arguments.items()} | {"state": start}
    assert final is None
    assert_near(o[:2], want_o[:2])
    assert not o[2].any()
    assert_near(slots[0], reference.attention(**two_tokens)[1][0])
    assert_near(slots[1], after_all[1])
    assert torch.equal(slots[2:], before[2:])


def test_the_delta_rule_halves_the_gap_with_each_token():
    e = unit_vectors(4)
    o, final = chunkwise.linear_attention(e, e, e, beta=torch.full((1, 4, 1), 0.5), scale=1)
    assert (o[0, :, 0, 0].tolist(), final) == ([0.5, 0.75, 0.875, 0.9375], None)


@pytest.mark.parametrize("log_decay", [-20.0, -math.inf])
def test_strong_decay_forgets_without_overflow(log_decay):
    e, beta = unit_vectors(65, torch.bfloat16), torch.full((1, 65, 1), 0.5)
    decay = torch.full((1, 65, 1), log_decay)
    o, _ = chunkwise.linear_attention(e, e, e, beta=beta, log_decay=decay, scale=1)
    assert torch.equal(o, e / 2)


def test_a_state_beyond_f16_reaches_an_f32_out():
    e, out = unit_vectors(3, torch.float16), torch.empty(1, 3, 1, 128)
    options = dict(beta=torch.zeros(1, 3, 1), state=torch.full((1, 1, 128, 128), 1e5), scale=1)
    assert chunkwise.linear_attention(e, e, e, **options, out=out)[0] is out
    assert_near(out, torch.full_like(out, 1e5), TOLERANCE[torch.float16])


def test_the_norm_adds_its_epsilon_under_the_root():
    e = unit_vectors(1)
    _, final = chunkwise.linear_attention(e, e * 1e-3, e, normalize_qk=True, return_state=True)
    assert final[0, 0, 0, 0].item() == pytest.approx(math.sqrt(0.5), rel=1e-5)


def test_the_returned_state_has_the_given_ones_orientation():
    arguments = layer(3)
    arguments["state"] = arguments["state"].mT
    check(arguments)
    assert chunkwise.linear_attention(**arguments, return_state=True)[1].mT.is_contiguous()


def as_leaves(arguments):
    floats = [x for x in arguments.values() if torch.is_tensor(x) and x.is_floating_point()]
    return [x.requires_grad_() for x in floats]


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("decay_shape", [None, (2,), (1, 70, 2), (1, 70, 2, 32)])
def test_each_member_of_the_family_has_the_recurrences_gradients(delta, decay_shape):
    arguments = layer(states=3) | {"log_decay": decay_shape and -torch.rand(decay_shape) / 4}
    arguments |= {"cu_seqlens": torch.tensor([0, 2, 2, 68])} | ({} if delta else {"beta": None})
    inputs = as_leaves(arguments)
    got = chunkwise.linear_attention(**arguments, return_state=True)
    assert_same_gradients(got, reference.attention(**arguments), inputs)


def test_gradients_pass_through_the_fused_norm_gate_and_sigmoid():
    raw, (a_log, dt_bias) = layer(20), leaves((2,), (2,))
    inputs = [*as_leaves(raw), a_log, dt_bias]
    plain = raw | {x: F.normalize(raw[x].double(), dim=-1) for x in "qk"}
    plain["beta"] = 2 * raw["beta"].sigmoid()
    plain["log_decay"] = -a_log.exp() * F.softplus(raw["log_decay"] + dt_bias)
    fused = dict(normalize_qk=True, gate=chunkwise.Gate(a_log, dt_bias), beta_sigmoid_scale=2)
    got = chunkwise.linear_attention(**raw, **fused, return_state=True)
    assert_same_gradients(got, reference.attention(**plain), inputs)


@pytest.mark.parametrize("name", ["q", "k", "v", "log_decay", "beta", "state"])
def test_one_gradient_alone_under_an_expanded_upstream(name):
    arguments = layer(9)
    leaf = arguments[name].requires_grad_()
    results = chunkwise.linear_attention(**arguments), reference.attention(**arguments)
    assert_near(*(torch.autograd.grad(o.sum(), leaf)[0] for o, _ in results))


def test_strong_decay_has_finite_gradients():
    e = unit_vectors(65, torch.bfloat16)
    arguments = {name: e.clone() for name in "qkv"} | {"beta": torch.full((1, 65, 1), 0.5)}
    arguments |= {"log_decay": torch.full((1, 65, 1), -20.0), "state": torch.zeros(1, 1, 128, 128)}
    inputs = as_leaves(arguments)
    o, _ = chunkwise.linear_attention(**arguments, scale=1)
    gradients = torch.autograd.grad(o.sum(), inputs)
    assert torch.equal(o, e / 2)
    assert all(x.isfinite().all() for x in gradients)
    assert_near(gradients[2], torch.full_like(e, 0.5))


def test_no_decay_and_a_decay_of_zeros_give_the_same_gradients_of_the_final_state():
    arguments = layer() | {"log_decay": None}
    inputs = as_leaves(arguments)[1:]
    want = torch.autograd.grad(reference.attention(**arguments)[1].sum(), inputs)
    for decay in (None, torch.zeros(1, 70, 2)):
        _, final = chunkwise.linear_attention(**arguments | {"log_decay": decay}, return_state=True)
        for got, wanted in zip(torch.autograd.grad(final.sum(), inputs), want, strict=True):
            assert_near(got, wanted)


def test_a_second_derivative_raises_rather_than_being_zero():
    arguments = layer(3)
    k = arguments["k"].requires_grad_()
    o, _ = chunkwise.linear_attention(**arguments)
    (d_k,) = torch.autograd.grad(o.sum(), k, create_graph=True)
    with pytest.raises(NotImplementedError, match="linear_attention has no second derivative"):
        (d_k.sum() + k.sum()).backward()


@pytest.mark.parametrize("return_state", [False, True])
def test_an_undefined_upstream_gradient_counts_as_zeros(device, return_state):
    class Drop(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: None)

    inputs = [torch.randn(1, 5, 2, 8, requires_grad=True) for _ in range(3)]
    o, _ = chunkwise.linear_attention(*inputs, return_state=return_state)
    for gradient in torch.autograd.grad(Drop.apply(o).sum(), inputs):
        assert torch.equal(gradient, torch.zeros_like(gradient))


def test_a_long_sequence_trains_in_less_scratch_than_its_inputs(gpu):
    shapes = {"q": (4, 128), "k": (4, 128), "v": (8, 128), "log_decay": (8,), "beta": (8,)}
    inputs = {n: torch.rand(1, 1 << 18, *x, dtype=torch.bfloat16) for n, x in shapes.items()}
    inputs["log_decay"].neg_()
    leaves = [x.requires_grad_() for x in inputs.values()]
    o, _ = chunkwise.linear_attention(**inputs, normalize_qk=True)
    upstream = torch.randn_like(o)
    torch.cuda.reset_peak_memory_stats()
    gradients = torch.autograd.grad(o, leaves, upstream)
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert scratch < sum(x.nbytes for x in leaves)
    assert all(x.isfinite().all() for x in gradients)


@pytest.mark.parametrize("short", [1, 4])
def test_mixed_batches_keep_their_order_in_a_stream(gpu, short):
    """The decoding kernel runs beside the prefill kernel, which takes far longer here."""
    lengths = torch.tensor([2048, *[short] * 15])
    tokens, first = int(lengths.sum()), torch.randn(16, 8, 128, 128)
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    x = torch.randn(1, tokens, 8 * 128).bfloat16()
    taps, gates = torch.randn(8 * 128, 4).bfloat16(), torch.rand(1, tokens, 8)
    options = dict(log_decay=-gates / 512, beta=gates, normalize_qk=True, cu_seqlens=offsets)
    # Each prompt's slot decodes in the next call. `after` selects the kernel for drafts.
    slots = [torch.arange(16).roll(turn) for turn in range(8)]
    after = lengths if short > 1 else None

    def serve(wait):
        states, v = first.clone(), x.unflatten(2, (8, 128))
        keys = chunkwise.causal_conv(x, taps)[0].unflatten(2, (8, 128))
        for own in slots:
            wait()
            pool = chunkwise.Pool(states, own, after=after)
            # Each call's values are the previous call's output.
            v, _ = chunkwise.linear_attention(keys, keys, v, **options, scale=1.0, state=pool)
        wait()
        return v.clone(), states

    want = serve(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = serve(lambda: None)
    for _ in range(20):
        graph.replay()
        assert all(map(torch.equal, got, want))
