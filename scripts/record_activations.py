"""Records one head's inputs and output gradient in a model that `examples/train.py` trained.

    python scripts/record_activations.py MODEL_FOLDER FILE

The conformance suite reads `FILE` as `tests/attention/trained.bin`. It has the head with the
slowest decay, as little-endian bf16: q, k, v and the output's gradient, each `[TOKENS, 128]`; the
decay and beta before their gates, each `[TOKENS]`; then `a_log` and `dt_bias`.
"""

import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import chunkwise
from chunkwise._transformers import documents

TOKENS = 136


def main(folder: Path, file: Path) -> None:
    heads: list[tuple[Tensor, int, list[Tensor]]] = []

    def record(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
        out, state = chunkwise.linear_attention(q, k, v, **options)
        out.retain_grad()
        gate, group = options["gate"], v.shape[2] // q.shape[2]
        for head in range(v.shape[2]):
            inputs = [q[0, :, head // group], k[0, :, head // group], v[0, :, head]]
            gates = [options["log_decay"][0, :, head], options["beta"][0, :, head]]
            heads.append((out, head, [*inputs, *gates, gate.a_log[head], gate.dt_bias[head]]))
        return out, state

    def rate(head: tuple[Tensor, int, list[Tensor]]) -> float:
        *_, decay, _, a_log, dt_bias = (x.detach().float() for x in head[2])
        return float(a_log.exp() * torch.nn.functional.softplus(decay + dt_bias).mean())

    text = (folder / "held_out.txt").read_text(encoding="utf-8")[: 2 * TOKENS]
    ids = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[:, :TOKENS]
    with chunkwise.patch_transformers(), mock.patch.object(documents, "linear_attention", record):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    out, head, tensors = slowest = min(heads, key=rate)
    assert out.grad is not None
    tensors.insert(3, out.grad[0, :, head])
    flat = torch.cat([x.detach().flatten() for x in tensors]).bfloat16()
    file.write_bytes(flat.view(torch.int16).numpy().astype("<i2").tobytes())
    print(f"{file}: a head with a mean log-decay of {-rate(slowest):.3f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
