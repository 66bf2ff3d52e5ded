"""The extension. An operation returns `None`, without running, where autograd must record it."""

from torch import Tensor

from chunkwise._arguments import Gate, Pool

VERSION: str

def add_package_folders(folders: list[str]) -> None: ...
def note_fork() -> None: ...
def set_tracing(on: bool) -> None: ...
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    beta: Tensor | None,
    scale: float | None,
    normalize_qk: bool,
    qk_eps: float,
    gate: Gate | None,
    beta_sigmoid_scale: float | None,
    cu_seqlens: Tensor | None,
    state: Tensor | Pool | None,
    return_state: bool,
    out: Tensor | None,
) -> tuple[Tensor, Tensor | None] | None: ...
