"""Replacing attributes of another library for as long as some handle holds them."""

import gc
import threading
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, NamedTuple

from torch import nn


class Swap(NamedTuple):
    """An attribute of a module or a class, with its two values."""

    name: str
    owner: object
    attribute: str
    stock: Any
    ours: Any


class Swaps:
    """The swaps of one library."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._made: list[Swap] = []
        self._holders: set[object] = set()

    @property
    def in_force(self) -> bool:
        return bool(self._holders)

    def hold(self, holder: object, find: Callable[[], Iterable[Swap]]) -> tuple[str, ...]:
        """Makes the swaps that `find` lists, unless they are in force, and returns their names."""
        with self._lock:
            if not self._holders:
                self._made = list(find())
                for swap in self._made:
                    setattr(swap.owner, swap.attribute, swap.ours)
                _rebind({swap.stock: swap.ours for swap in self._made})
            self._holders.add(holder)
            return tuple(swap.name for swap in self._made)

    def release(self, holder: object) -> None:
        """Undoes the swaps if this was their last holder."""
        with self._lock:
            self._holders.discard(holder)
            if self._made and not self._holders:
                for swap in self._made:
                    if getattr(swap.owner, swap.attribute) is swap.ours:
                        setattr(swap.owner, swap.attribute, swap.stock)
                _rebind({swap.ours: swap.stock for swap in self._made})
                self._made = []


def _rebind(functions: dict[Any, Any]) -> None:
    """Updates the modules that have stored a bound method, and so would miss a swap in their class.

    Accelerate stores `forward` so in every model that it offloads or spreads over several devices.
    """
    for method in [x for x in gc.get_objects() if type(x) is MethodType]:
        function, module = method.__func__, method.__self__
        if issubclass(type(module), nn.Module) and function in functions:
            for name in [name for name, value in vars(module).items() if value is method]:
                vars(module)[name] = MethodType(functions[function], module)
