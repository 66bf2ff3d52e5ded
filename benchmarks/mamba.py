"""Mamba-2 and Gated DeltaProduct, with their layers' options inside the call."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import chunkwise
from benchmarks.attention import Attention, exact, output_of
from benchmarks.workload import Call, gpu_peer, normal

# That of Nemotron's configurations, for the peers.
CHUNK_SIZE = 128


@dataclass(frozen=True)
class Mamba2(Attention):
    """Its `variant` is `"simple_gla"`, to which it adds the time step and the skip."""

    def draw(self) -> dict[str, Any]:
        heads = self.value_heads
        a_log = (self.decay_factor * torch.logspace(-3, 1, heads)).log()
        return super().draw() | dict(
            log_decay=normal(self.batch, self.tokens, heads),
            gate=chunkwise.Gate(a_log, torch.linspace(-5, -2, heads), scales_values=True),
            skip=normal(heads, dtype=torch.float32),
            scale=1.0,
        )

    def exact(self, arguments: dict[str, Any], state: Tensor | None = None) -> Tensor:
        q, k, x, gate = (arguments[name] for name in ("q", "k", "v", "gate"))
        dt = F.softplus(arguments["log_decay"] + gate.dt_bias)
        plain = dict(q=q * self.key_dim**0.5, k=k, v=x * dt[..., None], normalize_qk=False)
        o = exact(plain | dict(log_decay=-gate.a_log.exp() * dt), state)
        output: Tensor = o + arguments["skip"][:, None] * x
        return output

    def peers(
        self, arguments: dict[str, Any], state: Tensor | None = None, training: bool = False
    ) -> dict[str, Call]:
        c, b, x, dt, skip = (arguments[name] for name in ("q", "k", "v", "log_decay", "skip"))
        a, bias = -arguments["gate"].a_log.exp(), arguments["gate"].dt_bias
        if state is not None:
            module = gpu_peer("mamba_ssm.ops.triton.selective_state_update")
            if module is None or self.tokens > 1:
                return {}
            dt, a, skip, bias = (
                part[..., None].expand(*part.shape, self.value_dim)
                for part in (dt[:, 0], a, skip, bias)
            )
            a = a[..., None].expand(-1, -1, self.key_dim)
            step = state.mT.contiguous(), x[:, 0], dt, a, b[:, 0], c[:, 0], skip, None, bias, True
            return {"mamba-ssm": lambda: module.selective_state_update(*step)[:, None]}
        scans = {"transformers": transformers_scan()} if x.is_cpu else {}
        if module := gpu_peer("mamba_ssm.ops.triton.ssd_combined"):
            scans["mamba-ssm"] = module.mamba_chunk_scan_combined
        options = dict(D=skip, dt_bias=bias, dt_softplus=True, return_final_states=True)
        return {
            name: partial(output_of, scan, x, dt, a, b, c, CHUNK_SIZE, **options)
            for name, scan in scans.items()
            if scan
        }


def transformers_scan() -> Any:
    """What a Mamba-2 model runs where no kernels are installed, if transformers is."""
    try:
        from transformers.models.mamba2 import modeling_mamba2
    except ImportError:
        return None
    return inspect.unwrap(modeling_mamba2.mamba2_chunk_scan)


@dataclass(frozen=True)
class DeltaProduct(Attention):
    """Its `variant` is `"gdn"`, with several updates for each token."""

    updates: int = 3

    def draw(self) -> dict[str, Any]:
        rows = self.batch, self.tokens, self.updates
        return super().draw() | dict(
            k=normal(*rows, self.key_heads, self.key_dim, dtype=self.dtype),
            v=normal(*rows, self.value_heads, self.value_dim, dtype=self.dtype),
            beta=torch.rand(*rows, self.value_heads),
        )

    def exact(self, arguments: dict[str, Any], state: Tensor | None = None) -> Tensor:
        n = self.updates
        rows = {name: arguments[name].flatten(1, 2) for name in ("k", "v", "beta")}
        rows["q"] = arguments["q"].repeat_interleave(n, 1)
        rows["log_decay"] = F.pad(arguments["log_decay"][:, :, None], (0, 0, 0, n - 1)).flatten(
            1, 2
        )
        return exact(arguments | rows, state)[:, n - 1 :: n]

    def flops(self) -> int:
        return super().flops() * (2 * self.updates + 1) // 3

    def peers(
        self, arguments: dict[str, Any], state: Tensor | None = None, training: bool = False
    ) -> dict[str, Call]:
        module = gpu_peer("fla.ops.gated_delta_product")
        if module is None or state is not None:
            return {}

        def call() -> Tensor:
            k, v, beta = (arguments[name].flatten(1, 2) for name in ("k", "v", "beta"))
            inputs = arguments["q"], k, v, arguments["log_decay"], beta, self.updates
            options = dict(use_qk_l2norm_in_kernel=True, output_final_state=not training)
            return output_of(module.chunk_gated_delta_product, *inputs, **options)

        return {"fla": call}
