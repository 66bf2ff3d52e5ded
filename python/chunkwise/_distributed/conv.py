"""The causal convolution with time split over ranks: each gets the inputs that its taps reach."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chunkwise import _native
from chunkwise._autograd import first_derivative_in_python
from chunkwise._conv import OPERATOR, ConvArguments, causal_conv
from chunkwise._distributed.shards import (
    Shards,
    Terms,
    Transfer,
    agree,
    describe,
    eager,
    refuse_states,
)
from chunkwise._schema import Values


@eager
def split_conv(arguments: ConvArguments, out: Tensor | None, group: object) -> Tensor:
    """This rank's output."""
    x, weight, bias, residual = arguments.x, arguments.weight, arguments.bias, arguments.residual
    input_gate, output_gate = arguments.input_gate, arguments.output_gate
    cu_seqlens, seq_idx = arguments.cu_seqlens, arguments.seq_idx
    activation, dilation, state = arguments.activation, arguments.dilation, None

    def check(no_offsets: Tensor | None) -> Terms:
        refuse_states(arguments.state, arguments.return_state)
        _native.check_causal_conv(arguments._replace(cu_seqlens=no_offsets), out)
        return {
            "operation": OPERATOR.name,
            "x": describe(x, per_token=True),
            "weight": describe(weight, per_token=False),
            "bias": describe(bias, per_token=False),
            "input_gate": describe(input_gate, per_token=True),
            "seq_idx": describe(seq_idx, per_token=True),
            **OPERATOR.name_options(arguments),
            "requires_grad": torch.is_grad_enabled() and x.requires_grad,
            "input_gate.requires_grad": (
                torch.is_grad_enabled() and input_gate is not None and input_gate.requires_grad
            ),
        }

    shards, reach = agree(group, x, cu_seqlens, check), (weight.shape[1] - 1) * dilation
    halo = _Halo(shards, reach)
    x, earlier = _WithHalo.apply(halo, x)
    if input_gate is not None:
        input_gate, earlier_gate = _WithHalo.apply(halo, input_gate)
        earlier = (earlier * earlier_gate).to(x.dtype)
    convolve = partial(causal_conv, activation=activation, dilation=dilation)
    count = earlier.shape[1]
    if seq_idx is None:
        offsets = shards.local_offsets(shards.tokens, x.device)
        if count > 0:
            others = 0 if offsets is None else len(offsets) - 2
            state = F.pad(earlier.mT, (reach - count, 0, 0, 0, 0, others))
        convolve = partial(convolve, input_gate=input_gate, output_gate=output_gate)
        y, _ = convolve(
            x, weight, bias, residual=residual, cu_seqlens=offsets, state=state, out=out
        )
        return y
    # A state has only one id, so here the earlier tokens join the input. They are gated already.
    ids = torch.cat([halo.fetch(seq_idx), seq_idx], 1)
    residual, input_gate, output_gate = (
        None if tokens is None else F.pad(tokens, (0, 0, count, 0), value=1)
        for tokens in (residual, input_gate, output_gate)
    )
    convolve = partial(convolve, input_gate=input_gate, output_gate=output_gate)
    y, _ = convolve(torch.cat([earlier, x], 1), weight, bias, residual=residual, seq_idx=ids)
    return y[:, count:] if out is None else out.copy_(y[:, count:])


class _Halo:
    """The tokens that ranks need of earlier ones. A short shard makes that several ranks."""

    def __init__(self, shards: Shards, reach: int) -> None:
        self.shards, self.reach = shards, reach
        self.tokens = self._needed_by(shards.rank)

    def fetch(self, x: Tensor) -> Tensor:
        """The part of the global `[B, T, ...]` tensor that this rank needs, given its own."""
        earlier = x.new_empty(len(x), len(self.tokens), *x.shape[2:])
        self.shards.exchange(self._lent(x), self._borrowed(earlier))
        return earlier

    def return_gradient(self, d_x: Tensor, d_earlier: Tensor) -> list[Tensor]:
        """The reverse of `fetch`. It adds later ranks' shares to `d_x`, in rank order."""
        lent = self._lent(d_x)
        shares = [(rank, torch.empty_like(part)) for rank, part in lent]
        self.shards.exchange(self._borrowed(d_earlier), shares)
        for (_, part), (_, share) in zip(lent, shares, strict=True):
            part += share
        return [d_x]

    def _needed_by(self, rank: int) -> range:
        own = self.shards.tokens_of(rank)
        sequence = self.shards.sequence_across(own.start) if own else None
        first = own.start if sequence is None else max(sequence.start, own.start - self.reach)
        return range(first, own.start)

    def _lent(self, x: Tensor) -> list[Transfer]:
        later = range(self.shards.rank + 1, len(self.shards.bounds) - 1)
        return _parts(x, self.shards.tokens, {rank: self._needed_by(rank) for rank in later})

    def _borrowed(self, earlier: Tensor) -> list[Transfer]:
        owners = {rank: self.shards.tokens_of(rank) for rank in range(self.shards.rank)}
        return _parts(earlier, self.tokens, owners)


def _parts(x: Tensor, held: range, spans: dict[int, range]) -> list[Transfer]:
    """The views of x, which holds the tokens `held`, that lie in each rank's span."""
    parts = []
    for rank, span in spans.items():
        start, stop = max(span.start, held.start), min(span.stop, held.stop)
        if start < stop:
            parts.append((rank, x[:, start - held.start : stop - held.start]))
    return parts


class _WithHalo(torch.autograd.Function):
    """Returns x too, so that its gradient passes through here, and is completed without a copy."""

    @staticmethod
    def forward(ctx: Any, halo: _Halo, x: Tensor) -> tuple[Tensor, Tensor]:
        ctx.halo = halo
        return x.view_as(x), halo.fetch(x)

    @staticmethod
    def backward(ctx: Any, d_x: Tensor, d_earlier: Tensor) -> Values:
        run = partial(ctx.halo.return_gradient, d_x, d_earlier)
        return None, *first_derivative_in_python(OPERATOR.name, run, d_x, d_earlier)
