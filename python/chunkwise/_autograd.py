"""What the operations' autograd functions share."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch

Result = TypeVar("Result")


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, run: Callable[[], Any], *inputs: object) -> Any:
        ctx.message = message
        return run()

    @staticmethod
    def backward(ctx: Any, *gradients: object) -> NoReturn:
        raise NotImplementedError(ctx.message)


def without_backward(message: str, run: Callable[[], Result | None], *inputs: object) -> Result:
    """Calls `run` with gradients off. Asking for a gradient of its results raises `message`."""
    return cast(Result, _NoBackward.apply(message, run, *inputs))
