"""Min-p and sampling."""

from torch import Tensor

from chunkwise import _native
from chunkwise._autograd import inference_only


def min_p_renorm(
    probs: Tensor, min_p: float | Tensor, *, pdl: bool = False, out: Tensor | None = None
) -> Tensor:
    """Keeps each `p >= min_p * max(p)`, zeroes the rest, and divides by `max(kept sum, 1e-20)`.

    It is for inference: it runs with gradients on, but asking for one raises.

    Args:
        probs: `[rows, vocab]`.
        min_p: From 0 to 1: a number, or one value per row.
        pdl: Asks for programmatic dependent launch, where the GPU has it.
        out: Takes the result, in place of a new tensor of the type of `probs`.

    Raises:
        ValueError: A shape, a value or a device is wrong. Nothing has been written.
        TypeError: An argument has the wrong type.
        RuntimeError: The tensors are on a GPU, and the driver or NVRTC is missing.
    """
    kept = _native.min_p_renorm(probs, min_p, pdl, out)
    if kept is None:
        return inference_only("min_p_renorm", _native.min_p_renorm, probs, min_p, pdl, out)
    return kept


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    seed: int | Tensor,
    offset: int | Tensor = 0,
    pdl: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Applies temperature, softmax and min-p to each row, and draws one token from it.

    A draw depends only on its own row, seed and offset. Each parameter is a number, or a tensor
    with one value per row or one for all. A CUDA graph freezes numbers, so pass `offset` as a
    tensor there.

    Args:
        logits: `[rows, vocab]`.
        temperature: 0 or more. 0 picks the largest logit, and the lowest id on a tie.
        min_p: From 0 to 1. Tokens less likely than this share of the likeliest are left out.
        seed: Taken modulo 2 ** 64. With one seed for all rows, the row's index joins the counter,
            and row 0 draws as it would with a seed of its own.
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
    return _native.sample(logits, temperature, min_p, seed, offset, pdl, out)
