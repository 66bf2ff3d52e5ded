"""Swapping other libraries' layers and functions for ours, and back."""

import importlib.util
import re
from collections.abc import Callable, Iterable
from functools import partial

from torch import nn

from chunkwise._swaps import Swap, Swaps

# From a model, and whether the patch is in force, to a report.
Describe = Callable[[nn.Module, bool], str]

_transformers_swaps = Swaps()
_fla_swaps = Swaps()


class Patch:
    """What `patch_transformers` and `patch_fla` return. Leaving a `with` block undoes it.

    Attributes:
        replaced: The full name of everything that was swapped.
    """

    def __init__(
        self, swaps: Swaps, find: Callable[[], Iterable[Swap]], describe: Describe
    ) -> None:
        self._swaps, self._describe = swaps, describe
        self.replaced = swaps.hold(self, find)

    def undo(self) -> None:
        """Restores the stock code, unless another patch of the same library is still in force."""
        self._swaps.release(self)

    def report(self, model: nn.Module) -> str:
        """Describes which of a model's layers run on chunkwise, and why the others do not.

        It does not run the model. For transformers it judges by the model's current type and
        device, and for flash-linear-attention by the calls so far.
        """
        return self._describe(model, self._swaps.in_force)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_transformers() -> Patch:
    """Runs the recurrent and convolutional layers of transformers' models on chunkwise.

    It applies to every installed model that has them, loaded already or not, on CPU and CUDA.
    Whatever chunkwise does not support runs the stock code. Packed documents are kept apart, or
    else the call is refused.

    Returns:
        A handle that undoes the patch. It is also a context manager.

    Raises:
        ImportError: transformers is missing, or older than 5.17.
    """
    _require("patch_transformers", "transformers", "transformers", (5, 17))
    from chunkwise._transformers import find_swaps
    from chunkwise._transformers.report import describe

    return Patch(_transformers_swaps, find_swaps, describe)


def patch_fla() -> Patch:
    """Runs flash-linear-attention's functions on chunkwise, and with them its layers and models.

    It also applies to modules that have already imported those functions. A call that chunkwise
    refuses runs fla's code.

    Returns:
        A handle that undoes the patch. It is also a context manager.

    Raises:
        ImportError: fla is missing, or older than 0.6.2.
    """
    _require("patch_fla", "fla", "flash-linear-attention", (0, 6, 2))
    from chunkwise._engines.fla import describe, find_swaps

    return Patch(_fla_swaps, partial(find_swaps, _fla_swaps), describe)


def _require(caller: str, module: str, package: str, oldest: tuple[int, ...]) -> None:
    needs = f"{caller} needs {package} {'.'.join(map(str, oldest))} or newer"
    if importlib.util.find_spec(module) is None:
        raise ImportError(f"{needs}, and it is not installed")
    version = importlib.import_module(module).__version__
    if tuple(map(int, re.findall(r"\d+", version))) < oldest:
        raise ImportError(f"{needs}, got {version}")
