"""Finding out which kernels ran."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from chunkwise import _native


@dataclass(frozen=True, slots=True)
class Call:
    """One operation that ran.

    Attributes:
        op: The function's name, followed by `_backward` for its gradient.
        backend: `"cpu"` or `"cuda"`.
        kernel: The main kernel's name. It may change between releases.
        tuned: Whether that kernel is tuned for the case, or a simple one that is merely correct.
        copied: The arguments whose layout or type forced a copy.
    """

    op: str
    backend: str
    kernel: str
    tuned: bool
    copied: tuple[str, ...]


_lock = threading.Lock()
_open: dict[int, list[Call]] = {}


@contextmanager
def trace() -> Iterator[list[Call]]:
    """Collects a `Call` for each operation that runs inside the block.

    It sees every thread, because autograd runs a GPU's backward pass on a thread of its own.

    Yields:
        The list to which the calls are appended.
    """
    calls: list[Call] = []
    with _lock:
        _open[id(calls)] = calls
        _native.set_tracing(True)
    try:
        yield calls
    finally:
        with _lock:
            del _open[id(calls)]
            _native.set_tracing(bool(_open))


def record(op: str, backend: str, kernel: str, tuned: bool, copied: tuple[str, ...]) -> None:
    """Called by the extension while a trace is open."""
    call = Call(op, backend, kernel, tuned, copied)
    for calls in list(_open.values()):
        calls.append(call)
