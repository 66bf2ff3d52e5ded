"""What `patch_transformers` replaces. Importing this package needs transformers.

There are four parts:

    backbone    finds packed documents once for each call of a model
    layers      run the recurrent and convolutional layers that are listed in `LAYERS`
    functions   serve every other layer, and a listed one whenever it runs its stock `forward`
    norms       fuse the norms in and between the layers
"""

import importlib
import re
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import transformers

from chunkwise._swaps import Swap
from chunkwise._transformers import backbone, functions
from chunkwise._transformers.layers import LAYERS, layer_forward
from chunkwise._transformers.norms import NORMS

_FUNCTION = re.compile(rf"\ndef ({'|'.join(functions.FUNCTIONS)})\(")
_CLASS = re.compile(r"\nclass (\w+)")
_MARKED_CLASS = re.compile(r'\n@use_kernel_forward_from_hub\("(\w+)"\)\nclass (\w+)')
# In some releases these heads do not hand their keywords to their backbones.
_HEADS = ("FalconMambaForCausalLM", "Mamba2ForCausalLM", "MambaForCausalLM")


def find_swaps() -> Iterator[Swap]:
    """Imports every model that has something to replace, and lists the replacements."""
    for name, source in _sources():
        try:
            module = importlib.import_module(name)
        except ImportError as error:
            warnings.warn(f"{name} stays unpatched: it cannot be imported ({error})", stacklevel=3)
            continue
        for function in _FUNCTION.findall(source):
            stock = getattr(module, function)
            ours = functions.replacement(module, function, stock)
            yield Swap(f"{name}.{function}", module, function, stock, ours)

        marks = {class_name: mark for mark, class_name in _MARKED_CLASS.findall(source)}
        _, *parts = _CLASS.split(source)
        for class_name, body in zip(parts[::2], parts[1::2], strict=True):
            wrap: Callable[[Any], Any]
            if class_name in LAYERS:
                wrap = layer_forward
            elif marks.get(class_name) in NORMS:
                wrap = NORMS[marks[class_name]]
            elif class_name in _HEADS:
                wrap = backbone.head_forward
            elif class_name.endswith("Model") and "self.layers = " in body and "input_ids" in body:
                wrap = backbone.backbone_forward
            else:
                continue
            owner = getattr(module, class_name)
            yield Swap(f"{name}.{class_name}.forward", owner, "forward", owner.forward, wrap(owner))


@cache
def _sources() -> list[tuple[str, str]]:
    """Reading the sources spares us importing the hundreds of models that have nothing to swap."""
    found = []
    for path in sorted(Path(transformers.__file__).with_name("models").glob("*/modeling_*.py")):
        source = path.read_text(encoding="utf-8")
        has_layer = any(name in LAYERS for name in _CLASS.findall(source))
        has_gated_norm = "RMSNormGated" in dict(_MARKED_CLASS.findall(source))
        if has_layer or has_gated_norm or _FUNCTION.search(source):
            found.append((f"transformers.models.{path.parent.name}.{path.stem}", source))
    return found
