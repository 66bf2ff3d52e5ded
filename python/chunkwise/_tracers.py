"""Whether a tracer or a dispatch mode is watching. It must then see a registered operator.

The fast answers come from private names of torch. Where one is missing, the answer is the one that
is slower and always right.
"""

import sys
from collections.abc import Callable

import torch
from torch.compiler import is_dynamo_compiling


def _query(owner: object, name: str) -> Callable[[], object]:
    return getattr(owner, name, lambda: True)


# This thread's modes, which autograd hands on to the threads of a backward pass.
_has_modes = _query(torch._C, "_len_torch_dispatch_stack")
# The modes of any thread, among them those that run before autograd, as in `torch.export`.
_has_entered_mode = _query(
    sys.modules.get("torch.utils._python_dispatch"), "is_in_torch_dispatch_mode"
)
# torch is removing TorchScript. Where this name is gone, so is that tracer.
is_jit_tracing = getattr(torch.jit, "is_tracing", lambda: False)
# The same at less cost, which Dynamo cannot trace.
_has_jit_tracer = getattr(torch._C, "_is_tracing", is_jit_tracing)

has_transforms = _query(torch._C, "_are_functorch_transforms_active")


def is_traced() -> bool:
    """Whether a call must go through torch's dispatcher, and not straight to the extension."""
    return bool(is_dynamo_compiling() or _has_modes() or _has_entered_mode() or _has_jit_tracer())


def records_a_graph() -> bool:
    """Whether the operators are being recorded, and not only watched as by a FLOP counter."""
    if is_dynamo_compiling():
        return True
    if not is_traced():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return is_jit_tracing() or get_proxy_mode() is not None


def traces_for_onnx() -> bool:
    """Whether the ONNX exporter that is built on `jit.trace` is recording."""
    return bool(is_jit_tracing() and torch.onnx.is_in_onnx_export())
