import sys
import types
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import chunkwise
import reference
from chunkwise.compat import causal_conv1d, fla, lfm3, mindspeed, mmgp, tokenspeed
from reference import assert_near, assert_same_gradients, leaves

pytestmark = pytest.mark.usefixtures("device")


def randn(*shapes):
    return [torch.randn(shape) for shape in shapes]


def test_causal_conv1d_fn_is_channel_first_with_states():
    inputs = x, weight, bias, state = leaves((2, 6, 9), (6, 4), (6,), (2, 6, 3))
    target = torch.empty(2, 3, 6).mT
    y, final = causal_conv1d.causal_conv1d_fn(x, weight, bias, None, state, True, target, "swish")
    assert final is target
    want = reference.conv(x.mT, weight, bias, True, state=state)
    assert_same_gradients([y.mT, final], want, inputs)


def test_causal_conv1d_fn_gives_zero_under_a_negative_id():
    inputs = x, weight, bias = leaves((1, 6, 9), (6, 4), (6,))
    ids = torch.tensor([[0, 0, 1, 1, 1, 1, -1, -1, -1]], dtype=torch.int32)
    want, _ = reference.conv(x.mT, weight, bias, cu_seqlens=torch.tensor([0, 2, 6]))
    assert_same_gradients([causal_conv1d.causal_conv1d_fn(x, weight, bias, ids).mT], [want], inputs)


def test_causal_conv1d_update_picks_slots_and_skips_negative_ones():
    x, weight, slots = randn((3, 6), (6, 4), (5, 6, 4))
    want_slots, indices = slots.clone(), torch.tensor([4, -1, 1], dtype=torch.int32)
    want, want_slots[[4, 1]] = (
        result.float() for result in reference.conv(x[::2, None], weight, state=slots[[4, 1]])
    )
    y = causal_conv1d.causal_conv1d_update(x, slots, weight, conv_state_indices=indices)
    assert_near(y[::2], want[:, 0])
    assert not y[1].any()
    assert torch.equal(slots, want_slots)


def test_causal_conv1d_update_writes_a_ring_from_the_given_position():
    rings = torch.tensor([[[30.0, 40, 50, 10, 20]], [[10, 20, 30, 40, 50]]])
    x, lengths = torch.tensor([[[1.0, 2, 3]]] * 2), torch.tensor([13, 5], dtype=torch.int32)
    y = causal_conv1d.causal_conv1d_update(x, rings, torch.ones(1, 3), cache_seqlens=lengths)
    assert y.tolist() == [[[91, 53, 6]]] * 2
    assert rings.tolist() == [[[3, 40, 50, 1, 2]], [[1, 2, 3, 40, 50]]]


@pytest.mark.parametrize("slots", [[2, -1, 0], [-1, -1, -1], [-1, 1, -1]])
def test_an_update_finds_its_rings_in_a_pool(slots):
    x, pool, weight = torch.randn(3, 4, 2), torch.randn(3, 4, 5), torch.randn(4, 3)
    lengths, want_pool, want = torch.tensor([4, 1, 13]), pool.clone(), torch.zeros_like(x)
    update = partial(causal_conv1d.causal_conv1d_update, weight=weight)
    for row, slot in enumerate(slots):
        if slot >= 0:
            ring = want_pool[slot : slot + 1]
            want[[row]] = update(x[[row]], ring, cache_seqlens=lengths[[row]])
    got = update(x, pool, cache_seqlens=lengths, conv_state_indices=torch.tensor(slots))
    assert torch.equal(got, want) and torch.equal(pool, want_pool)
    with pytest.raises(ValueError, match="slot"):
        update(x, pool, cache_seqlens=lengths, conv_state_indices=torch.tensor([3, -1, -1]))
        chunkwise.check()
    assert torch.equal(pool, want_pool)


def test_varlen_states_are_each_sequence_s_last_inputs():
    x = torch.arange(1.0, 8)[:, None] * torch.tensor([1, 10])
    states = causal_conv1d.causal_conv1d_varlen_states(x, torch.tensor([0, 4, 4, 6]), 3)
    assert states[:, 0].tolist() == [[2, 3, 4], [0, 0, 0], [0, 5, 6]]
    assert torch.equal(states[:, 1], 10 * states[:, 0]) and states.stride(1) == 1
    assert not causal_conv1d.causal_conv1d_varlen_states(x[:0], torch.tensor([0, 0]), 3).any()


def test_an_update_runs_with_gradients_on_but_has_none_to_give():
    state, weight = torch.ones(1, 1, 3), torch.ones(1, 4, requires_grad=True)
    y = causal_conv1d.causal_conv1d_update(torch.full((1, 1), 2.0), state, weight)
    assert (y.tolist(), state.tolist(), state.requires_grad) == ([[5]], [[[1, 1, 2]]], False)
    with pytest.raises(NotImplementedError, match="in place has no backward"):
        y.sum().backward()


@pytest.mark.parametrize("cu_seqlens", [None, [0, 2, 9]])
def test_fla_and_mindspeed_return_a_state_as_long_as_the_taps(cu_seqlens):
    cu_seqlens = cu_seqlens and torch.tensor(cu_seqlens)
    inputs = x, weight, bias, residual = leaves((1, 9, 6), (6, 4), (6,), (1, 9, 6))
    zeros = torch.zeros(2, 6, 4)
    for got in (
        fla.causal_conv1d(x, weight, bias, residual, None, True, "swish", "cuda", cu_seqlens),
        mindspeed.CausalConv1dFunction.apply(
            x, weight.T, bias, residual, None, "swish", cu_seqlens, True
        ),
    ):
        want = reference.conv(x, weight, bias, True, residual, 1, cu_seqlens, zeros)
        assert_same_gradients(got, want, inputs)


def test_fla_conv_takes_heads_and_ids():
    x, weight, residual = randn((1, 5, 2, 3), (6, 4), (1, 5, 2, 3))
    ids = torch.tensor([[0, 0, 1, 1, 1]])
    with pytest.raises(NotImplementedError, match="seq_idx"):
        fla.causal_conv1d(x, weight, seq_idx=ids)
    y, final = fla.causal_conv1d(x, weight, None, residual, backend="cuda", seq_idx=ids)
    want, _ = reference.conv(x.flatten(2), weight, cu_seqlens=torch.tensor([0, 2, 5]))
    assert final is None
    assert_near(y, want.view(x.shape) + residual)


@pytest.mark.parametrize("shape", [(3, 6), (3, 1, 6), (1, 3, 6), (3, 1, 2, 3)])
def test_fla_update_takes_each_layout_of_one_token(shape):
    x, residual, weight, bias, cache = randn((3, 1, 6), (3, 1, 6), (6, 4), (6,), (3, 6, 4))
    want, final = reference.conv(x, weight, bias, True, residual, state=cache)
    got = fla.causal_conv1d_update(x.view(shape), cache, residual.view(shape), weight, bias, "silu")
    assert_near(got[0], want.view(shape))
    assert got[1] is cache
    assert torch.equal(cache, final.float())


def test_fla_norm_takes_swish_a_flat_gate_and_prenorm():
    x, gate, weight = (x.bfloat16() for x in randn((2, 3, 8), (6, 8), (8,)))
    y, kept = fla.rms_norm_gated(x, gate, weight, None, prenorm=True, residual_in_fp32=True, eps=1)
    assert_near(y, reference.gated_norm(x, gate.view(x.shape), weight, eps=1))
    assert kept.dtype == torch.float32
    assert torch.equal(kept, x.float())


@pytest.mark.parametrize(
    ("ids", "offsets"),
    [
        ([], [0, 9]),
        ([4, 4, 5], [0, 6, 8, 9]),
        ([-1, -1, 5], [0, 8, 9]),
        ([3] * 4 + [4] * 8, [0, 1, 9]),
    ],
)
def test_lfm3_aligns_ids_to_the_right_end(ids, offsets):
    x, weight, bias = randn((1, 9, 6), (6, 7), (6,))
    y = lfm3.lfm3_causal_conv1d(x.mT, weight, bias, torch.tensor([ids], dtype=torch.int32))
    assert y.is_contiguous()
    assert_near(y.mT, reference.conv(x, weight, bias, cu_seqlens=torch.tensor(offsets))[0])


@pytest.mark.parametrize("length", [6, 7])
def test_lfm3_steps_continue_a_prefill_to_the_bit(length):
    x, weight, bias = (x.bfloat16() for x in randn((2, 16, 11), (16, 7), (16,)))
    whole, state = lfm3.lfm3_causal_conv1d(x, weight, bias), x[..., 8 - length : 8].clone()
    for t in range(8, 11):
        y = lfm3.lfm3_causal_conv1d_update(x[..., t, None], state, weight, bias)
        assert y.is_contiguous()
        assert torch.equal(y, whole[..., t, None])
    assert torch.equal(state, x[..., -length:])


def test_lfm3_can_be_used_only_for_its_own_case():
    x, weight = randn((1, 4, 3), (4, 7))
    assert not lfm3.can_use_lfm3_conv(x, weight)
    with torch.no_grad():
        assert lfm3.can_use_lfm3_conv(x, weight)
        assert not lfm3.can_use_lfm3_conv(x, weight[:, :4])
        assert not lfm3.can_use_lfm3_conv(x, weight.half())
        assert not lfm3.can_use_lfm3_conv(x.double(), weight.double())
        assert not lfm3.can_use_lfm3_conv(x.to("meta"), weight.to("meta"))


def test_tokenspeed_takes_one_min_p_per_row():
    probs = torch.tensor([[0.75, 0.25]] * 2)
    got = tokenspeed.min_p_renorm_prob(probs, torch.tensor([0.5, 0.25]), enable_pdl=True)
    assert got.tolist() == [[1, 0], [0.75, 0.25]]


def test_mmgp_rows_are_columns_of_one_projection():
    x, weight, bias = randn((5, 8), (4 * 3 * 2, 8), (4 * 3 * 2,))
    want = F.linear(x.double(), weight.double(), bias.double())[:, [8, 9, 14, 15]]
    assert_near(mmgp.rows(x, weight, bias, 1, 3, 2, 2, 6), want)


def test_mmgp_is_available_for_half_types_on_a_gpu():
    assert mmgp.available(torch.bfloat16, 128) == torch.cuda.is_available()
    assert not mmgp.available(torch.float64, 128)
    assert not mmgp.available(torch.bfloat16, -128)


def test_mmgp_registers_or_says_what_is_missing(monkeypatch):
    package, registered = types.ModuleType("mmgp"), []
    package.__path__ = []
    monkeypatch.setitem(sys.modules, "mmgp", package)
    with pytest.raises(ImportError, match=r"`mmgp.row_views`, but the installed mmgp lacks it"):
        mmgp.register()
    module = types.SimpleNamespace(register_kernel=lambda *given: registered.extend(given))
    monkeypatch.setitem(sys.modules, "mmgp.row_views", module)
    mmgp.register()
    assert registered == [mmgp.rows, mmgp.available]


def refused(error, name, function, *arguments):
    """A tuple stands for a tensor of that shape."""
    with pytest.raises(error, match=f"`{name}`"):
        function(*(torch.ones(x) if isinstance(x, tuple) else x for x in arguments))


def test_lfm3_refuses_other_widths_and_states():
    refused(ValueError, "weight", lfm3.lfm3_causal_conv1d, (1, 2, 5), (2, 4))
    refused(ValueError, "x", lfm3.lfm3_causal_conv1d, (2, 5), (2, 7))
    update = lfm3.lfm3_causal_conv1d_update
    refused(ValueError, "hidden_states", update, (1, 2, 2), (1, 2, 7), (2, 7))
    refused(ValueError, "conv_state", update, (1, 2, 1), (1, 2, 8), (2, 7))
    refused(ValueError, "state", update, (1, 2, 1), (3, 2, 7), (2, 7))
    refused(TypeError, "conv_state", update, (1, 2, 1), None, (2, 7))


def test_mindspeed_refuses_the_native_weight_and_state():
    conv = mindspeed.causal_conv1d
    refused(ValueError, "weight", conv, (1, 5, 2), (2, 4))
    refused(ValueError, "initial_state", conv, (1, 5, 2), (4, 2), None, None, (1, 2, 3))


def test_fla_refuses_what_it_cannot_honour():
    conv, update, norm = fla.causal_conv1d, fla.causal_conv1d_update, fla.rms_norm_gated
    refused(TypeError, "weight", conv, (1, 5, 2))
    refused(ValueError, "backend", conv, (1, 5, 2), (2, 4), *[None] * 5, "tpu")
    refused(
        NotImplementedError,
        "cp_context",
        conv,
        (1, 5, 2),
        (2, 4),
        *[None] * 5,
        "cuda",
        *[None] * 3,
        object(),
    )
    refused(ValueError, "x", update, (2, 3, 2), (6, 2, 4), None, (2, 4))
    refused(ValueError, "cache", update, (1, 2), (1, 2, 3), None, (2, 4))
    refused(NotImplementedError, "bias", norm, (2, 4), (2, 4), (4,), (4,))
    refused(NotImplementedError, "residual", norm, (2, 4), (2, 4), None, None, "silu", (2, 4))


def test_causal_conv1d_update_refuses_no_state_and_rings_in_slots():
    update, _required = causal_conv1d.causal_conv1d_update, [(1, 2), (1, 2, 3), (2, 4)]
    refused(TypeError, "state", update, (1, 2), None, (2, 4))


def test_tokenspeed_refuses_one_min_p_for_several_rows():
    refused(ValueError, "min_p", tokenspeed.min_p_renorm_prob, (2, 5), (1,))


def test_mmgp_refuses_rows_that_are_not_whole_heads_of_a_slot():
    refused(ValueError, "slot", mmgp.rows, (1, 4), (12, 4), None, 3, 3, 2, 0, 2)
    refused(ValueError, "start", mmgp.rows, (1, 4), (12, 4), None, 0, 3, 2, 1, 2)
    refused(ValueError, "head_dim", mmgp.rows, (1, 4), (12, 4), None, 0, 3, 0, 0, 0)
