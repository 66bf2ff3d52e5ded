"""The attention functions of `compat.fla` and `compat.helion`."""

from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

import chunkwise
import reference
from chunkwise.compat import fla, helion
from reference import assert_near, assert_same_gradients

pytestmark = pytest.mark.usefixtures("device")
FORMS = pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])


def tokens(count=9, batch=1, key_dim=8, value_dim=8):
    """q, k, v, a log-decay per channel, and beta, for two heads."""
    q, k, g = torch.randn(3, batch, count, 2, key_dim)
    v, beta = torch.randn(batch, count, 2, value_dim), torch.rand(batch, count, 2)
    return [x.requires_grad_() for x in (q, F.normalize(k, dim=-1), v, -g.abs() / 4, beta)]


@FORMS
@pytest.mark.parametrize("name", ["simple_gla", "gla", "delta_rule", "gated_delta_rule", "kda"])
def test_fla_takes_its_own_names_and_packs(form, name):
    q, k, v, g, beta = tokens(value_dim=5)
    state, offsets = torch.randn(2, 2, 8, 5, requires_grad=True), torch.tensor([0, 4, 9])
    decay = None if name == "delta_rule" else g if name in ("gla", "kda") else g[..., 0]
    beta = None if name.endswith("gla") else beta
    named = {"gk" if (form, name) == ("fused_recurrent", "gla") else "g": decay, "beta": beta}
    got = getattr(fla, f"{form}_{name}")(
        *(q, k, v),
        **{key: x for key, x in named.items() if x is not None},
        scale=0.3,
        initial_state=state,
        output_final_state=True,
        cu_seqlens=offsets,
    )
    want = reference.attention(q, k, v, decay, beta, 0.3, offsets, state)
    assert_same_gradients(got, want, [k, v, state])


@FORMS
@pytest.mark.parametrize("name", ["gated_delta_rule", "kda"])
@pytest.mark.parametrize("keyword", ["state_v_first", "transpose_state_layout"])
@pytest.mark.filterwarnings("ignore:`transpose_state_layout`")
def test_fla_honours_v_first_states_of_square_heads(form, name, keyword):
    q, k, v, g, beta = tokens()
    state, g = torch.randn(1, 2, 8, 8), g if name == "kda" else g[..., 0]
    o, final = getattr(fla, f"{form}_{name}")(
        q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True, **{keyword: True}
    )
    assert final.is_contiguous()
    assert_same_gradients([o, final.mT], reference.attention(q, k, v, g, beta, state=state.mT), [k])


@FORMS
@pytest.mark.parametrize(
    ("name", "bound"), [("gated_delta_rule", None), ("kda", None), ("kda", -4.0)]
)
def test_fla_fuses_the_norm_gate_and_sigmoid(form, name, bound):
    q, k, v, g, beta = tokens()
    raw = g if name == "kda" else g[..., :1]
    a_log, dt_bias = reference.leaves((2,), (raw[0, 0].numel(),))
    x, rate = raw + dt_bias.view(2, -1), a_log.exp()[:, None]
    decay = -rate * F.softplus(x) if bound is None else bound * (rate * x).sigmoid()
    got = getattr(fla, f"{form}_{name}")(
        *(q, 3 * k, v),
        g=raw.squeeze(3),
        beta=beta,
        A_log=a_log,
        dt_bias=dt_bias,
        **({} if bound is None else {"lower_bound": bound}),
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=True,
        output_final_state=True,
    )
    want = reference.attention(F.normalize(q, dim=-1), k, v, decay, 2 * beta.sigmoid())
    assert_same_gradients(got, want, [q, g, beta, a_log, dt_bias])


@FORMS
def test_fla_retention_halves_the_loss_from_head_to_head(form):
    q, k, v, _, _ = tokens(40)
    got = getattr(fla, f"{form}_retention")(q, k, v, output_final_state=True)
    assert_same_gradients(
        got, reference.attention(q, k, v, torch.tensor([31 / 32, 63 / 64]).log()), [k]
    )


def test_fla_normalizes_only_its_chunk_form_by_default_and_resumes():
    q, k, v, _, _ = tokens()
    plain, _ = reference.attention(q.exp(), k.exp(), v)
    assert_near(fla.fused_recurrent_linear_attn(q.exp(), k.exp(), v)[0], plain)
    want = plain / (q.exp() * k.exp().cumsum(1) * 8**-0.5).sum(-1, keepdim=True)
    state, pieces = None, []
    for piece in zip(*(x.split([4, 5], 1) for x in (q.exp(), k.exp(), v)), strict=True):
        o, state = fla.chunk_linear_attn(*piece, initial_state=state, output_final_state=True)
        pieces.append(o)
    assert_same_gradients(
        [torch.cat(pieces, 1), state[1]], [want, k.exp().sum(1, True).double()], [k, v]
    )


def test_fla_normalizes_sums_beyond_the_range_of_float16():
    keys, v = torch.full((1, 200, 1, 8), 16.0).half(), torch.ones(1, 200, 1, 8).half()
    o, _ = fla.chunk_linear_attn(keys, keys, v)
    assert o.dtype == torch.float16
    assert_near(o, v)


def test_fla_reverses_each_packed_sequence():
    q, k, v, g, _ = tokens()
    offsets, order = torch.tensor([0, 3, 3, 8]), [2, 1, 0, 7, 6, 5, 4, 3, 8]
    got = fla.fused_recurrent_gla(
        q, k, v, g, output_final_state=True, reverse=True, cu_seqlens=offsets
    )
    o, final = reference.attention(*(x[:, order] for x in (q, k, v, g)), cu_seqlens=offsets)
    assert_same_gradients(got, [o[:, order], final], [k, g])


def test_fla_delta_product_makes_several_updates_for_each_token():
    (q, _, _, g, _), (_, k, v, _, beta) = tokens(4), tokens(12)
    offsets = torch.tensor([0, 1, 4])
    got = fla.chunk_gated_delta_product(
        q, k, v, g[..., 0], beta, 3, output_final_state=True, cu_seqlens=offsets
    )
    queries, decay = torch.zeros(1, 12, 2, 8), torch.zeros(1, 12, 2)
    queries[:, 2::3], decay[:, ::3] = q, g[..., 0]
    o, final = reference.attention(queries, k, v, decay, beta, cu_seqlens=3 * offsets)
    assert_same_gradients(got, [o[:, 2::3], final], [q, k, g])


@pytest.mark.parametrize(
    ("function", "option"),
    [
        (fla.chunk_gated_delta_rule, "cp_context"),
        (fla.chunk_gated_delta_rule, "head_first"),
        (fla.chunk_gated_delta_rule, "out"),
        (fla.fused_recurrent_gated_delta_rule, "gv"),
        (fla.fused_recurrent_kda, "ssm_state_indices"),
    ],
)
def test_fla_refuses_what_it_cannot_honour(function, option):
    q, k, v, g, beta = tokens()
    with pytest.raises(NotImplementedError, match=option):
        function(q, k, v, g=g, beta=beta, **{option: True})


@pytest.mark.parametrize("name", ["gla", "gated_delta_rule", "kda"])
@pytest.mark.parametrize(("offsets", "v_first"), [(None, False), ([0, 70, 70, 134, 137], True)])
def test_fla_returns_the_state_before_each_chunk(name, offsets, v_first):
    rows, size = (2, 64) if offsets is None else (1, 64 if name == "gla" else 32)
    q, k, v, g, beta = (x.detach() for x in tokens(140, rows, value_dim=5))
    g = g[..., 0] / 8 if name == "gated_delta_rule" else g / 8
    named = dict(g=g) if name == "gla" else dict(g=g, beta=beta, chunk_size=size)
    spans = [(0, *x) for x in pairwise(offsets)] if offsets else [(0, 0, 140), (1, 0, 140)]
    start = torch.randn(len(spans), 2, 8, 5)
    attend = partial(getattr(fla, f"chunk_{name}"), q, k, v, **named, state_v_first=v_first)
    attend = partial(attend, initial_state=start.mT if v_first else start, output_final_state=True)
    attend = partial(attend, cu_seqlens=offsets and torch.tensor(offsets))
    with pytest.raises(ValueError, match="gradients switched off"):
        attend(return_intermediate_states=True)
    with torch.no_grad():
        *results, saved = attend(return_intermediate_states=True)
    for got, want in zip(results, attend(), strict=True):
        assert_near(got, want)

    def state_after(n, row, first, end):
        given = [x[row : row + 1, first:end] for x in (q, k, v, g, beta)][: 5 - (name == "gla")]
        return reference.attention(*given, state=start[n : n + 1])[1] if end > first else start[[n]]

    ends = [(n, *span[:2], end) for n, span in enumerate(spans) for end in range(*span[1:], size)]
    want = torch.cat([state_after(*x).float() for x in ends]).unflatten(0, (rows, -1))
    assert_near(saved.mT if v_first else saved, want)


@FORMS
def test_fla_lightning_decays_by_head_and_layer(form):
    q, k, v, _, _ = tokens()
    got = getattr(fla, f"{form}_lightning_attn")(q, k, v, 1, 4, output_final_state=True)
    assert_same_gradients(got, reference.attention(q, k, v, torch.tensor([0, -3.0])), [q, k, v])


@pytest.mark.parametrize("name", [x for x in fla.__all__ if x.startswith(("fused_c", "parallel"))])
def test_fla_s_other_forms_equal_the_chunked_one(name):
    recurrence = name.removeprefix("fused_chunk_").removeprefix("parallel_")
    inputs = named_inputs("chunk", recurrence, 9) | {"scale": 0.3}
    if name != "parallel_delta_rule":
        inputs["cu_seqlens"] = torch.tensor([0, 4, 9])
    if name.startswith("parallel"):
        with pytest.raises(NotImplementedError, match="output_attentions"):
            getattr(fla, name)(**inputs, output_attentions=True)
    else:
        inputs |= dict(initial_state=torch.randn(2, 2, 8, 8), output_final_state=True)
    want = getattr(fla, f"chunk_{recurrence}")(**inputs)
    torch.testing.assert_close(getattr(fla, name)(**inputs), want, rtol=0, atol=0)


def test_fla_refuses_an_option_that_only_its_other_functions_have():
    q, k, v, _, beta = tokens()
    with pytest.raises(NotImplementedError, match="state_v_first"):
        fla.chunk_delta_rule(q, k, v, beta, state_v_first=True)
    with pytest.raises(NotImplementedError, match="state_v_first"):
        fla.chunk_retention(q, k, v, state_v_first=True)


def named_inputs(form, name, count, dtype=torch.float32, size=8):
    """The tensors for each token that a function takes, by its names."""
    q, k, v, g, beta = (x.detach() for x in tokens(count, 1, size, size))
    inputs = dict(q=q.to(dtype), k=k.to(dtype), v=v.to(dtype))
    if name in ("gla", "kda"):
        inputs["gk" if (form, name) == ("fused_recurrent", "gla") else "g"] = g
    elif name in ("simple_gla", "gated_delta_rule"):
        inputs["g"] = g[..., 0]
    return inputs | ({"beta": beta} if name.endswith(("delta_rule", "kda")) else {})


LINEAR = ["linear_attn", "retention", "simple_gla", "gla"]
FAMILY = pytest.mark.parametrize("name", [*LINEAR, "delta_rule", "gated_delta_rule", "kda"])


@FORMS
@FAMILY
def test_fla_refuses_a_misspelt_keyword(form, name):
    with pytest.raises(TypeError, match="use_qk_l2norm"):
        getattr(fla, f"{form}_{name}")(**named_inputs(form, name, 3), use_qk_l2norm=True)


def test_fla_passes_over_hints_and_options_that_are_off():
    inputs = named_inputs("chunk", "simple_gla", 9)
    got, _ = fla.chunk_simple_gla(**inputs, chunk_size=32, head_first=False, cp_context=None)
    assert torch.equal(got, fla.chunk_simple_gla(**inputs)[0])


@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.parametrize("reverse", [False, True])
def test_fla_writes_its_out(name, reverse):
    attend, out = getattr(fla, f"fused_recurrent_{name}"), torch.empty(1, 9, 2, 8)
    inputs = named_inputs("fused_recurrent", name, 9) | {"reverse": reverse}
    assert attend(**inputs, out=out)[0] is out
    assert torch.equal(out, attend(**inputs)[0])


@pytest.mark.parametrize(
    ("form", "lengths"), [("chunk", [64, 128, 3]), ("fused_recurrent", [1, 1, 5, 70, 1])]
)
@FAMILY
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_under_batch_invariance_fla_survives_the_cuts_of_its_form(form, lengths, name, dtype):
    inputs = named_inputs(form, name, sum(lengths), dtype, 128)
    options = {"output_final_state": True} | ({"normalize": False} if name == "linear_attn" else {})
    if name in ("gla", "kda"):
        options["state_v_first"] = True
    attend, state, pieces = partial(getattr(fla, f"{form}_{name}"), **options), None, []
    before = chunkwise.set_batch_invariant(True)
    try:
        want = attend(**inputs)
        for piece in zip(*(x.split(lengths, 1) for x in inputs.values()), strict=True):
            o, state = attend(**dict(zip(inputs, piece, strict=True)), initial_state=state)
            pieces.append(o)
    finally:
        chunkwise.set_batch_invariant(before)
    assert torch.equal(torch.cat(pieces, 1), want[0])
    assert torch.equal(state, want[1])


def heads_first(*tensors):
    return [x.transpose(1, 2) for x in tensors]


@pytest.mark.parametrize("delta", [False, True])
def test_helion_chunked_uses_a_only_with_beta(delta):
    q, k, v, g, beta = tokens(batch=2)
    a, state = k.flip(3), torch.randn(2, 2, 8, 8)
    given = heads_first(q, k, v, g, beta, a)
    given[4] = given[4] if delta else None
    got = helion.chunked_linear_attn_reference(*given, initial_state=state)
    key, beta = (a, beta) if delta else (k, None)
    want, _ = reference.attention(q, key, v, g, beta, 1, state=state)
    assert_same_gradients(heads_first(got), [want], [q, k, g])


def test_helion_recurrent_computes_in_float32_with_every_option():
    q, k, v, g, beta = (x.bfloat16() for x in tokens())
    a_log, dt_bias = reference.leaves((2,), (16,))
    offsets = torch.tensor([0, 2, 9])
    got = helion.naive_recurrent_reference(
        *heads_first(q, k, v, g, beta), 0.3, a_log, dt_bias, -5.0, True, True, True, offsets
    )
    assert got.dtype == torch.float32
    decay = -5 * (a_log.exp()[:, None] * (g + dt_bias.view(2, 8))).sigmoid()
    q, k = (F.normalize(x.double(), dim=-1) for x in (q, k))
    want, _ = reference.attention(q, k, v, decay, beta.double().sigmoid(), 0.3, offsets)
    assert_same_gradients(heads_first(got), [want], [a_log, dt_bias])


def test_helion_recurrent_carries_on_after_the_last_offset():
    ones = torch.ones(1, 1, 5, 1)
    o = helion.naive_recurrent_reference(*[ones] * 3, 0 * ones, cu_seqlens=torch.tensor([0, 2, 3]))
    assert o.flatten().tolist() == [1, 2, 1, 2, 3]


def test_helion_step_decays_once_and_updates_several_times():
    q, a, v, g, beta = tokens(3, batch=2)
    state, once = torch.randn(2, 2, 8, 8), g * torch.tensor([1, 0, 0])[:, None, None]
    o, final = reference.attention(q, a, v[:, :1].expand_as(v), once, beta, 1, state=state)
    step = heads_first(q[:, 2:], a[:, :1], v[:, :1], g[:, :1].exp(), beta, a)
    got = helion.recurrent_step_reference(
        *step[:3], state, step[3], step[4][:, :, None], step[5][:, :, None]
    )
    assert_same_gradients(got, [*heads_first(o[:, 2:]), final], [a, v, g, beta])


def test_helion_step_takes_a_number_as_its_decay():
    e = torch.ones(1, 1, 1, 1)
    assert [x.item() for x in helion.recurrent_step_reference(2 * e, e, e, 8 * e, 0.5)] == [10, 5]
    assert helion.rel_error(3 * e, 2 * e) == 0.5
