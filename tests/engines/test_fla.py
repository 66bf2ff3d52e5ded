"""flash-linear-attention's layers and models under `patch_fla`, against its own Triton kernels."""

import contextlib
import sys
import types

import pytest
import torch
from interpreter import DEVICE

# isort: split
import fla.layers
import fla.models
import fla.ops
import torch.distributed as dist
from fla.models.utils import Cache
from fla.modules.causal_conv1d import causal_conv1d
from fla.ops.cp import build_cp_context

import chunkwise

LAYERS = {
    "GatedDeltaNet": dict(head_dim=32),
    "KimiDeltaAttention": dict(head_dim=32),
    "GatedDeltaProduct": dict(head_dim=32),
    "DeltaNet": {},
    "GatedLinearAttention": dict(use_short_conv=True),
    "MultiScaleRetention": {},
}


@pytest.fixture(autouse=True)
def on_the_device(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.cpu, "device", lambda _: contextlib.nullcontext(), raising=False)
    with torch.device(DEVICE):
        yield


def assert_near(got, want, tolerance=1e-2):
    assert (got.float() - want.float()).norm() <= tolerance * want.float().norm()


def delta_inputs(tokens=20, heads=1):
    q, k, v = torch.randn(3, 1, tokens, heads, 32).half()
    g, beta = torch.rand(2, 1, tokens, heads)
    return dict(q=q, k=k, v=v, g=-g / 8, beta=beta, use_qk_l2norm_in_kernel=True)


def train_and_decode(layer, x):
    """The outputs and gradients of packed training, and then the outputs of padded decoding."""
    y = layer.train()(x.flatten(0, 1)[None], cu_seqlens=torch.tensor([0, 66, 72]))[0]
    gradients = torch.autograd.grad(y.float().square().sum(), list(layer.parameters()))
    mask, cache, pieces = torch.arange(12) >= torch.tensor([[0], [3]]), Cache(), []
    with torch.no_grad():
        for start, end in (0, 10), (10, 11), (11, 12):
            options = dict(attention_mask=mask[:, :end], past_key_values=cache, use_cache=True)
            pieces.append(layer.eval()(x[:, start:end], **options)[0])
    return y, torch.cat(pieces, 1), *gradients


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_trains_and_decodes_as_with_fla_s_kernels(name):
    layer = getattr(fla.layers, name)(hidden_size=64, num_heads=2, layer_idx=0, **LAYERS[name])
    layer, x = layer.half(), torch.randn(2, 36, 64).half()
    with chunkwise.patch_fla() as patch, chunkwise.trace() as calls:
        got = train_and_decode(layer, x)
        assert "on chunkwise" in patch.report(layer) and "fla's code" not in patch.report(layer)
    assert sum(call.op == "linear_attention" for call in calls) == 4
    with chunkwise.trace() as calls:
        want = train_and_decode(layer, x)
    assert not calls
    for pair in zip(got, want, strict=True):
        assert_near(*pair, 2e-2)


@pytest.mark.quick
def test_a_model_with_the_default_heads_trains_and_generates():
    sizes = dict(hidden_size=32, num_heads=1, num_hidden_layers=1, vocab_size=64)
    sizes["fuse_cross_entropy"] = DEVICE == "cuda"
    model = fla.models.GatedDeltaNetForCausalLM(fla.models.GatedDeltaNetConfig(**sizes))
    ids = torch.randint(3, 64, (1, 6))
    with chunkwise.patch_fla(), chunkwise.trace() as calls:
        model(ids, labels=ids).loss.backward()
        options = dict(max_new_tokens=2, min_new_tokens=2, output_logits=True)
        made = model.eval().generate(ids, **options, return_dict_in_generate=True)
        assert_near(torch.stack(made.logits, 1), model(made.sequences).logits[:, 5:7], 2e-3)
    assert all(x.grad.isfinite().all() and x.grad.any() for x in model.parameters())
    assert sum(call.op == "linear_attention" for call in calls) == 4


@pytest.mark.quick
def test_references_from_before_and_during_the_patch_follow_it(monkeypatch):
    program = types.ModuleType("program")
    program.attend, kept = fla.ops.fused_recurrent_gdn, [fla.ops.chunk_gated_delta_rule]
    monkeypatch.setitem(sys.modules, "program", program)
    inputs, stock = delta_inputs(), program.attend
    with chunkwise.patch_fla() as patch, chunkwise.trace() as calls:
        kept.append(fla.ops.fused_recurrent_gated_delta_rule)
        ours = [attend(**inputs)[0] for attend in (program.attend, *kept)]
    assert len(calls) == 3 and "program.attend" in patch.replaced and program.attend is stock
    with chunkwise.trace() as calls:
        for got, attend in zip(ours[1:], kept, strict=True):
            assert_near(got, attend(**inputs)[0])
    assert not calls


@pytest.mark.quick
def test_a_refused_call_runs_fla_s_code_and_is_reported():
    inputs = delta_inputs(3)
    del inputs["g"]
    inputs["gv"] = -torch.rand(1, 3, 1, 32)
    want, _ = fla.ops.fused_recurrent_gated_delta_rule(**inputs)
    dispatched = fla.ops.parallel_simple_gla
    with chunkwise.patch_fla() as patch, chunkwise.trace() as calls:
        got, _ = fla.ops.fused_recurrent_gated_delta_rule(**inputs)
        _, scores = dispatched(inputs["q"], inputs["k"], inputs["v"], output_attentions=True)
        report = patch.report(fla.layers.HGRNAttention(hidden_size=32))
    assert torch.equal(got, want) and scores.shape == (1, 1, 3, 3) and not calls
    assert "ran fla's code: `gv` is not supported" in report
    assert "HGRNAttention: chunk_hgrn, fused_recurrent_hgrn on fla's code" in report
    for route in chunkwise._engines.fla._routes.values():
        route.refusals.clear()


@pytest.mark.skipif(DEVICE != "cuda", reason="no CUDA device")
def test_an_earlier_call_s_bad_index_is_no_refusal():
    inputs = delta_inputs()
    with chunkwise.patch_fla(), pytest.raises(ValueError, match="an earlier call"):
        fla.ops.chunk_gated_delta_rule(**inputs, cu_seqlens=torch.tensor([0, 99]))
        torch.cuda.synchronize()
        fla.ops.chunk_gated_delta_rule(**inputs)


@torch.no_grad()
def test_intermediate_states_are_fla_s():
    options = dict(cu_seqlens=torch.tensor([0, 70, 75]), output_final_state=True, chunk_size=32)
    options |= delta_inputs(75) | dict(state_v_first=True, return_intermediate_states=True)
    want = fla.ops.chunk_gated_delta_rule(**options)
    with chunkwise.patch_fla():
        got = fla.ops.chunk_gated_delta_rule(**options)
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert_near(ours, theirs)


def split_over_ranks(rank, meeting_file):
    dist.init_process_group("gloo", f"file://{meeting_file}", rank=rank, world_size=3)
    torch.manual_seed(1)
    # A sequence that passes through a rank, and one that ends where a rank does.
    for offsets in [0, 3, 20, 24], [0, 8, 13, 24]:
        offsets, own = torch.tensor(offsets), slice(8 * rank, 8 * rank + 8)
        context = build_cp_context(offsets, dist.group.WORLD, conv1d_kernel_size=4)
        x, weight, whole = torch.randn(1, 24, 5), torch.randn(5, 4), delta_inputs(24)
        local = {name: x[:, own] if torch.is_tensor(x) else x for name, x in whole.items()}
        with chunkwise.patch_fla():
            want, _ = fla.ops.chunk_gated_delta_rule(**whole, cu_seqlens=offsets)
            got, _ = fla.ops.chunk_gated_delta_rule(**local, cp_context=context)
            assert_near(got, want[:, own], 2e-3)
            want, _ = causal_conv1d(x, weight, activation="swish", cu_seqlens=offsets)
            got, _ = causal_conv1d(x[:, own], weight, activation="swish", cp_context=context)
            assert torch.equal(got, want[:, own])


@pytest.mark.skipif(DEVICE != "cpu", reason="it would need three GPUs")
def test_fla_s_context_means_the_same_as_a_group(tmp_path):
    torch.multiprocessing.spawn(split_over_ranks, (tmp_path / "store",), 3)
