"""`chunkwise.compat.mamba_ssm` beside mamba-ssm's own Triton kernels, which need a GPU."""

import importlib
import importlib.util
import sys

import pytest
import torch

from chunkwise.compat import mamba_ssm as ours

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

GROUPS, HEADS, K, V, TOKENS = 8, 64, 128, 64, 1024
LENGTHS = [300, 1, 467, 256]


def upstream(name):
    """One module of kernels. The package's own `__init__` would import its compiled library."""
    if "mamba_ssm" not in sys.modules:
        spec = importlib.util.find_spec("mamba_ssm")
        sys.modules["mamba_ssm"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"mamba_ssm.ops.triton.{name}")


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def layer(*rows):
    return dict(
        x=normal(*rows, HEADS, V),
        dt=normal(*rows, HEADS),
        A=-torch.logspace(-2, 1, HEADS, device="cuda"),
        B=normal(*rows, GROUPS, K),
        C=normal(*rows, GROUPS, K),
        D=normal(HEADS, dtype=torch.float32),
        dt_bias=torch.linspace(-5, -2, HEADS, device="cuda"),
    )


def sequence_ids():
    return torch.repeat_interleave(torch.tensor(LENGTHS, device="cuda")).int()[None]


def assert_agree(name, got, want):
    """Each side rounds to bf16 in its own places."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype), name
    error = (got.double() - want.double()).norm() / want.double().norm()
    assert error < 2e-2, f"{name}: {error:.1e}"


def assert_agree_with_gradients(theirs, name, inputs, **options):
    leaves = [x.requires_grad_() for x in inputs.values()]
    sides = [getattr(module, name)(**inputs, **options) for module in (ours, theirs)]
    sides = [results if isinstance(results, tuple) else (results,) for results in sides]
    incoming = [torch.randn_like(x) for x in sides[1]]
    got, want = ([*results, *torch.autograd.grad(results, leaves, incoming)] for results in sides)
    names = [f"result {n}" for n in range(len(incoming))] + [f"the gradient of {x}" for x in inputs]
    for triple in zip(names, got, want, strict=True):
        assert_agree(*triple)


@pytest.mark.parametrize("packed", [False, True])
def test_the_scan_and_every_gradient(packed):
    inputs, options = layer(1 if packed else 2, TOKENS), dict(chunk_size=128, dt_softplus=True)
    if packed:
        inputs["z"] = normal(1, TOKENS, HEADS, V)
        options |= dict(seq_idx=sequence_ids(), dt_limit=(0.005, 0.1))
    else:
        inputs["initial_states"] = normal(2, HEADS, V, K, dtype=torch.float32)
    theirs = upstream("ssd_combined")
    assert_agree_with_gradients(
        theirs, "mamba_chunk_scan_combined", inputs, return_final_states=True, **options
    )


def test_the_state_of_each_packed_sequence():
    offsets = torch.tensor([0, *LENGTHS], device="cuda").cumsum(0).int()
    arguments = layer(1, TOKENS) | dict(seq_idx=sequence_ids(), cu_seqlens=offsets)
    got, want = (
        module.mamba_chunk_scan_combined(
            **arguments, chunk_size=128, dt_softplus=True, return_varlen_states=True
        )
        for module in (ours, upstream("ssd_combined"))
    )
    assert_agree("y", got[0], want[0])
    assert_agree("states", got[1].float(), want[1].float())


def test_a_step_on_a_pool():
    step = layer(3)
    for name in "dt", "A", "D", "dt_bias":
        step[name] = step[name][..., None].expand(*step[name].shape, V)
    step["A"] = step["A"][..., None].expand(-1, -1, K)
    step |= dict(z=normal(3, HEADS, V), state_batch_indices=torch.tensor([4, 0, 2], device="cuda"))
    pools = normal(5, HEADS, V, K, dtype=torch.float32).repeat(2, 1, 1, 1, 1)
    got, want = (
        module.selective_state_update(pool, **step, dt_softplus=True)
        for module, pool in zip((ours, upstream("selective_state_update")), pools, strict=True)
    )
    assert_agree("y", got, want)
    assert_agree("states", *pools)


@pytest.mark.parametrize("norm_before_gate", [False, True])
def test_the_gated_norm_and_its_gradients(norm_before_gate):
    width = HEADS * V
    inputs = dict(x=normal(2, 100, width), weight=normal(width), z=normal(2, 100, width))
    options = dict(bias=None, group_size=width // GROUPS, norm_before_gate=norm_before_gate)
    assert_agree_with_gradients(upstream("layernorm_gated"), "rmsnorm_fn", inputs, **options)
