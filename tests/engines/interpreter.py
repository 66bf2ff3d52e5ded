"""Without a GPU, the engines' own Triton kernels run in Triton's interpreter. Import this first."""

import os
from unittest import mock

import torch

# vLLM otherwise posts usage statistics, and opens a socket to the outside to learn its address.
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def interpret():
    # With an empty list of devices, vLLM does not take the lack of a driver for a broken Triton.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

    import numpy as np
    import triton.language as tl
    from triton.runtime import autotuner, interpreter

    # Tuning needs a GPU's clock, and any configuration gives the right answer.
    tuner = autotuner.Autotuner.__init__
    autotuner.Autotuner.__init__ = lambda self, function, names, configs, *rest, **keywords: tuner(
        self, function, names, configs[:1], *rest, **keywords
    )

    # Kernels keep aliases of these, which the interpreter's own patching would miss.
    for name in "exp", "exp2", "log", "log2":
        setattr(tl, name, _late(tl.math, name))
    tl.gather = _late(tl.core, "gather")

    launch = interpreter.GridExecutor.__call__

    def launch_as_compiled(self, *arguments, **keywords):
        # A grid function of vLLM's writes to the arguments, which have been converted by then.
        if callable(grid := self.grid):
            self.grid = lambda converted: grid(dict(converted))
        with mock.patch.dict(self.fn.__globals__, range=lambda *x: map(_Counter, range(*x))):
            launch(self, *arguments, **keywords)

    interpreter.GridExecutor.__call__ = launch_as_compiled

    # The interpreter keeps bfloat16 as 16-bit integers. It truncates to them, and does its
    # arithmetic on those integers.
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def widen(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(x):
        values = torch.from_numpy(np.array(x.data, np.float32)).bfloat16()
        return handle(values.view(torch.uint16).numpy(), tl.bfloat16)

    def cast_impl(self, x, dtype):
        return narrow(widen(x)) if dtype.scalar == tl.bfloat16 else cast(self, widen(x), dtype)

    def binary_op(self, a, b, function):
        result = binary(self, widen(a), widen(b), function)
        is_number = result.data.dtype != bool
        return narrow(result) if a.dtype.scalar == tl.bfloat16 and is_number else result

    builder.cast_impl, builder.binary_op = cast_impl, binary_op
    builder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    builder.get_bf16 = lambda self, value: narrow(handle(np.array([value], np.float32), tl.float32))


class _Counter(int):
    """A loop's variable, which a compiled kernel can convert like any other scalar."""

    def to(self, dtype):
        return self


def _late(module, name):
    return lambda *arguments, **keywords: getattr(module, name)(*arguments, **keywords)


if DEVICE == "cpu":
    interpret()
    # Compiling the engines' small torch functions would take longer than all else.
    torch.compiler.set_stance("force_eager")
