"""Linear attention: prefill, training and decode, for each member of the family."""

import functools
import inspect
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import chunkwise
from benchmarks import onnxruntime_peer
from benchmarks.workload import Call, Workload, gpu_peer, gradient, normal, size_of
from tests import reference

# The reference goes token by token, so it checks only this many of a sequence's first tokens.
SAMPLE_TOKENS = 192
JOURNAL_LENGTH = 16


@dataclass(frozen=True)
class Attention:
    """A shape and a variant. The delta rule has the q/k norm inside, and KDA its gates too."""

    variant: Literal["gdn", "kda", "gla", "simple_gla"]
    batch: int
    tokens: int
    key_heads: int = 16
    value_heads: int = 32
    key_dim: int = 128
    value_dim: int = 128
    lower_bound: float | None = None
    # Of the sequences packed into the one row.
    lengths: tuple[int, ...] = ()
    batch_invariant: bool = False
    # Of q, k and v, if not the device's usual one.
    dtype: torch.dtype | None = None
    decay_factor: float = 1.0
    # Of a pool.
    state_dtype: torch.dtype = torch.float32
    journal: bool = False
    # Whether the caller has normalised q and k already.
    has_unit_keys: bool = False
    # Peers compile for minutes for each type and each count of heads, so some cases have none.
    has_peers: bool = True

    def draw(self) -> dict[str, Any]:
        """The arguments of a call. Decays run from 1e-5 to 1 a token: some heads hardly forget."""
        rows, heads = (self.batch, self.tokens), self.value_heads
        q, k = (normal(*rows, self.key_heads, self.key_dim, dtype=self.dtype) for _ in range(2))
        if self.has_unit_keys:
            q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
        v = normal(*rows, heads, self.value_dim, dtype=self.dtype)
        arguments: dict[str, Any] = dict(q=q, k=k, v=v)
        rates = self.decay_factor * torch.logspace(-5, 0, heads)
        if self.variant == "kda":
            bias = normal(heads, self.key_dim, dtype=torch.float32) - 3
            arguments |= dict(
                log_decay=normal(*rows, heads, self.key_dim),
                gate=chunkwise.Gate(torch.linspace(-1, 1, heads), bias, self.lower_bound),
                beta=normal(*rows, heads),
                beta_sigmoid_scale=1.0,
            )
        elif self.variant == "gla":
            raw = torch.rand(*rows, heads, self.key_dim)
            arguments["log_decay"] = (-rates[:, None] * raw).to(q.dtype)
        else:
            arguments["log_decay"] = -rates * torch.rand(*rows, heads)
        if self.variant == "gdn":
            arguments["beta"] = torch.rand(*rows, heads)
        if self.lengths:
            arguments["cu_seqlens"] = torch.tensor([0, *accumulate(self.lengths)])
        return arguments | dict(normalize_qk="beta" in arguments and not self.has_unit_keys)

    def prefill(self) -> Workload:
        arguments = self.draw()
        span = slice(min(SAMPLE_TOKENS, *self.lengths, self.tokens))
        return Workload(
            lambda: self.run(arguments, return_state=True),
            lambda o: (o[:1, span], self.exact(head_of(arguments, span))),
            size_of([*tensors_of(arguments), self.output_like(arguments)]),
            self.flops(),
            self.peers(arguments) if self.has_peers else {},
        )

    def training(self) -> Workload:
        """Returns q's gradient, which at a token depends on no later one."""
        arguments, span = self.draw(), slice(SAMPLE_TOKENS)
        inputs = tensors_of(arguments)
        upstream = torch.randn_like(self.output_like(arguments))

        def sample(dq: Tensor) -> tuple[Tensor, Tensor]:
            head = head_of(arguments, span)
            backward = gradient(lambda: self.exact(head), [head["q"]], upstream[:1, span].double())
            return dq[:1, span], backward()

        peers = self.peers(arguments, training=True) if self.has_peers else {}
        return Workload(
            gradient(lambda: self.run(arguments), inputs, upstream),
            sample,
            3 * size_of(inputs) + 2 * upstream.nbytes,
            3 * self.flops(),
            {name: gradient(call, inputs, upstream) for name, call in peers.items()},
            tolerance=2e-2,
        )

    def decode(self) -> Workload:
        """Updates a pool of `[V, K]` states in place, so only the first call can be checked."""
        arguments = self.draw()
        span = slice(min(SAMPLE_TOKENS, *self.lengths[:1], self.tokens))
        states = self.draw_states()
        start, pool = states.contiguous(), self.pool(states)
        has_peers = self.has_peers and not self.lengths and self.state_dtype == torch.float32
        return Workload(
            lambda: self.run(arguments, state=pool),
            lambda o: (o[:1, span], self.exact(head_of(arguments, span), start[:1])),
            size_of([*tensors_of(arguments), self.output_like(arguments)])
            + self.bytes_moved(states),
            peers=self.peers(arguments, start) if has_peers else {},
        )

    def draw_states(self) -> Tensor:
        shape = len(self.lengths) or self.batch, self.value_heads, self.value_dim, self.key_dim
        return normal(*shape, dtype=self.state_dtype).mT

    def pool(self, states: Tensor) -> chunkwise.Pool:
        """Journals start at all levels, as a server's are, so that each step folds in some of them.

        The first slot's is empty, so `states[0]` is its state.
        """
        slots = torch.arange(len(states))
        if not self.journal:
            return chunkwise.Pool(states, slots)
        token = replace(self, batch=len(states), tokens=1, lengths=()).draw()
        per_channel, dtype = self.variant in ("kda", "gla"), token["k"].dtype
        journal = chunkwise.Journal(states, self.key_heads, dtype, per_channel, JOURNAL_LENGTH)
        levels = slots * max(1, JOURNAL_LENGTH // len(slots)) % JOURNAL_LENGTH
        for level in range(JOURNAL_LENGTH - 1):
            filling = slots.where(levels > level, -1)
            self.run(token, state=chunkwise.Pool(states, filling, journal=journal))
        return chunkwise.Pool(states, slots, journal=journal)

    def bytes_moved(self, states: Tensor) -> int:
        """A state is read in each step, and written in each or whenever its journal is full."""
        tokens = self.batch * self.tokens / len(states)
        return int(states.nbytes * (1 + (tokens / JOURNAL_LENGTH if self.journal else 1)))

    def run(self, arguments: dict[str, Any], **more: Any) -> Tensor:
        if not self.batch_invariant:
            return chunkwise.linear_attention(**arguments, **more)[0]
        chunkwise.set_batch_invariant(True)
        try:
            return chunkwise.linear_attention(**arguments, **more)[0]
        finally:
            chunkwise.set_batch_invariant(False)

    def exact(self, arguments: dict[str, Any], state: Tensor | None = None) -> Tensor:
        return exact(arguments, state)

    def output_like(self, arguments: dict[str, Any]) -> Tensor:
        """A view of v with the output's shape."""
        v: Tensor = arguments["v"]
        return v[:, :, 0] if v.ndim == 5 else v

    def flops(self) -> int:
        """Those of reading and writing the state, which every chunk form has."""
        products = 3 if self.variant in ("gdn", "kda") else 2
        pairs = self.batch * self.tokens * self.value_heads
        return 2 * products * pairs * self.key_dim * self.value_dim

    def peers(
        self, arguments: dict[str, Any], state: Tensor | None = None, training: bool = False
    ) -> dict[str, Call]:
        options = dict(
            g=arguments["log_decay"],
            cu_seqlens=arguments.get("cu_seqlens"),
            initial_state=state,
            output_final_state=not training,
        )
        if "beta" in arguments:
            options |= dict(
                beta=arguments["beta"], use_qk_l2norm_in_kernel=arguments["normalize_qk"]
            )
        if gate := arguments.get("gate"):
            options |= dict(
                use_gate_in_kernel=True,
                use_beta_sigmoid_in_kernel=True,
                A_log=gate.a_log,
                dt_bias=gate.dt_bias.flatten(),
                lower_bound=gate.lower_bound,
                safe_gate=gate.lower_bound is not None,
            )
        form = "chunk" if state is None else "fused_recurrent"
        rule = "gated_delta_rule" if self.variant == "gdn" else self.variant
        modules = {"fla": gpu_peer(f"fla.ops.{rule}")}
        if (self.key_dim, self.value_dim) == (128, 128) and self.dtype != torch.float32:
            modules["FlashQLA"] = gpu_peer("flash_qla")
        qkv = [arguments[name] for name in "qkv"]
        peers: dict[str, Call] = {
            name: functools.partial(output_of, function, *qkv, **options)
            for name, module in modules.items()
            if (function := getattr(module, f"{form}_{rule}", None))
        }
        if self.variant == "gdn" and qkv[0].is_cpu and qkv[0].dtype == torch.float32:
            if not training:
                peers |= onnxruntime_peer.gated_delta_rule(arguments, state)
            elif self.key_heads == self.value_heads and not self.lengths:
                peers |= transformers_peer(qkv, options)
        return peers


def transformers_peer(qkv: list[Tensor], options: dict[str, Any]) -> dict[str, Call]:
    """What Qwen3.5 runs where no kernels are installed."""
    try:
        from transformers.models.qwen3_5 import modeling_qwen3_5
    except ImportError:
        return {}
    rule = inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    return {"transformers": functools.partial(output_of, rule, *qkv, **options)}


def output_of(function: Any, *arguments: Any, **options: Any) -> Tensor:
    output: Tensor = function(*arguments, **options)[0]
    return output


def tensors_of(arguments: dict[str, Any]) -> list[Tensor]:
    return [arguments[name] for name in ("q", "k", "v", "log_decay", "beta") if name in arguments]


def head_of(arguments: dict[str, Any], span: slice) -> dict[str, Any]:
    """The arguments for the first row's tokens in `span`, in float64."""
    names = {"q", "k", "v", "log_decay", "beta"} & arguments.keys()
    return arguments | {name: arguments[name][:1, span].detach().double() for name in names}


def exact(arguments: dict[str, Any], state: Tensor | None = None) -> Tensor:
    q, k, v, log_decay = (arguments[name] for name in ("q", "k", "v", "log_decay"))
    beta = arguments.get("beta")
    if arguments["normalize_qk"]:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    if gate := arguments.get("gate"):
        rate, raw = gate.a_log.exp()[:, None], log_decay + gate.dt_bias
        bounded = gate.lower_bound is not None
        log_decay = (
            gate.lower_bound * (rate * raw).sigmoid() if bounded else -rate * F.softplus(raw)
        )
        beta = arguments["beta"].sigmoid()
    output: Tensor = reference.attention(q, k, v, log_decay, beta, state=state)[0]
    return output
