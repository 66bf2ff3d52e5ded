"""What the operations' autograd functions share."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

Results = Sequence[Tensor | None]


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, run: Callable[[], Results], *inputs: object) -> Results:
        ctx.message = message
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *gradients: object) -> NoReturn:
        raise NotImplementedError(ctx.message)


def without_backward(message: str, run: Callable[[], Results | None], *inputs: object) -> Any:
    """Calls `run` with gradients off. Asking for a gradient of its results raises `message`."""
    return _NoBackward.apply(message, run, *inputs)


def inference_only(op: str, run: Callable[..., Tensor | None], *arguments: object) -> Tensor:
    """`without_backward` for an operation that has one result and will never have a gradient."""
    message = f"chunkwise.{op} is for inference, and has no backward pass"
    result: Tensor = without_backward(message, lambda: (run(*arguments),), *arguments)[0]
    return result


def first_derivative(op: str, run: Callable[[], Results | None], *inputs: object) -> Results:
    """Runs a backward pass. Under `create_graph=True`, differentiating its results raises.

    `once_differentiable` would not do: where the upstream gradient is a constant, it lets the
    second derivative come out as 0.
    """
    return run() or without_backward(f"chunkwise.{op} has no second derivative", run, *inputs)


def in_memory(gradient: Tensor) -> Tensor:
    """Resolves the lazy gradients that some of torch's backward formulas hand on."""
    if gradient._is_zerotensor():
        return torch.zeros((), dtype=gradient.dtype, device=gradient.device).expand(gradient.shape)
    return gradient.to_dense() if gradient.is_sparse else gradient.resolve_neg()
