"""vLLM's recurrent layers on chunkwise.

Each layer's class gets a subclass that overrides only the method between its projections. vLLM
keeps that method out of `torch.compile`, so a compiled graph is valid with and without the plugin.

    layer     what all subclasses share: the settings that they refuse, the log and the warm-up
    rows      from a step's metadata to the tables of a `Pool`
    journal   a `Journal` in the pages that `--use-replayssm` gives
    delta     Gated DeltaNet and KDA
    mamba     Mamba-2 and LFM's convolution
"""

import importlib
from functools import cache
from typing import Any

import vllm
from vllm.logger import init_logger

# The overridden methods and their metadata are private, and change from release to release.
VERSIONS = ("0.36.0",)

_log = init_logger("vllm.chunkwise")


@cache
def register() -> None:
    """Makes vLLM build the subclasses in place of its own layers."""
    if vllm.__version__.partition("+")[0] not in VERSIONS:
        message = "vLLM keeps its own kernels: chunkwise supports vLLM %s, and this is %s"
        _log.warning(message, " and ".join(VERSIONS), vllm.__version__)
        return

    from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot

    from chunkwise._engines.vllm import delta, mamba

    for path, overrides in (delta.LAYERS | mamba.LAYERS).items():
        module, name = f"vllm.{path}".rsplit(".", 1)
        if name in op_registry_oot:
            _log.warning("chunkwise leaves %s alone: another plugin has replaced it", name)
            continue
        try:
            stock = getattr(importlib.import_module(module), name)
        except ImportError as error:
            _log.warning("chunkwise leaves %s alone: it cannot be imported (%s)", name, error)
            continue
        ours = _subclass(stock, overrides, unchanged=_subclass(stock, _NoOverrides))
        PluggableLayer.register_oot(ours, name=name)


class _NoOverrides:
    """An object can change its class only to one whose bases give it the same memory layout."""


def _subclass(stock: type, overrides: type, **members: type) -> type:
    # The name stays, since vLLM and quantisation configs look layers up by it.
    metaclass: Any = type(stock)
    made: type = metaclass(stock.__name__, (overrides, stock), members | {"__module__": __name__})
    return made
