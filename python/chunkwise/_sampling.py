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

    Top-k and then top-p cut each row first, and keep the ties of their last value. Each parameter
    is a number, or a tensor with one value per row or one for all.

    It is for inference: it runs with gradients on, but asking for one raises.

    Args:
        probs: `[rows, vocab]`.
        min_p: From 0 to 1.
        top_k: Keeps this many of the largest values. 0 keeps all.
        top_p: From 0 to 1. Keeps the fewest of those that hold this share of their sum.
        pdl: Asks for programmatic dependent launch, where the GPU has it.
        out: Takes the result, in place of a new tensor of the type of `probs`.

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
    with one value per row or one for all. A CUDA graph freezes numbers, so with a `seed` pass
    `offset` as a tensor there. Each cut keeps the ties of its last token.

    Args:
        logits: `[rows, vocab]`.
        temperature: 0 or more. 0 picks the largest logit, and the lowest id on a tie.
        top_k: Keeps this many of the likeliest tokens. 0 keeps all.
        top_p: From 0 to 1. Keeps the fewest of those that hold this share of their probability.
        min_p: From 0 to 1. Tokens less likely than this share of the likeliest are left out.
        seed: Taken modulo 2 ** 64. With one seed for all rows, the row's index joins the counter,
            and row 0 draws as it would with a seed of its own. By default each call takes one from
            torch's generator for the device, in a graph's replays too.
        offset: The position in the seed's stream, such as the decoding step.
        pdl: Asks for programmatic dependent launch, where the GPU has it.
        out: Takes the ids, in place of a new int64 tensor.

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
