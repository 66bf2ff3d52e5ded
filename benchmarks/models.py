"""Whole transformers models with random weights: stock, with a peer's kernels, and patched.

Times are wall-clock, since the host decides most of them. The contenders share one model and take
turns within each round.
"""

import gc
import importlib
import inspect
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

import chunkwise
from benchmarks.measure import OURS
from benchmarks.report import failure_of

STOCK = "stock"
# The packages whose kernels transformers can run, and their contenders' names.
PEERS = {"fla": "fla", "mamba_ssm": "mamba-ssm"}
ROUNDS = 3
# A contender whose rounds have taken this long sits out the others.
ENOUGH_SECONDS = 3.0
# Of bf16 results after dozens of layers, against the stock model's. Unrelated results give 1.4.
TOLERANCE = 0.2
HEADER = (
    "| Case | Tokens/s | Spread | Error | Others: tokens/s (our ratio) |\n|---|--:|--:|--:|---|"
)
Contenders = dict[str, Callable[[], AbstractContextManager[object]]]

_QWEN3_5 = {"model_type": "qwen3_5_text", "vocab_size": 248320, "head_dim": 256}
_NEMOTRON_H_LAYERS = "M-M-M-M*" + "-M-M-M-M-M*" * 3 + "-M-M-M-M-M-"
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3_5_0_8b": {
        **_QWEN3_5,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "qwen3_5_9b": {
        **_QWEN3_5,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    "nemotron_h_8b": {
        "model_type": "nemotron_h",
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 21504,
        "layers_block_type": [
            {"M": "mamba", "*": "attention", "-": "mlp"}[kind] for kind in _NEMOTRON_H_LAYERS
        ],
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
    },
}


@dataclass
class Job:
    """`run` is timed and handles `tokens` tokens. `sample` gives a result to compare."""

    tokens: int
    run: Callable[[], object]
    sample: Callable[[], Tensor]


@dataclass
class ModelResult:
    name: str
    tokens: int
    seconds: dict[str, list[float]] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    # Why a contender has no timing.
    failures: dict[str, str] = field(default_factory=dict)

    def rate(self, contender: str) -> float:
        return self.tokens / statistics.median(self.seconds[contender])


def prefill(rows: int, tokens: int, model: Any) -> Job:
    """A prompt that fills the cache, with the logits of its last token."""
    ids = _random_ids(model.eval(), rows, tokens)

    @torch.no_grad()
    def run() -> Any:
        return model(ids, use_cache=True, logits_to_keep=1).logits

    return Job(ids.numel(), run, run)


def generate(rows: int, prompt: int, new: int, model: Any) -> Job:
    """Greedy `generate` at its defaults. Only the new tokens count, but the prompt's time does."""
    ids = _random_ids(model.eval(), rows, prompt)
    call = partial(model.generate, ids, attention_mask=torch.ones_like(ids), do_sample=False)

    def sample() -> Any:
        # Every contender must continue with the same token, whichever it finds likeliest.
        options = {"output_logits": True, "return_dict_in_generate": True}
        return call(max_new_tokens=2, sequence_bias=[[[3], 1e4]], **options).logits[-1]

    return Job(rows * new, partial(call, min_new_tokens=new, max_new_tokens=new), sample)


def training(rows: int, tokens: int, model: Any) -> Job:
    """The loss and all its gradients under gradient checkpointing, without an optimiser."""
    ids = _random_ids(model.train(), rows, tokens)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    taps = next(x for name, x in model.named_parameters() if name.endswith("conv1d.weight"))

    def run() -> Any:
        try:
            model(ids, labels=ids, use_cache=False).loss.backward()
            return taps.grad
        finally:
            model.zero_grad()

    return Job(ids.numel(), run, run)


JOBS: dict[str, Callable[[Any], Job]] = {
    "generate.1": partial(generate, 1, 32, 32),
    "generate.32": partial(generate, 32, 32, 32),
    "prefill.1x2048": partial(prefill, 1, 2048),
    "prefill.32x128": partial(prefill, 32, 128),
    "training.1x2048": partial(training, 1, 2048),
}


def case_names() -> list[str]:
    return [f"model.{shape}.{job}" for shape in SHAPES for job in JOBS]


def run_cases(names: list[str], device: str) -> Iterator[ModelResult]:
    """Builds each model that is named once, and measures its cases.

    Call it outside `with torch.device(...)`, which adds host time to each of torch's operations.
    """
    for shape in SHAPES:
        if jobs := [job for job in JOBS if f"model.{shape}.{job}" in names]:
            with torch.device(device):
                model = build(shape)
            for job in jobs:
                yield measure(f"model.{shape}.{job}", JOBS[job](model), find_contenders(model))
            del model
            gc.collect()


def build(shape: str) -> Any:
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SHAPES[shape], pad_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def find_contenders(model: Any) -> Contenders:
    """transformers binds the kernel packages that are installed when it imports a model."""
    module = importlib.import_module(type(model).__module__)
    bound = {
        name: function
        for name, function in vars(module).items()
        if inspect.isfunction(function) and "implementation" in function.__code__.co_freevars
    }

    @contextmanager
    def stock() -> Iterator[None]:
        vars(module).update({name: inspect.unwrap(x) for name, x in bound.items()})
        try:
            yield
        finally:
            vars(module).update(bound)

    targets = [inspect.getclosurevars(x).nonlocals["implementation"] for x in bound.values()]
    packages = {x.__module__.partition(".")[0] for x in targets}
    on_gpu = next(model.parameters()).is_cuda
    peers: Contenders = {PEERS[x]: nullcontext for x in PEERS if on_gpu and x in packages}
    return {STOCK: stock} | peers | {OURS: chunkwise.patch_transformers}


def measure(name: str, job: Job, contenders: Contenders) -> ModelResult:
    """Checks each contender against the first one that runs, warms it up, and then times it."""
    result, reference = ModelResult(name, job.tokens), None
    for contender, context in contenders.items():
        try:
            with context():
                sample = job.sample().double()
                reference = sample if reference is None else reference
                error = float((sample - reference).norm() / reference.norm())
                result.errors[contender] = error
                if not error <= TOLERANCE:
                    raise ArithmeticError(f"a wrong answer, with a relative error of {error:.1e}")
                # This fills the caches that all contenders share, such as cuDNN's plans.
                if job.run is not job.sample and not result.seconds:
                    job.run()
            result.seconds[contender] = []
        except Exception as failure:  # One contender's refusal should not hide the others' figures.
            result.failures[contender] = f"{type(failure).__name__}: {failure}".splitlines()[0]
    for _ in range(ROUNDS):
        for contender, seconds in result.seconds.items():
            if sum(seconds) >= ENOUGH_SECONDS:
                continue
            with contenders[contender]():
                start = _now()
                job.run()
                seconds.append(_now() - start)
    return result


def row(result: ModelResult) -> str:
    others = [
        f"{name} {failure_of(result.failures[name])}" for name in result.failures if name != OURS
    ]
    if OURS in result.failures:
        return (
            f"| `{result.name}` | {failure_of(result.failures[OURS])} | | | {'; '.join(others)} |"
        )
    rate, seconds = result.rate(OURS), result.seconds[OURS]
    others += [
        f"{name} {_rounded(result.rate(name))} ({rate / result.rate(name):.2f})"
        for name in result.seconds
        if name != OURS
    ]
    spread = (max(seconds) - min(seconds)) / statistics.median(seconds)
    error = f"{result.errors[OURS]:.0e}" if len(result.seconds) > 1 else "unchecked"
    return f"| `{result.name}` | {_rounded(rate)} | {spread:.0%} | {error} | {'; '.join(others)} |"


def _rounded(rate: float) -> str:
    return f"{float(f'{rate:.3g}'):,g}"


def _random_ids(model: Any, rows: int, tokens: int) -> Tensor:
    return torch.randint(4, model.config.vocab_size, (rows, tokens), device=model.device)


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
