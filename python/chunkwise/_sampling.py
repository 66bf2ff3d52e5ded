"""Top-k, top-p and min-p: renormalising probabilities, and sampling from logits."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from chunkwise import _native
from chunkwise._operator import Operator
from chunkwise._schema import SYMBOLIC
from chunkwise._tracers import is_traced


class _MinPArguments(NamedTuple):
    probs: Tensor
    min_p: float | Tensor
    top_k: Annotated[int | Tensor, SYMBOLIC]
    top_p: float | Tensor
    pdl: bool


class _SampleArguments(NamedTuple):
    logits: Tensor
    temperature: float | Tensor
    top_k: Annotated[int | Tensor, SYMBOLIC]
    top_p: float | Tensor
    min_p: float | Tensor
    seed: Annotated[int | Tensor, SYMBOLIC]
    offset: Annotated[int | Tensor, SYMBOLIC]
    pdl: bool


def min_p_renorm(
    probs: Tensor,
    min_p: float | Tensor,
    *,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    pdl: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Keeps each `p >= min_p * max(p)`, zeroes the rest, and divides by `max(kept sum, 1e-20)`.

    Top-k and then top-p are applied first. Each also keeps the values that tie with the last one
    it keeps. A parameter is a number, or a tensor with one value for each row or one for all.

    The call runs while gradients are enabled, but a backward pass through it raises
    `NotImplementedError`.

    Args:
        probs: `[rows, vocab]`.
        min_p: From 0 to 1.
        top_k: Keeps this many of the largest values. 0 keeps all.
        top_p: From 0 to 1. Keeps the fewest of those that hold this share of their sum.
        pdl: Asks for programmatic dependent launch, where the GPU has it.
        out: A tensor to write the result into. By default it is new, and has the type of `probs`.

    Returns:
        The renormalised probabilities `[rows, vocab]`.

    Raises:
        ValueError: A shape, a value or a device is wrong. Nothing has been written.
        TypeError: An argument has the wrong type.
        RuntimeError: The tensors are on a GPU, and the driver or NVRTC is missing.
    """
    arguments = probs, min_p, top_k, top_p, pdl
    results = None if is_traced() else _native.min_p_renorm(arguments, out)
    return (results or MIN_P(arguments, out))[0]


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    pdl: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Applies temperature, softmax, top-k, top-p and min-p to each row, and draws one token.

    A draw depends only on its own row, seed and offset. Each parameter is a number, or a tensor
    with one value per row or one for all. Each cut also keeps the tokens that tie with the last
    one it keeps. A CUDA graph freezes plain numbers, so if you capture a call with a `seed`, pass
    `offset` as a tensor.

    Args:
        logits: `[rows, vocab]`.
        temperature: 0 or more. 0 picks the largest logit, and the lowest id on a tie.
        top_k: Keeps this many of the likeliest tokens. 0 keeps all.
        top_p: From 0 to 1. Keeps the fewest of those that hold this share of their probability.
        min_p: From 0 to 1. Tokens less likely than this share of the likeliest are left out.
        seed: Taken modulo `2 ** 64`. With one seed for all rows, a draw also depends on its row's
            index, and row 0 draws as it would with a seed of its own. By default each call, and
            each replay of a graph, takes a new seed from torch's generator for the device.
        offset: The position in the seed's stream, such as the decoding step.
        pdl: Asks for programmatic dependent launch, where the GPU has it.
        out: An int64 or int32 tensor to write the ids into. By default they are int64.

    Returns:
        `[rows]` ids. A row with a NaN or `+inf`, or with no finite logit, gives -1.

    Raises:
        ValueError: A shape, a value or a device is wrong. Nothing has been written.
        TypeError: An argument has the wrong type.
        RuntimeError: The tensors are on a GPU, and the driver or NVRTC is missing.
    """
    if seed is None:
        seed = _new_seed(logits)
    if traced := is_traced():
        logits, seed, offset = logits.detach(), _signed(seed), _signed(offset)
    arguments = logits, temperature, top_k, top_p, min_p, seed, offset, pdl
    return (SAMPLE if traced else _native.sample)(arguments, out)[0]


def _new_seed(logits: object) -> int | Tensor:
    """One from torch's generator. It stays in the device's memory, so nothing waits for it."""
    if not isinstance(logits, Tensor):
        return 0  # The extension refuses the call.
    return torch.randint(1 << 62, (), device=logits.device)


def _signed(value: int | Tensor) -> int | Tensor:
    """The 64-bit integer that is equal modulo 2 ** 64."""
    if isinstance(value, Tensor) or -(1 << 63) <= value < 1 << 63:
        return value
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


class _MinPRenorm(Operator[_MinPArguments, tuple[Tensor]]):
    name = "min_p_renorm"
    declaration = _MinPArguments
    run = staticmethod(_native.min_p_renorm)

    def allocate(self, arguments: _MinPArguments) -> tuple[Tensor]:
        return (arguments.probs.new_empty(arguments.probs.shape),)


class _Sample(Operator[_SampleArguments, tuple[Tensor]]):
    name = "sample"
    declaration = _SampleArguments
    run = staticmethod(_native.sample)

    def allocate(self, arguments: _SampleArguments) -> tuple[Tensor]:
        return (arguments.logits.new_empty(arguments.logits.shape[:1], dtype=torch.int64),)


MIN_P, SAMPLE = _MinPRenorm(), _Sample()
