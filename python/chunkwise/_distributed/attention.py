"""Linear attention with time split over ranks.

A rank's tokens fall into up to three pieces: the end of a sequence from earlier ranks, whole
sequences, and the start of a sequence for later ranks. Each is one ordinary call. Only where a
sequence passes right through a rank is more work needed, for its summary.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from chunkwise import _native
from chunkwise._attention import OPERATOR, AttentionArguments, output_shape
from chunkwise._autograd import first_derivative_in_python, in_memory
from chunkwise._distributed.scan import Summary, carry
from chunkwise._distributed.shards import Shards, Terms, agree, describe, eager, refuse_states
from chunkwise._operator import Gradients
from chunkwise._schema import Values
from chunkwise._tracers import is_traced

# The names of the arguments that have a gradient.
_FLOATS = [OPERATOR.schema.names[index] for index in OPERATOR.schema.differentiable]
_STATE = _FLOATS.index("state")


@eager
def split_attention(arguments: AttentionArguments, out: Tensor | None, group: object) -> Tensor:
    """This rank's output."""
    floats = _floats(arguments)

    def check(no_offsets: Tensor | None) -> Terms:
        refuse_states(arguments.state, arguments.return_state)
        _native.check_linear_attention(arguments._replace(cu_seqlens=no_offsets), out)
        recorded = torch.is_grad_enabled() and any(
            x.requires_grad for x in floats.values() if x is not None
        )
        return {
            "operation": OPERATOR.name,
            **{name: describe(x, per_token=_is_per_token(x)) for name, x in floats.items()},
            **OPERATOR.name_options(arguments),
            "requires_grad": recorded,
        }

    shards = agree(group, arguments.v, arguments.cu_seqlens, check)
    if out is None:
        return cast(Tensor, _SplitAttention.apply(shards, arguments, *floats.values()))
    _Pieces(shards, arguments).forward(out)
    return out


def _floats(arguments: AttentionArguments) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in _FLOATS}


def _with_floats(arguments: AttentionArguments, floats: Iterable[Any]) -> AttentionArguments:
    return arguments._replace(**dict(zip(_FLOATS, floats, strict=True)))


def _run(arguments: AttentionArguments, out: Tensor | None) -> Any:
    return (OPERATOR if is_traced() else OPERATOR.run)(arguments, out)


def _run_backward(
    arguments: AttentionArguments,
    d_out: Tensor,
    d_final: Tensor | None,
    wanted: list[bool | Tensor],
) -> Gradients:
    """A piece's gradients. A tensor among `wanted` takes its gradient."""
    if not is_traced():
        return _native.linear_attention_backward(arguments, d_out, d_final, wanted) or ()
    wishes = [wish is not False for wish in wanted]
    gradients = OPERATOR.traced_gradients(arguments, d_out, d_final, wishes)
    return [
        wish.copy_(x) if isinstance(wish, Tensor) and x is not None else x
        for wish, x in zip(wanted, gradients, strict=True)
    ]


def _is_per_token(x: Tensor | None) -> bool:
    return x is not None and x.ndim > 2


@dataclass
class _Piece:
    """Some of this rank's tokens, and the ranks of their sequence if others share it."""

    tokens: range
    ranks: range | None = None


class _Pieces:
    """One rank's part of a call."""

    def __init__(self, shards: Shards, arguments: AttentionArguments) -> None:
        self.shards, self.arguments = shards, arguments
        self.floats = list(_floats(arguments).values())
        start, stop = shards.tokens.start, shards.tokens.stop
        self.ending = self.starting = self.passing = None
        first, last = shards.sequence_across(start), shards.sequence_across(stop)
        if first is not None and first == last:
            self.passing, start = _Piece(shards.tokens, shards.ranks_of(first)), stop
        else:
            if first is not None:
                self.ending = _Piece(range(start, first.stop), shards.ranks_of(first))
                start = first.stop
            if last is not None:
                self.starting = _Piece(range(last.start, stop), shards.ranks_of(last))
                stop = last.start
        self.whole = _Piece(range(start, stop)) if start < stop else None

    def forward(self, out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Fills `out`. Returns the state that came in, and a passing sequence's transition."""
        summary = transition = state = None
        if self.starting:
            final = self._run(self.starting, None, out, summarise=True)
            summary = Summary(cast(range, self.starting.ranks), final, None)
        if self.passing:
            final, transition = self._run(self.passing, None, out, summarise=True), self._transit()
            summary = Summary(cast(range, self.passing.ranks), final, transition)
        if self.whole:
            self._run(self.whole, None, out)
        if resumed := self.ending or self.passing:
            state = self._new_state()
        carry(self.shards, summary, None if state is None else (self.shards.rank - 1, state))
        if resumed:
            self._run(resumed, state, out)
        return state, transition

    def backward(
        self, d_out: Tensor, state: Tensor | None, transition: Tensor | None, wanted: list[bool]
    ) -> list[Tensor | None]:
        """The gradients of this rank's tokens, and their share of the others."""
        gradients = [
            None if not wish else x.new_empty(x.shape) if _is_per_token(x) else torch.zeros_like(x)
            for x, wish in zip(self.floats, wanted, strict=True)
        ]
        summary = d_final = None
        if resumed := self.ending or self.passing:
            d_state = self._new_state()
            self._differentiate(
                resumed, state, d_out, None, gradients if self.ending else [], d_state
            )
            if transition is not None and transition.shape[-1] > 1:
                transition = transition.mT
            summary = Summary(cast(range, resumed.ranks)[::-1], d_state, transition)
        if self.whole:
            self._differentiate(self.whole, None, d_out, None, gradients)
        if continued := self.starting or self.passing:
            d_final = self._new_state()
        carry(self.shards, summary, None if d_final is None else (self.shards.rank + 1, d_final))
        if continued:
            start = state if self.passing else None
            self._differentiate(continued, start, d_out, d_final, gradients)
        return gradients

    def _cut(self, piece: _Piece, x: Any) -> Any:
        start = piece.tokens.start - self.shards.tokens.start
        return x.narrow(1, start, len(piece.tokens)) if _is_per_token(x) else x

    def _arguments(self, piece: _Piece, state: Tensor | None) -> AttentionArguments:
        offsets = None
        if piece.ranks is None:
            offsets = self.shards.local_offsets(piece.tokens, self.arguments.v.device)
        cut = _with_floats(self.arguments, (self._cut(piece, x) for x in self.floats))
        return cut._replace(state=state, cu_seqlens=offsets)

    def _new_state(self) -> Tensor:
        k, v = self.arguments.k, self.arguments.v
        sizes = len(v), v.shape[-2], k.shape[-1], v.shape[-1]
        return torch.empty(sizes, dtype=torch.float32, device=v.device)

    def _run(
        self, piece: _Piece, state: Tensor | None, out: Tensor, *, summarise: bool = False
    ) -> Any:
        arguments = self._arguments(piece, state)._replace(return_state=summarise)
        return _run(arguments, self._cut(piece, out))[1]

    def _transit(self) -> Tensor:
        """What the tokens make of the identity, when they have no values to add."""
        v, beta, key_dim = self.arguments.v, self.arguments.beta, self.arguments.k.shape[-1]
        identity = torch.eye(key_dim, dtype=torch.float32, device=v.device)
        arguments = self.arguments._replace(
            v=v.new_zeros(*v.shape[:-1], key_dim),
            state=identity.repeat(len(v), v.shape[-2], 1, 1),
            skip=None,
            cu_seqlens=None,
            return_state=True,
        )
        transition: Tensor = _run(arguments, None)[1]
        return transition if beta is not None else transition.diagonal(0, 2, 3)[..., None].clone()

    def _differentiate(
        self,
        piece: _Piece,
        state: Tensor | None,
        d_out: Tensor,
        d_final: Tensor | None,
        gradients: list[Tensor | None],
        d_state: Tensor | None = None,
    ) -> None:
        """Writes the piece's part of each of the `gradients`, or adds its share."""
        wanted: list[bool | Tensor] = [False] * len(self.floats)
        for index, x in enumerate(gradients):
            wanted[index] = self._cut(piece, x) if _is_per_token(x) else x is not None
        wanted[_STATE] = False if d_state is None else d_state
        shares = _run_backward(
            self._arguments(piece, state), self._cut(piece, d_out), d_final, wanted
        )
        for total, share in zip(gradients, shares, strict=False):
            if total is not None and share is not None and not _is_per_token(total):
                total += share


class _SplitAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shards: Shards, arguments: AttentionArguments, *floats: Any) -> Tensor:
        out = arguments.v.new_empty(output_shape(arguments.v))
        ctx.save_for_backward(*floats, *_Pieces(shards, arguments).forward(out))
        ctx.shards, ctx.options = shards, _with_floats(arguments, [None] * len(floats))
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Values:
        *floats, state, transition = ctx.saved_tensors
        pieces = _Pieces(ctx.shards, _with_floats(ctx.options, floats))
        wanted = ctx.needs_input_grad[2:]
        run = partial(pieces.backward, in_memory(d_out), state, transition, list(wanted))
        return None, None, *first_derivative_in_python(OPERATOR.name, run, *floats, d_out)
