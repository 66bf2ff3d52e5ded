"""What `patch_fla` replaces. Importing this module needs flash-linear-attention.

Every module's name for a function that `compat.fla` has is bound to a function that tries ours
first. Where fla dispatches a function to back ends, ours also becomes its first back end. That
reaches the references that programs keep elsewhere, as Megatron's layers do.
"""

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from functools import wraps
from types import FunctionType, ModuleType
from typing import Any

import torch
from fla.backends import BaseBackend, register
from torch import Tensor, nn

from chunkwise._supported import UNUSABLE_GPU, is_usable_gpu
from chunkwise._swaps import Swap, Swaps
from chunkwise.compat import fla as drop_ins

Function = Callable[..., Any]

# The modules of fla that have the functions of `compat.fla`.
_HOMES = (
    "modules.causal_conv1d", "modules.norm.fused_norm_gate", "ops.delta_rule",
    "ops.delta_rule.parallel", "ops.gated_delta_product", "ops.gated_delta_rule", "ops.gla",
    "ops.kda", "ops.lightning_attn", "ops.linear_attn", "ops.retention", "ops.simple_gla",
)  # fmt: skip
_MAX_REASONS = 8


class _Route:
    """One of fla's functions, and ours of the same name."""

    def __init__(self, name: str, stock: Function, swaps: Swaps) -> None:
        self.name, self.stock, self.swaps = name, stock, swaps
        self.ours: Function = getattr(drop_ins, name)
        # Why calls ran fla's code.
        self.refusals: set[str] = set()
        self._thread = threading.local()

        @wraps(stock)
        def routed(*arguments: Any, **keywords: Any) -> Any:
            return (self.try_ours if self.is_open() else stock)(*arguments, **keywords)

        # As fla does, since the choice of a kernel cannot be traced.
        self.function: Function = torch.compiler.disable(routed)
        # A function without a dispatch has no registry. A back end cannot be taken out again.
        with contextlib.suppress(KeyError):
            backend = type("Chunkwise", (BaseBackend,), {"backend_type": "chunkwise"})
            verifier = lambda *_, **__: (self.is_open(), "refused, or undone")  # noqa: E731
            register(stock, backend=backend, verifier=verifier, priority=-1)(self.try_ours)

    def is_open(self) -> bool:
        """Whether the patch is in force, and this is no refused call on its way to fla."""
        return self.swaps.in_force and not getattr(self._thread, "refused", False)

    def try_ours(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            _require_usable_gpu(*arguments, *keywords.values())
            return self.ours(*arguments, **keywords)
        except (NotImplementedError, TypeError, ValueError) as error:
            # This one is no refusal: an earlier call's results are wrong.
            if str(error).startswith("an earlier call"):
                raise
            if len(self.refusals) < _MAX_REASONS:
                self.refusals.add(str(error))
            self._thread.refused = True
            try:
                return self.stock(*arguments, **keywords)
            finally:
                self._thread.refused = False


def _require_usable_gpu(*values: Any) -> None:
    x = next((x for x in values if isinstance(x, Tensor)), None)
    if x is not None and x.is_cuda and not is_usable_gpu(x.get_device()):
        raise NotImplementedError(UNUSABLE_GPU)


_routes: dict[Function, _Route] = {}


def find_swaps(swaps: Swaps) -> Iterator[Swap]:
    """Lists every loaded module's names for the functions that we have."""
    if not _routes:
        for home in _HOMES:
            members = vars(importlib.import_module(f"fla.{home}"))
            for name in drop_ins.__all__:
                if isinstance(stock := members.get(name), FunctionType) and stock not in _routes:
                    _routes[stock] = _Route(name, stock, swaps)
    for module_name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType):
            continue
        # Looking at a lazy module's attributes in the usual way would load it.
        for name, value in list(object.__getattribute__(module, "__dict__").items()):
            if type(value) is FunctionType and value in _routes:
                yield Swap(f"{module_name}.{name}", module, name, value, _routes[value].function)


def describe(model: nn.Module, in_force: bool) -> str:
    """The text of `Patch.report`."""
    ours = {route.function for route in _routes.values()} if in_force else set()
    lines = []
    for kind in dict.fromkeys(type(module) for module in model.modules()):
        home = next(
            (x.__module__ for x in kind.__mro__ if x.__module__.startswith("fla.layers")), ""
        )
        operations = {
            name: value
            for name, value in (vars(sys.modules[home]).items() if home else ())
            if name.startswith(("chunk_", "fused_", "parallel_")) and callable(value)
        }
        here = sorted(name for name, value in operations.items() if value in ours)
        stock = sorted(operations.keys() - here)
        why = "which chunkwise lacks" if in_force else "since the patch is undone"
        parts = [f"{', '.join(here)} on chunkwise"] * bool(here)
        parts += [f"{', '.join(stock)} on fla's code, {why}"] * bool(stock)
        if parts:
            lines.append(f"{kind.__name__}: {'; '.join(parts)}")
    for route in _routes.values():
        lines += [f"{route.name} ran fla's code: {reason}" for reason in sorted(route.refusals)]
    return "\n".join(lines) or "The model has none of fla's layers."
