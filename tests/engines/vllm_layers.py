"""vLLM's own configuration objects and layers, built without an engine or a model around them."""

import importlib
import json
import os
import sys
import tempfile
import types
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from interpreter import DEVICE

# The wheel's compiled libraries need another torch, and no Triton path calls them. On a GPU, vLLM
# imports these two and asks them about fp8.
for library in "vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C":
    sys.modules[library] = types.ModuleType(library)
for query in "scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8":
    setattr(torch.ops._C, f"cutlass_{query}", lambda capability: False)

import vllm.platforms  # noqa: E402
from vllm.platforms.interface import UnspecifiedPlatform  # noqa: E402


class InterpretedPlatform(UnspecifiedPlatform):
    """It takes the paths that CUDA does, on CPU tensors. vLLM's CPU platform has other kernels."""

    device_type = device_name = "cpu"

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def current_device(cls):
        return torch.device("cpu")

    @classmethod
    def get_device_name(cls, device_id=0):
        return "interpreter"

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 4


if DEVICE == "cpu":
    vllm.platforms._current_platform = InterpretedPlatform()

from vllm import ModelRegistry, config, distributed  # noqa: E402
from vllm.model_executor.layers.mamba.ops import ssu_dispatch  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402
from vllm.v1.worker.workspace import init_workspace_manager  # noqa: E402

from chunkwise._engines import load_in_vllm  # noqa: E402

HIDDEN = 64


class NoModel(torch.nn.Module):
    """vLLM wants an architecture with this interface before it makes a `ModelConfig`."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


@cache
def model_config(dtype):
    ModelRegistry.register_model("NoModel", NoModel)
    with tempfile.TemporaryDirectory() as folder:
        described = dict(model_type="llama", architectures=["NoModel"], chunk_size=64)
        Path(folder, "config.json").write_text(json.dumps(described))
        return config.ModelConfig(folder, dtype=dtype, skip_tokenizer_init=True)


def engine_config(
    dtype=torch.bfloat16,
    states="float32",
    drafts=0,
    prefix_caching=True,
    replay=False,
    block=128,
    max_requests=8,
):
    """The settings that reach a recurrent layer and its metadata builder."""
    engine = config.VllmConfig(device_config=config.DeviceConfig(DEVICE))
    engine.model_config = model_config(dtype)
    engine.scheduler_config.max_num_seqs = max_requests
    engine.cache_config = config.CacheConfig(
        enable_prefix_caching=prefix_caching, mamba_ssm_cache_dtype=states, use_replayssm=replay
    )
    engine.cache_config.mamba_block_size = block
    if drafts:
        engine.speculative_config = config.SpeculativeConfig(
            method="ngram",
            num_speculative_tokens=drafts,
            target_model_config=engine.model_config,
            target_parallel_config=engine.parallel_config,
        )
    compilation = engine.compilation_config
    compilation.mode, compilation.custom_ops = config.CompilationMode.NONE, ["none"]
    compilation.cudagraph_mode = config.CUDAGraphMode.FULL_DECODE_ONLY
    compilation.max_cudagraph_capture_size = max_requests * (1 + drafts)
    names = "gdn_prefill", "kda_prefill", "kda_decode"
    engine.additional_config = {f"{name}_backend": "triton" for name in names}
    return engine


def start(rank=0, ranks=1, meeting_file=None):
    """Sets up what a worker process has, with the plugin switched on."""
    os.environ["CHUNKWISE_VLLM"] = "1"
    load_in_vllm()
    address = f"file://{meeting_file or Path(tempfile.mkdtemp(), 'store')}"
    with config.set_current_vllm_config(engine_config()):
        distributed.init_distributed_environment(ranks, rank, address, 0, "gloo")
        distributed.initialize_model_parallel(ranks)
    init_workspace_manager(torch.device(DEVICE))
    ssu_dispatch._mamba_ssu_backend = ssu_dispatch.TritonSSUBackend(config.MambaConfig())


def gated_delta_net(heads, dim, **options):
    sizes = dict(linear_num_key_heads=heads // 2, linear_num_value_heads=heads)
    sizes |= dict(linear_key_head_dim=dim, linear_value_head_dim=dim, linear_conv_kernel_dim=4)
    return described(**sizes, **options)


def kimi(heads, dim, **options):
    sizes = dict(num_heads=heads, head_dim=dim, short_conv_kernel_size=4)
    return described(linear_attn_config=sizes | options)


def described(**fields):
    return types.SimpleNamespace(hidden_size=HIDDEN, hidden_act="silu", rms_norm_eps=1e-5, **fields)


def arguments_of(kind, engine, heads, dim):
    """A layer's module under `vllm`, its class, and its arguments but for the prefix."""
    gdn = "model_executor.layers.mamba.gdn"
    caches = dict(model_config=engine.model_config, cache_config=engine.cache_config)
    match kind:
        case "qwen3.5" | "qwen3-next":
            path = f"{gdn}.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention"
            options = dict(config=gated_delta_net(heads, dim))
            options |= dict(gqa_interleaved_layout=kind == "qwen3-next")
        case "olmo":
            path = f"{gdn}.olmo_gdn_linear_attn.OlmoHybridGatedDeltaNetAttention"
            options = dict(config=gated_delta_net(heads, dim, linear_allow_neg_eigval=True))
        case "kimi":
            path = f"{gdn}.kimi_gdn_linear_attn.KimiGatedDeltaNetAttention"
            options = dict(config=kimi(heads, dim))
        case "kimi-k3":
            path = "models.kimi_k3.nvidia.kda.KimiK3DeltaAttention"
            options = dict(config=kimi(heads, dim, use_full_rank_gate=True, gate_lower_bound=-5.0))
        case "glm":
            path = "models.glm5next.common.kda.Glm5NextLinearAttention"
            sizes = dict(linear_head_dim=dim, linear_num_heads=heads, linear_conv_kernel_dim=4)
            options = dict(config=described(**sizes, linear_lower_bound=-5.0))
        case "ling":
            sizes = dict(head_dim=dim, num_attention_heads=heads, short_conv_kernel_size=4)
            caches |= dict(num_speculative_tokens=engine.num_speculative_tokens)
            path = "model_executor.models.bailing_moe_v3.BailingMoeV3KimiDeltaAttention"
            return path, dict(caches, config=described(**sizes, no_kda_lora=True))
        case "lfm":
            options = dict(config=described(conv_L_cache=3, conv_bias=True), layer_idx=0)
            path = "model_executor.layers.mamba.short_conv.ShortConv"
            return path, dict(caches, **options, dim=HIDDEN)
        case "mamba2":
            sizes = dict(hidden_size=HIDDEN, ssm_state_size=dim, conv_kernel_size=4, n_groups=2)
            sizes |= dict(intermediate_size=heads * dim // 2, num_heads=heads, head_dim=dim // 2)
            path = "model_executor.layers.mamba.mamba_mixer2.MambaMixer2"
            return path, dict(caches, **sizes, use_conv_bias=True, use_bias=False)
    return path, dict(options, vllm_config=engine)


@contextmanager
def building(engine):
    with (
        config.set_current_vllm_config(engine),
        set_default_torch_dtype(engine.model_config.dtype),
        torch.device(DEVICE),
    ):
        yield


def build(kind, engine, number, *, stock, heads, dim):
    """A layer with random weights, as vLLM builds it with the plugin, or else without."""
    path, arguments = arguments_of(kind, engine, heads, dim)
    module, name = f"vllm.{path}".rsplit(".", 1)
    layer_class = getattr(importlib.import_module(module), name)
    arguments["prefix"] = f"model.layers.{number}.mixer"
    with building(engine):
        if stock:
            layer = object.__new__(layer_class)
            layer.__init__(**arguments)
        else:
            layer = layer_class(**arguments)
    if kind == "qwen3.5" and engine.speculative_config and not engine.cache_config.use_replayssm:
        # vLLM does this where its compiled library is loaded. Without that, it takes Triton's path.
        layer.enable_fused_gdn_spec_decode = True
    random = torch.Generator().manual_seed(1)
    for name, parameter in layer.named_parameters():
        values = torch.randn(parameter.shape, generator=random)
        if name.endswith("weight"):
            values = 1 + values / 4 if values.ndim == 1 else values * values.shape[-1] ** -0.5
        elif name == "dt_bias":
            values -= 3  # Slow decay, so that an old state still counts.
        elif name == "A":
            values = -values.exp()
        parameter.data.copy_(values)
    if hasattr(layer, "process_weights_after_loading"):
        layer.process_weights_after_loading()
    return layer
