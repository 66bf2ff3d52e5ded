"""A whole Gated DeltaNet layer of transformers' Qwen3.5, patched, stock and with fla."""

import copy
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from benchmarks.measure import OURS
from benchmarks.models import STOCK, find_contenders
from benchmarks.workload import Call, Workload, gradient, normal, size_of

HIDDEN_SIZE = 4096


def qwen_layer(
    phase: Literal["prefill", "decode", "training"], batch: int, tokens: int
) -> Workload:
    """The check is against the stock layer, in float32, on the first row."""
    from transformers import DynamicCache, Qwen3_5TextConfig
    from transformers.models.qwen3_5 import modeling_qwen3_5

    config: Any = Qwen3_5TextConfig(
        hidden_size=HIDDEN_SIZE, num_hidden_layers=1, layer_types=["linear_attention"]
    )
    x, upstream = (normal(batch, tokens, HIDDEN_SIZE) for _ in range(2))
    prompt = normal(batch, 8, HIDDEN_SIZE)
    layer = modeling_qwen3_5.Qwen3_5GatedDeltaNet(config, 0).to(x.dtype)
    weights = list(layer.parameters())

    def step_of(layer: torch.nn.Module, x: Tensor, prompt: Tensor) -> Call:
        if phase == "training":
            return gradient(lambda: layer(x), [x, *layer.parameters()], upstream[: len(x)])
        cache: Any = DynamicCache(config=config) if phase == "decode" else None
        forward = torch.no_grad()(partial(layer, cache_params=cache))
        if cache is not None:
            forward(prompt)
        return lambda: forward(x)

    contenders = find_contenders(layer)
    with contenders[STOCK]():
        exact = step_of(copy.deepcopy(layer).float(), x[:1].float().clone(), prompt[:1].float())()
        steps = {name: step_of(layer, x, prompt) for name in contenders}

    def run_as(peer: str) -> Tensor:
        with contenders[peer]():
            return steps[peer]()

    passes = 3 if phase == "training" else 1
    return Workload(
        steps[OURS],
        lambda y: (y[:1], exact),
        passes * size_of([x, x, *weights]),
        passes * 2 * batch * tokens * sum(weight.numel() for weight in weights),
        {name: partial(run_as, name) for name in contenders if name != OURS},
        tolerance=3e-2,
        context=contenders[OURS],
    )
