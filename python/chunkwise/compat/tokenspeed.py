"""TokenSpeed's min-p renormalisation."""

from torch import Tensor

from chunkwise._sampling import min_p_renorm
from chunkwise.compat._shared import shape, wrong_shape

__all__ = ["min_p_renorm_prob"]


def min_p_renorm_prob(probs: Tensor, min_p: Tensor, *, enable_pdl: bool = False) -> Tensor:
    """Cuts each row of `probs` `[rows, vocab]` at its own `min_p` `[rows]`, and renormalises it."""
    sizes = shape("probs", probs)
    if len(sizes) == 2 and shape("min_p", min_p) != sizes[:1]:
        raise wrong_shape("min_p", f"[rows] = [{sizes[0]}]", min_p)
    return min_p_renorm(probs, min_p, pdl=enable_pdl)
