"""What the kernels take, and which submodules may be computed without being called."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as global_hooks

from chunkwise._native import MAX_KEY_DIM, MAX_TAPS, MAX_VALUE_DIM
from chunkwise._supported import FLOATS, UNUSABLE_GPU, is_usable_gpu
from chunkwise._tracers import has_transforms, is_traced

Keywords = dict[str, Any]
Forward = Callable[..., Any]

# transformers' names for activations, with ours.
CONV_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}
NORM_ACTIVATIONS = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}

_reported_gpus: set[int] = set()


def unsupported_tensor(x: Tensor) -> str | None:
    """Why no kernel takes this tensor in the current mode, or `None` if the kernels do."""
    if x.dtype not in FLOATS:
        return f"no kernel takes {x.dtype}"
    if x.is_cuda:
        if not _check_gpu(x.get_device()):
            return UNUSABLE_GPU
    elif not x.is_cpu:
        return f"no kernel runs on the device {x.device.type}"
    if has_transforms() or forward_ad._current_level >= 0:
        return "the kernels have no rules for torch.func or forward-mode gradients"
    if exports_to_onnx():
        return "ONNX has no operators for the kernels"
    return None


def exports_to_onnx() -> bool:
    """Whether either of torch's exporters to ONNX is tracing. The first test is the faster one."""
    return is_traced() and torch.onnx.is_in_onnx_export()


def unsupported_heads(key_dim: int, value_dim: int) -> str | None:
    """Why no kernel takes heads of this size, or `None`."""
    if key_dim > MAX_KEY_DIM or value_dim > MAX_VALUE_DIM:
        limit = f"{MAX_KEY_DIM} x {MAX_VALUE_DIM}"
        return f"heads of {key_dim} x {value_dim} are past the limit of {limit}"
    return None


def unsupported_conv(taps: int, activation: str | None) -> str | None:
    """Why no kernel takes such a convolution together with its activation, or `None`."""
    if taps > MAX_TAPS:
        return f"{taps} taps are past the limit of {MAX_TAPS}"
    if activation not in CONV_ACTIVATIONS:
        return f"no kernel has the activation {activation}"
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _check_gpu(ordinal: int) -> bool:
    """Whether the kernels run on this GPU. It warns once if they do not."""
    if is_usable_gpu(ordinal):
        return True
    if ordinal not in _reported_gpus:
        _reported_gpus.add(ordinal)
        message = f"transformers' stock code runs on cuda:{ordinal}: {UNUSABLE_GPU}"
        warnings.warn(message, stacklevel=1)
    return False


def is_plain(module: nn.Module) -> bool:
    """Whether this is one of transformers' own modules, and nothing would notice a skipped call."""
    return type(module).__module__.startswith("transformers.models.") and _is_unhooked(module)


def is_plain_linear(module: Any, x: Tensor) -> bool:
    """Whether `module(x)` is exactly one product of dense tensors of x's type, without a bias."""
    return (
        type(module) is nn.Linear
        and _is_unhooked(module)
        and module.bias is None
        and type(weight := module.weight) is nn.Parameter
        and weight.dtype == x.dtype
        and not torch.is_autocast_enabled(x.device.type)
    )


def _is_unhooked(module: nn.Module) -> bool:
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or global_hooks._has_any_global_hook()
    )


def parameter_names(forward: Forward) -> tuple[str, ...]:
    """The parameters that a method takes by position, after `self`."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)


def by_name(names: tuple[str, ...], arguments: tuple[Any, ...], keywords: Keywords) -> Keywords:
    """All arguments of a call as keywords."""
    if not arguments:
        return keywords
    if len(arguments) > len(names):
        raise TypeError(f"forward takes {len(names)} positional arguments, got {len(arguments)}")
    return dict(**dict(zip(names, arguments, strict=False)), **keywords)


def cache_in(keywords: Keywords) -> Any:
    """The cache, whose name depends on the model and the release."""
    for name in ("cache", "cache_params", "past_key_values"):
        if (cache := keywords.get(name)) is not None:
            return cache
    return None
