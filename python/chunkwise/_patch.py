"""Swapping transformers' kernels for ours, and back."""

import importlib
import importlib.util
import re
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from chunkwise._replacements import FUNCTIONS, gated_norm_forward

_FUNCTION = re.compile(rf"\ndef ({'|'.join(FUNCTIONS)})\(")
# transformers marks the norms that are interchangeable. Mamba's, which gate first, lack the mark.
_NORM = re.compile(r'\n@use_kernel_forward_from_hub\("RMSNormGated"\)\nclass (\w+)')


class _Swap(NamedTuple):
    name: str
    owner: object
    attribute: str
    stock: object
    ours: object


_lock = threading.Lock()
_swaps: list[_Swap] = []
_handles: set["Patch"] = set()


class Patch:
    """What `patch_transformers` returns. Leaving a `with` block undoes it.

    Attributes:
        replaced: The full name of everything that was swapped.
    """

    def __init__(self, replaced: tuple[str, ...]) -> None:
        self.replaced = replaced

    def undo(self) -> None:
        """Puts the stock functions back, once no other handle is in force."""
        with _lock:
            _handles.discard(self)
            while _swaps and not _handles:
                swap = _swaps.pop()
                if getattr(swap.owner, swap.attribute) is swap.ours:
                    setattr(swap.owner, swap.attribute, swap.stock)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_transformers() -> Patch:
    """Runs the convolutions, delta rules and gated norms of transformers' models on chunkwise.

    It applies to every installed model that has them, loaded already or not, on CPU and CUDA.

    Raises:
        ImportError: transformers is missing, or older than 5.17.
    """
    with _lock:
        if not _swaps:
            _swaps.extend(list(_find_swaps(_models_folder())))
            for swap in _swaps:
                setattr(swap.owner, swap.attribute, swap.ours)
        handle = Patch(tuple(swap.name for swap in _swaps))
        _handles.add(handle)
        return handle


def _models_folder() -> Path:
    needs = "patch_transformers needs transformers 5.17 or newer"
    if importlib.util.find_spec("transformers") is None:
        raise ImportError(f"{needs}, and it is not installed")
    import transformers

    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 17):
        raise ImportError(f"{needs}, got {transformers.__version__}")
    return Path(transformers.__file__).with_name("models")


def _find_swaps(models: Path) -> Iterator[_Swap]:
    # Reading the sources spares us importing the hundreds of models that have nothing to swap.
    for path in sorted(models.glob("*/modeling_*.py")):
        source = path.read_text(encoding="utf-8")
        functions, norms = _FUNCTION.findall(source), _NORM.findall(source)
        if not functions and not norms:
            continue
        name = f"transformers.models.{path.parent.name}.{path.stem}"
        try:
            module = importlib.import_module(name)
        except ImportError as error:
            warnings.warn(f"{name} stays unpatched: it cannot be imported ({error})", stacklevel=3)
            continue
        for function in functions:
            stock = getattr(module, function)
            yield _Swap(f"{name}.{function}", module, function, stock, FUNCTIONS[function])
        for norm in norms:
            owner = getattr(module, norm)
            ours = gated_norm_forward(owner.forward)
            yield _Swap(f"{name}.{norm}.forward", owner, "forward", owner.forward, ours)
