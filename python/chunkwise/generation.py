"""Sampling inside transformers' `generate`. Importing this module needs transformers."""

from typing import cast

import torch
from transformers import LogitsProcessor

from chunkwise._sampling import sample

__all__ = ["MinPSampler"]


class MinPSampler(LogitsProcessor):
    """Draws each row's next token with `chunkwise.sample`, and sets all other scores to `-inf`.

    It stands in for `do_sample=True, temperature=..., min_p=..., top_k=0`. Put it last in
    `logits_processor` and pass `do_sample=False`, so that `generate` just picks the token that is
    left. It does not suit beam search. A row that `sample` cannot draw from stays as it is.

    Args:
        min_p: From 0 to 1. Tokens less likely than this share of the likeliest are left out.
        temperature: Applied before min-p. 0 picks the likeliest token.
        seed: Makes a draw depend only on the scores, the row and the position. By default each
            step takes a seed from torch's generator, which `torch.manual_seed` sets.
    """

    def __init__(self, min_p: float, *, temperature: float = 1.0, seed: int | None = None) -> None:
        # A call without rows refuses bad parameters now, rather than in the middle of `generate`.
        no_rows = torch.empty(0, 1, dtype=torch.float32, device="cpu")
        sample(no_rows, temperature=temperature, min_p=min_p, seed=0 if seed is None else seed)
        self.min_p, self.temperature, self.seed = min_p, temperature, seed

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        seed = int(torch.randint(1 << 62, (), device="cpu")) if self.seed is None else self.seed
        drawn = sample(
            scores,
            temperature=self.temperature,
            min_p=self.min_p,
            seed=seed,
            offset=input_ids.shape[-1],
        )[:, None]
        others = (torch.arange(scores.shape[1], device=scores.device) != drawn) & (drawn >= 0)
        return cast(torch.FloatTensor, scores.masked_fill(others, -torch.inf))
