"""Mamba-2 and DeltaProduct from Python: refusals, steps, journals and mamba-ssm's drop-in."""

import pytest
import torch
import torch.nn.functional as F

import chunkwise
from chunkwise.compat import mamba_ssm

GROUPS, HEADS, K, V = 2, 4, 16, 8


@pytest.fixture
def layer(device):
    torch.manual_seed(0)
    shapes = dict(
        x=(2, 20, HEADS, V),
        dt=(2, 20, HEADS),
        B=(2, 20, GROUPS, K),
        C=(2, 20, GROUPS, K),
        D=(HEADS,),
        dt_bias=(HEADS,),
        initial_states=(2, HEADS, V, K),
    )
    return {name: torch.randn(shape, device=device) for name, shape in shapes.items()} | {
        "A": -torch.rand(HEADS, device=device) - 0.1
    }


def recurrence(
    x, dt, A, B, C, D, dt_bias, initial_states, seq_idx=None, softplus=True, limit=(0, torch.inf)
):
    """The output and every token's state, in mamba-ssm's layout."""
    dt = (F.softplus(dt + dt_bias) if softplus else dt + dt_bias).clamp(*limit)
    B, C = (part.repeat_interleave(HEADS // GROUPS, 2) for part in (B, C))
    states = [initial_states]
    for t in range(x.shape[1]):
        kept = (dt[:, t] * A).exp()
        if seq_idx is not None and t > 0:
            kept = kept * (seq_idx[:, t] == seq_idx[:, t - 1])[:, None]
        written = (dt[:, t, :, None] * x[:, t])[..., None] * B[:, t, :, None]
        states.append(kept[..., None, None] * states[-1] + written)
    states = torch.stack(states[1:], 1)
    return (states * C[..., None, :]).sum(-1) + D[:, None] * x, states


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-4 * float(want.detach().abs().max()))


@pytest.mark.parametrize("softplus", [True, False])
@pytest.mark.parametrize("packed", [True, False])
def test_the_scan_has_upstream_s_results_and_gradients(layer, device, softplus, packed):
    leaves = [x.requires_grad_() for x in layer.values()]
    ids = (
        torch.tensor([[0] * 7 + [1] * 13, [0] + [1] * 18 + [2]], device=device) if packed else None
    )
    got = mamba_ssm.mamba_chunk_scan_combined(
        **layer,
        chunk_size=64,
        seq_idx=ids,
        dt_softplus=softplus,
        dt_limit=(0.1, 1.5),
        return_final_states=True,
    )
    y, states = recurrence(**layer, seq_idx=ids, softplus=softplus, limit=(0.1, 1.5))
    want, upstream = (y, states[:, -1]), [torch.randn_like(x) for x in got]
    gradients = [torch.autograd.grad(results, leaves, upstream) for results in (got, want)]
    for ours, theirs in zip((*got, *gradients[0]), (*want, *gradients[1]), strict=True):
        assert_close(ours, theirs)


def test_a_compiled_scan_keeps_sequences_apart_without_waiting(layer, device):
    ids = (torch.arange(40, device=device) // 7).view(2, 20)
    scan = torch.compile(mamba_ssm.mamba_chunk_scan_combined, fullgraph=True, backend="eager")
    got = scan(**layer, chunk_size=64, seq_idx=ids, dt_softplus=True)
    assert_close(got, recurrence(**layer, seq_idx=ids)[0])


def test_varlen_states_are_those_at_the_end_of_each_sequence(layer, device):
    layer = {name: x[:1] if x.ndim > 1 else x for name, x in layer.items()}
    ids, offsets = (
        torch.tensor([[0] * 7 + [1] * 13], device=device),
        torch.tensor([0, 7, 20], device=device),
    )
    y, each = mamba_ssm.mamba_chunk_scan_combined(
        **layer,
        chunk_size=64,
        seq_idx=ids,
        cu_seqlens=offsets,
        dt_softplus=True,
        return_varlen_states=True,
    )
    want, states = recurrence(**layer, seq_idx=ids)
    assert_close(y, want)
    assert_close(each, states[0, [6, 19]])


def step_arguments(layer):
    x, dt, B, C = (layer[name][:, 0] for name in ("x", "dt", "B", "C"))
    dt, D, bias = (
        part[..., None].expand(*part.shape, V) for part in (dt, layer["D"], layer["dt_bias"])
    )
    return dict(
        x=x, dt=dt, A=layer["A"][:, None, None].expand(-1, V, K), B=B, C=C, D=D, dt_bias=bias
    )


def test_the_step_updates_the_named_states_and_refuses_mamba_1(layer, device):
    want, states = recurrence(**layer)
    pool = torch.cat([layer["initial_states"].flip(0), torch.ones(1, HEADS, V, K, device=device)])
    arguments, indices = step_arguments(layer), torch.tensor([1, 0], device=device)
    y = mamba_ssm.selective_state_update(
        pool, **arguments, dt_softplus=True, state_batch_indices=indices
    )
    assert_close(y, want[:, 0])
    assert_close(pool[indices], states[:, 0])
    assert (pool[2] == 1).all()
    with pytest.raises(NotImplementedError, match="`A` must be one value for each head"):
        mamba_ssm.selective_state_update(pool[:2], **arguments | {"A": arguments["A"].contiguous()})


@pytest.mark.parametrize("norm_before_gate", [True, False])
def test_the_whole_layer_is_its_parts(layer, device, norm_before_gate):
    inner, mixed = HEADS * V, HEADS * V + 2 * GROUPS * K
    shapes = (2, 20, 6 + inner + mixed + HEADS), (mixed, 4), (mixed,), (inner,), (5, 3 + inner)
    projected, taps, bias, weight, out_weight = (torch.randn(x, device=device) for x in shapes)
    got = mamba_ssm.mamba_split_conv1d_scan_combined(
        projected, taps, bias, layer["dt_bias"], layer["A"], layer["D"], 64,
        layer["initial_states"], rmsnorm_weight=weight, outproj_weight=out_weight, headdim=V,
        ngroups=GROUPS, norm_before_gate=norm_before_gate,
    )  # fmt: skip
    gate, values, z, xbc, dt = projected.split([3, 3, inner, mixed, HEADS], 2)
    xbc, _ = chunkwise.causal_conv(xbc, taps, bias, activation="silu")
    x, B, C = (
        part.unflatten(2, (-1, size))
        for part, size in zip(xbc.split(inner, 2), (V, K, K), strict=True)
    )
    y = recurrence(**layer | dict(x=x, B=B, C=C, dt=dt))[0].flatten(2)
    before, after = (1, F.silu(z)) if norm_before_gate else (F.silu(z), 1)
    y = F.rms_norm((y * before).unflatten(2, (GROUPS, -1)), [inner // GROUPS], eps=1e-6).flatten(2)
    assert_close(got, torch.cat([values * F.silu(gate), y * weight * after], 2) @ out_weight.T)


def native(layer, tokens=slice(None)):
    gate = chunkwise.Gate(layer["A"].neg().log(), layer["dt_bias"], scales_values=True)
    q, k, v, dt = (layer[name][:, tokens] for name in ("C", "B", "x", "dt"))
    return dict(q=q, k=k, v=v, log_decay=dt, gate=gate, skip=layer["D"], scale=1.0)


def test_a_journal_serves_prompts_steps_and_rejected_drafts(layer, device):
    want, states = recurrence(**layer)
    pool = layer["initial_states"].clone().mT
    journal = chunkwise.Journal(pool, GROUPS, torch.float32, length=8)
    for start, stop, rejected in [(0, 1, 0), (1, 11, 0), (11, 15, 0), (13, 19, 2), (19, 20, 0)]:
        state = chunkwise.Pool(
            pool, journal=journal, rewind=torch.full((2,), rejected, device=device)
        )
        o, _ = chunkwise.linear_attention(**native(layer, slice(start, stop)), state=state)
        assert_close(o, want[:, start:stop])
    journal.flush()
    assert_close(pool.mT, states[:, -1])


@pytest.mark.parametrize("updates", [None, 3])
def test_a_step_splits_channels_from_the_values_on_and_norms_groups(layer, device, updates):
    count, each = updates or 1, () if updates is None else (updates,)
    widths = count * HEADS * V, count * GROUPS * K, GROUPS * K
    shapes = (
        (2, 2, sum(widths)),
        (sum(widths), 4),
        (2, 2, GROUPS, 2 * V),
        (GROUPS, 2 * V),
        (2, sum(widths), 3),
    )
    x, taps, z, weight, history = (torch.randn(shape, device=device) for shape in shapes)
    options = {name: x for name, x in native(layer, slice(2)).items() if name not in "qkv"}
    if updates:
        options |= dict(
            skip=None, beta=torch.rand(2, 2, updates, HEADS, device=device), normalize_qk=True
        )
    mixed, _ = chunkwise.causal_conv(x, taps, activation="silu", state=history)
    sizes = (*each, HEADS, V), (*each, GROUPS, K), (GROUPS, K)
    v, k, q = (
        part.unflatten(2, size) for part, size in zip(mixed.split(widths, 2), sizes, strict=True)
    )
    states = layer["initial_states"].mT
    o, final = chunkwise.linear_attention(q, k, v, **options, state=states, return_state=True)
    y = chunkwise.decode_step(
        x, taps, z, conv_state=chunkwise.Pool(history), state=chunkwise.Pool(states), **options,
        channel_order="vkq", norm_weight=weight, norm_gate_first=True,
    )  # fmt: skip
    assert_close(y, chunkwise.gated_rms_norm(o.view(z.shape), z, weight, gate_first=True))
    assert_close(states, final)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(dt_limit=(0.2, 0.1)), "`dt_limit` must be a pair with 0 <= least <= greatest"),
        (dict(dt_limit=(-1, 1)), "`dt_limit` must be a pair with"),
        (dict(dt_limit=0.1), "`dt_limit` must be a pair of numbers"),
        (dict(scales_values=True, lower_bound=-5.0), "`lower_bound` must be left out"),
    ],
)
def test_a_bad_gate_is_refused_by_name(layer, fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        chunkwise.linear_attention(**native(layer) | {"gate": chunkwise.Gate(layer["D"], **fields)})


def test_what_does_not_go_with_several_updates_is_refused_by_name(device):
    q, states = torch.ones(1, 2, 1, 4, device=device), torch.zeros(1, 1, 4, 4, device=device)
    k, beta = q[:, :, None].expand(-1, -1, 2, -1, -1), torch.ones(1, 2, 2, 1, device=device)
    pool = chunkwise.Pool(states, journal=chunkwise.Journal(states, 1, q.dtype))
    for changes, message in [
        (dict(beta=None), "`beta` must be given where k has an axis of updates"),
        (dict(beta=beta[:, :, 0]), r"`beta` must have shape \[B, T, n, HV\] = \[1, 2, 2, 1\]"),
        (dict(v=q), r"`v` must have shape \[B, T, n, HV, V\]"),
        (dict(k=k[:, :, :1].expand(-1, -1, 5, -1, -1)), "with n from 1 to 4"),
        (dict(skip=q[0, 0, :, 0]), "`skip` must be left out"),
        (dict(state=pool), "`journal` must be given only with one update a token"),
    ]:
        with pytest.raises(ValueError, match=message):
            chunkwise.linear_attention(**dict(q=q, k=k, v=k, beta=beta) | changes)
