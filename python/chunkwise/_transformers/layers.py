"""The layers that are replaced whole, and how a call chooses between our code and the stock one."""

from collections.abc import Callable
from functools import wraps
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.accelerate import force_accelerate_hooks

from chunkwise._transformers import delta, lightning, mamba, short_conv
from chunkwise._transformers.call import LayerCall, can_update_in_place
from chunkwise._transformers.documents import (
    Documents,
    can_wait,
    changes_of,
    documents_in,
    is_marked,
    refuse_packing,
    without_marks,
)
from chunkwise._transformers.support import (
    Forward,
    Keywords,
    by_name,
    cache_in,
    parameter_names,
    unsupported_tensor,
)

# Takes the layer, its input, the padding mask, the documents and the cache.
Run = Callable[[Any, Tensor, Tensor | None, Documents, Any], Any]


class Kind(NamedTuple):
    """A family of layers.

    Attributes:
        run: Computes the layer.
        unsupported: Says why a layer's sizes or options have no kernel, or gives `None`.
        ours: What runs on the kernels, in words.
        rest: What runs in torch besides the projections, in words.
        shares_cache: Whether the states are in a `LinearAttentionLayer` of the cache.
    """

    run: Run
    unsupported: Callable[[Any], str | None]
    ours: str
    rest: str = ""
    shares_cache: bool = True


def _cached(body: Callable[[Any, Tensor, Tensor | None, LayerCall], Any], conv: str) -> Run:
    def run(layer: Any, x: Tensor, mask: Tensor | None, documents: Documents, cache: Any) -> Any:
        call = LayerCall(documents, None if cache is None else cache.layers[layer.layer_idx])
        y = body(layer, x, mask, call)
        call.finish(x.shape[1])
        return y

    # The convolution's module is never called, so its offloaded weights must be fetched for it.
    hooked: Run = force_accelerate_hooks(conv)(run)

    def choose(layer: Any, *arguments: Any) -> Any:
        return (hooked if "_hf_hook" in layer._modules[conv].__dict__ else run)(layer, *arguments)

    return choose


def _delta(body: Any, unsupported: Callable[[Any], str | None]) -> Kind:
    return Kind(_cached(body, "conv1d"), unsupported, "convolution, gates, delta rule and norm")


def _mamba2(body: Any, rest: str = "") -> Kind:
    return Kind(
        _cached(body, "conv1d"),
        mamba.unsupported_mamba2,
        "convolution, time step, scan, skip and gated norm",
        rest,
    )


_QWEN3_5 = _delta(delta.qwen3_5, delta.unsupported_delta_net)
_KIMI_LINEAR = _delta(delta.kimi_linear, delta.unsupported_kda)
_MAMBA2 = _mamba2(mamba.mamba2)
_SHORT_CONV = Kind(
    _cached(short_conv.short_conv, "conv"),
    short_conv.unsupported_short_conv,
    "convolution and both gates",
)
LAYERS = {
    "BailingHybridDeltaAttention": _delta(delta.bailing_hybrid, delta.unsupported_kda),
    "BambaMixer": _MAMBA2,
    "FalconH1Mixer": _mamba2(mamba.falcon_h1, "the multipliers, and a gate without a norm"),
    "Glm5NextTextLinearAttention": _KIMI_LINEAR,
    "GraniteMoeHybridMambaLayer": _MAMBA2,
    "KimiLinearDeltaAttention": _KIMI_LINEAR,
    "LaraMiniGatedDeltaNet": _QWEN3_5,
    "Lfm2MoeShortConv": _SHORT_CONV,
    "Lfm2ShortConv": _SHORT_CONV,
    "Lfm3ShortConv": _SHORT_CONV,
    "LiquidCodecShortConv": _SHORT_CONV,
    "Mamba2Mixer": _MAMBA2,
    "MiniMaxLightningAttention": Kind(
        lightning.lightning,
        lightning.unsupported_lightning,
        "recurrence and gated norm",
        "the activation of q, k and v, which has no kernel",
        shares_cache=False,
    ),
    "NemotronHMamba2Mixer": _MAMBA2,
    "OlmoHybridGatedDeltaNet": _delta(delta.olmo_hybrid, delta.unsupported_delta_net),
    "Qwen3NextGatedDeltaNet": _delta(delta.qwen3_next, delta.unsupported_delta_net),
    "Qwen3_5GatedDeltaNet": _QWEN3_5,
    "Qwen3_5MoeGatedDeltaNet": _QWEN3_5,
    "Qwen4ExpTextGatedDeltaNet": _QWEN3_5,
    "Qwen4MoeTextGatedDeltaNet": _QWEN3_5,
    "Qwen4TextGatedDeltaNet": _QWEN3_5,
    "Zamba2MambaMixer": _MAMBA2,
}


def layer_forward(owner: Any) -> Forward:
    """The `forward` of a class in `LAYERS`."""
    stock, kind = owner.forward, LAYERS[owner.__name__]
    names = parameter_names(stock)

    @wraps(stock)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        keywords = by_name(names, arguments, keywords)
        x, mask = keywords["hidden_states"], keywords.get("attention_mask")
        cache = cache_in(keywords)
        if unsupported_tensor(x) or kind.unsupported(self):
            return _run_stock(stock, self, keywords)
        if (
            cache is not None
            and kind.shares_cache
            and not can_update_in_place(cache, self.layer_idx)
        ):
            return _run_stock(stock, self, keywords)
        documents = documents_in(keywords, x, cache is not None)
        if documents.offsets is None or x.shape[0] == 1:
            return kind.run(self, x, mask, documents, cache)
        mask = None if mask is None else mask.reshape(1, -1)
        y = kind.run(self, x.flatten(0, 1)[None], mask, documents, None)
        return (y[0].view(x.shape), None) if isinstance(y, tuple) else y.view(x.shape)

    forward.chunkwise_kind = kind  # type: ignore[attr-defined]
    return forward


def kind_of(module: Any) -> Kind | None:
    """The family of a module whose class is in `LAYERS` or derives from one."""
    names = (base.__name__ for base in type(module).__mro__ if is_stock_class(base))
    return next((LAYERS[name] for name in names if name in LAYERS), None)


def is_stock_class(kind: type) -> bool:
    """Whether one of transformers' own models defines this class."""
    return kind.__module__.startswith("transformers.models.")


def is_overridden(layer: Any) -> bool:
    """Whether a subclass or the instance has a `forward` of its own in place of ours."""
    # Accelerate's hooks keep the method that they wrap in `_old_forward`.
    forward = layer._old_forward if hasattr(layer, "_hf_hook") else layer.forward
    return not hasattr(forward, "chunkwise_kind")


def _run_stock(stock: Forward, layer: Any, keywords: Keywords) -> Any:
    """The stock layer cannot separate documents, so it runs on one at a time."""
    x, mask = keywords["hidden_states"], keywords.get("attention_mask")
    if not is_marked(keywords) or cache_in(keywords) is not None or not can_wait(x):
        message = (
            f"{type(layer).__name__} runs its stock code here, which keeps packed documents apart "
            "only in eager mode and with `use_cache=False`"
        )
        return stock(layer, **refuse_packing(keywords, x, message))
    ids, keywords = documents_in(keywords, x, has_state=True).ids, without_marks(keywords)
    if ids is None:
        return stock(layer, **keywords)
    outputs = []
    for row, changes in enumerate(changes_of(ids).tolist()):
        starts = [token for token, change in enumerate(changes) if change]
        for start, end in pairwise([0, *starts, len(changes)]):
            part = {"hidden_states": x[row, None, start:end]}
            if mask is not None:
                part["attention_mask"] = mask[row, None, start:end]
            outputs.append(stock(layer, **keywords | part))
    if isinstance(outputs[0], tuple):
        return torch.cat([y for y, _ in outputs], 1).view(x.shape), None
    return torch.cat(outputs, 1).view(x.shape)
