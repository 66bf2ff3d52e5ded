"""Says what runs where in a model."""

from collections import Counter
from typing import Any

from torch import nn

from chunkwise._transformers.backbone import why_rows
from chunkwise._transformers.layers import is_overridden, is_stock_class, kind_of
from chunkwise._transformers.support import unsupported_conv, unsupported_tensor


def describe(model: nn.Module, is_patched: bool) -> str:
    """A line for each kind of layer that mixes tokens or is replaced, and one for packing."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, got {type(model).__name__}")
    layers: Counter[tuple[str, str]] = Counter()
    packing = []
    for module in model.modules():
        if (verdict := _verdict(module)) is not None:
            verdict = verdict if is_patched else "stock code, since the patch was undone"
            layers[type(module).__name__, verdict] += 1
        if name := getattr(type(module).forward, "chunkwise_backbone", None):
            reason = why_rows(module, name, {})
            how = (
                f"run as rows of a padded batch, since {reason}"
                if reason
                else "kept apart in place"
            )
            packing.append(f"Packed documents in {name}: {how}.")
    lines = [f"{count} x {name}: {verdict}." for (name, verdict), count in layers.items()]
    return "\n".join([*lines, *(packing or ["Packed documents: left to the stock code."])])


def _verdict(layer: Any) -> str | None:
    if kind := kind_of(layer):
        if is_overridden(layer):
            return "other code, which has replaced its `forward`"
        if reason := _unsupported_parameters(layer):
            return f"stock code, since {reason}"
        if reason := kind.unsupported(layer):
            return f"the stock layer, with kernels only for the parts that fit, since {reason}"
        return f"{kind.ours} on chunkwise" + (f"; torch for {kind.rest}" if kind.rest else "")
    if hasattr(type(layer).forward, "chunkwise_fused_norm"):
        reason = _unsupported_parameters(layer)
        return f"stock code, since {reason}" if reason else "torch's fused norm"
    for conv in layer.children():
        if isinstance(conv, nn.Conv1d) and conv.groups == conv.in_channels > 1:
            return _conv_verdict(layer, conv)
    name = type(layer).__name__
    if name.endswith("Attention"):
        return "stock code, since chunkwise has no softmax attention"
    if name.endswith("Convolution"):
        return "stock code, since no kernel has this convolution"
    return None


def _conv_verdict(layer: Any, conv: nn.Conv1d) -> str:
    """For a layer with a depthwise convolution that is not replaced whole."""
    if not is_stock_class(type(layer)):
        return "its own code, since it is not one of transformers' layers"
    forward = type(layer).forward
    while hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__
    if not any(name.startswith("causal_conv1d") for name in forward.__code__.co_names):
        return "stock code, since it calls no function that chunkwise replaces"
    if reason := _unsupported_parameters(conv) or unsupported_conv(conv.kernel_size[0], None):
        return f"stock code, since {reason}"
    if "mamba_selective_scan" in forward.__globals__:
        return "convolution on chunkwise; stock code for the Mamba-1 scan, which has no kernel"
    return "convolution on chunkwise; stock code around it, since the layer is not replaced whole"


def _unsupported_parameters(layer: nn.Module) -> str | None:
    """Judges by the smallest parameter, which quantisation leaves in a floating type."""
    parameter = min(layer.parameters(), key=lambda x: x.numel())
    if parameter.is_meta and any(hasattr(module, "_hf_hook") for module in layer.modules()):
        return None  # It is offloaded, and is fetched for each call.
    return unsupported_tensor(parameter)
