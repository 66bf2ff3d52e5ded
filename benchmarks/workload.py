"""What a benchmark case is made of."""

import importlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import ModuleType

import torch
from torch import Tensor

Call = Callable[[], Tensor]


@dataclass
class Workload:
    """One set of inputs, and the calls on it. All the calls should return the same result."""

    ours: Call
    # Gives a part of a result, and what that part is in float64.
    sample: Callable[[Tensor], tuple[Tensor, Tensor]]
    # What any implementation must read and write, and the tensor-core arithmetic that it must do.
    bytes: int
    flops: int = 0
    peers: dict[str, Call] = field(default_factory=dict)
    # The relative L2 error that is allowed.
    tolerance: float = 1e-2
    # What `ours` must be called within.
    context: Callable[[], AbstractContextManager[object]] = nullcontext


Case = Callable[[], Workload]


def normal(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Random values on the default device, by default bfloat16 on a GPU and else float32."""
    on_gpu = torch.get_default_device().type == "cuda"
    return torch.randn(shape, dtype=dtype or (torch.bfloat16 if on_gpu else torch.float32))


def size_of(tensors: Iterable[Tensor | None]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def gpu_peer(name: str) -> ModuleType | None:
    """A peer's module, if it is installed and the default device is a GPU."""
    if torch.get_default_device().type != "cuda":
        return None
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def gradient(forward: Call, inputs: list[Tensor], upstream: Tensor) -> Call:
    """A forward and a backward pass for all `inputs`, which returns the first one's gradient."""
    for tensor in inputs:
        tensor.requires_grad_()
    return lambda: torch.autograd.grad(forward(), inputs, upstream)[0]
