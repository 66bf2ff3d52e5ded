"""SGLang's Gated DeltaNet back end with the plugin, against the same with its Triton kernels.

The back end, its pools and the layer are SGLang's. The runner is that of SGLang's own test kit.
These run on the CPU only: on a GPU, SGLang needs its compiled library, which is for another torch.
"""

import os
from contextlib import nullcontext
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import tomllib
import torch
from interpreter import DEVICE

# isort: split
from sglang.srt import plugins
from sglang.test.kits.attention_unittest.attention_methods import gdn_attention as kit

import chunkwise
from chunkwise._engines import sglang as plugin

SLOTS, KEY_HEADS, HEADS, DIM = 6, 2, 4, 32
CHANNELS = (2 * KEY_HEADS + HEADS) * DIM
Mode = kit.ForwardMode

# SGLang's Triton functions select their tensors' device first.
torch.cpu.device = nullcontext


@pytest.fixture(scope="module", autouse=True)
def loaded():
    """SGLang loads the entry point that pyproject.toml declares."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]

    def declared(group):
        return [EntryPoint(*x, group) for x in project["entry-points"].get(group, {}).items()]

    with mock.patch.object(plugins, "entry_points", declared):
        os.environ["CHUNKWISE_SGLANG"] = "1"
        plugins.load_plugins()


def case_of(mode, prefixes, lengths=()):
    return kit.GDNAttentionCase("", "triton", mode, KEY_HEADS, HEADS, 1, prefixes, lengths)


class Side:
    """A layer and its back end, with the plugin or without."""

    def __init__(self, *, stock, dtype=torch.bfloat16, drafts=0, dim=DIM, **settings):
        case = case_of(Mode.TARGET_VERIFY if drafts else Mode.EXTEND, (0,), (drafts,))
        model = kit.TinyGDNModelConfig(num_heads=KEY_HEADS, head_dim=DIM, context_len=256)
        model.hf_config.gdn_round_beta_to_input_dtype = settings.pop("round_beta", False)
        self.runner = kit.MockGDNModelRunner(
            case=case,
            model_config=model,
            dtype=dtype,
            device=DEVICE,
            max_context_len=256,
            head_dim=DIM,
            head_k_dim=dim,
            head_v_dim=DIM,
            runner_batch_size=SLOTS,
        )
        if settings:
            kit.get_context().override_server_args(**settings).install()
        choices = kit.select_linear_attn_backends(
            launch=kit.LinearAttnLaunch.from_published(),
            model=kit.LinearAttnModelFacts(family=kit.LinearAttnFamily.OTHER),
            platform=kit.LinearAttnPlatformFacts.probe(),
        )
        with kit.get_model().override(linear_attn_backends=choices):
            self.backend = kit.GDNAttnBackend(self.runner)
            if stock:
                # The hook wraps this method.
                self.backend.kernel_dispatcher = (
                    kit.GDNAttnBackend._create_kernel_dispatcher.__wrapped__(self.backend, choices)
                )
                vars(self.backend).pop("_track_mamba_state_extend", None)
        torch.manual_seed(0)
        taps, log_a, bias = (torch.randn(n) for n in (2 * CHANNELS, HEADS, HEADS))
        heads, taps = (KEY_HEADS, KEY_HEADS, HEADS), taps.view(-1, 2).to(dtype)
        self.layer = kit.RadixLinearAttention(
            0, *heads, DIM, DIM, DIM, taps, A_log=log_a, dt_bias=(bias - 3).to(dtype)
        )
        self.cache = self.backend.state_layer_cache(0)

    def step(self, case, slots, inputs, **fields):
        batch = kit._make_forward_batch(case, self.runner, max_context_len=256, device=DEVICE)
        self.runner.req_to_token_pool.req_index_to_mamba_index_mapping[: len(slots)] = slots
        for name, value in fields.items():
            setattr(batch, name, value)
        self.backend.init_forward_metadata(batch)
        forward = self.backend.forward_extend
        if case.forward_mode.is_decode():
            forward = self.backend.forward_decode
        return forward(self.layer, batch, *(x.clone() for x in inputs))


class Both:
    def __init__(self, **options):
        self.stock, self.ours = Side(stock=True, **options), Side(stock=False, **options)

    @torch.inference_mode()
    def step(self, mode, slots, prefixes, lengths=(), saves=None, calls=1, **fields):
        """`saves` has, for each row, `None` or a slot and the tokens that SGLang asks to save."""
        case, slots = case_of(mode, prefixes, lengths), torch.tensor(slots)
        if saves:
            columns = zip(*(x or (0, 0) for x in saves), strict=True)
            targets, ends = (torch.tensor(x) for x in columns)
            fields |= dict(mamba_track_indices=targets, mamba_track_seqlens=ends)
            fields |= dict(mamba_track_mask=targets > 0)
        dtype, count = self.ours.runner.dtype, case.num_input_tokens
        inputs = [torch.randn(count, n).to(dtype) for n in (CHANNELS, HEADS, HEADS)]
        with chunkwise.trace() as traced:
            wanted = self.stock.step(case, slots, inputs, **fields)
            assert not traced
            got = self.ours.step(case, slots, inputs, **fields)
        chunkwise.check()
        assert [(call.tuned, bool(call.copied)) for call in traced] == [(True, False)] * calls
        real = (slots > 0).repeat_interleave(torch.tensor(case.input_lens))
        assert got.shape == wanted.shape
        assert_close(got[0, real], wanted[0, real])
        assert_close(self.ours.cache.temporal[1:], self.stock.cache.temporal[1:])
        assert torch.equal(self.ours.cache.conv[0][1:], self.stock.cache.conv[0][1:])


def assert_close(got, wanted):
    """Each token, or each slot, on its own."""
    got, wanted = got.flatten(1).float(), wanted.flatten(1).float()
    assert ((got - wanted).norm(dim=1) <= 2e-2 * wanted.norm(dim=1)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_chunked_prefill_prefix_caching_decoding_and_padding(dtype):
    both = Both(dtype=dtype)
    # One saved state lies inside its prompt, and the other at its end.
    both.step(Mode.EXTEND, [1, 2, 3], (0, 0, 0), (5, 70, 64), [None, (4, 70), (5, 64)])
    assert both.ours.cache.temporal[1:].flatten(1).any(1).tolist() == [True] * 5 + [False]
    both.step(Mode.MIXED, [1, 4, 2], (5, 64, 70), (1, 3, 9))
    both.step(Mode.DECODE, [5, 1, 2, -1, -1], (64, 6, 79, 0, 0), saves=[None, (6, 0)] + [None] * 3)
    # While a graph is captured, all rows have the slot that pads.
    both.step(Mode.DECODE, [6, 0, 0], (7, 0, 0))


def test_drafts_stay_on_sglang_s_kernels():
    both = Both(drafts=3)
    both.step(Mode.EXTEND, [1, 2], (0, 0), (5, 7))
    drafts = SimpleNamespace(draft_token_num=3, ragged_verify_layout=None)
    both.step(Mode.TARGET_VERIFY, [2, 1], (7, 5), (3, 3), calls=0, spec_info=drafts)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (dict(dtype=torch.float32), "torch.float32"),
        (dict(dim=512), "key_dim"),
        (dict(round_beta=True), "round beta"),
        (dict(enable_mis=True), "multi-item"),
        (dict(enable_deterministic_inference=True), "deterministic"),
    ],
)
def test_another_setting_keeps_sglang_s_kernels_and_logs_why(settings, reason, caplog):
    dispatcher = Side(stock=False, **settings).backend.kernel_dispatcher
    assert not isinstance(dispatcher.extend_kernel, plugin.Kernel)
    assert reason in caplog.text and "keeps SGLang's kernels" in caplog.text


def test_another_version_registers_nothing(monkeypatch, caplog):
    monkeypatch.setattr("sglang.__version__", "1.1.0")
    monkeypatch.setattr(plugin, "HookRegistry", None)
    plugin.register.__wrapped__()
    assert "this is 1.1.0" in caplog.text
