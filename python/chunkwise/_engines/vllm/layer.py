"""What the replacements of all layers share."""

from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform

from chunkwise._engines.vllm.rows import Rows
from chunkwise._native import MAX_REWIND
from chunkwise._supported import UNUSABLE_GPU, is_usable_gpu
from chunkwise._warmup import warmup

# One more token than this leaves the decoding kernels.
MAX_DRAFTS = MAX_REWIND - 1
SILU = ("silu", "swish")

_log = init_logger("vllm.chunkwise")


class Layer:
    """Goes in front of one of vLLM's layers among the bases of a class.

    Attributes:
        unchanged: The same class without the overrides. A layer whose settings are not supported
            becomes an instance of it as soon as it is built.
    """

    unchanged: type

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        config, name = get_current_vllm_config(), type(self).__name__
        reason = _unsupported_setting(config, self.get_state_dtype()) or self.unsupported(config)
        if reason is None:
            sizes = dict(dtype=config.model_config.dtype, **self.sizes())
            try:
                for drafts in {0, config.num_speculative_tokens}:
                    _warm_up(drafts=drafts, **sizes)
            except ValueError as error:
                reason = str(error)
        if reason is None:
            self.configure(config)
            _log.info_once("chunkwise runs the layers of class %s", name, scope="process")
        else:
            message = "%s keeps vLLM's kernels, not chunkwise's: %s"
            _log.warning_once(message, name, reason, scope="process")
            self.__class__ = self.unchanged

    def unsupported(self, config: Any) -> str | None:
        """Why this layer cannot run here, beyond the reasons that hold for all, or `None`."""
        return "it has no journal for --use-replayssm" if self.use_replayssm else None

    def configure(self, config: Any) -> None:
        """Changes the settings of a layer that runs here."""

    def sizes(self) -> dict[str, Any]:
        """The arguments of `warmup` that describe this rank's shard of the layer."""
        raise NotImplementedError

    def split(self, metadata: Any) -> list[Rows]:
        """The calls that a step with this metadata takes."""
        raise NotImplementedError

    def step(self) -> list[Rows]:
        """The step's calls, which the layers of a cache group share. A profile run has none.

        They are kept with the forward context, not with the metadata, which vLLM may use for a
        warm-up run and then again to capture a graph. The graph must compute the tables too.
        """
        context = get_forward_context()
        if (
            not context.attn_metadata
            or (metadata := context.attn_metadata.get(self.prefix)) is None
        ):
            return []
        made: dict[int, tuple[Any, list[Rows]]]
        made = context.additional_kwargs.setdefault("chunkwise", {})
        if id(metadata) not in made:
            made[id(metadata)] = metadata, self.split(metadata)
        return made[id(metadata)][1]

    def conv_states(self) -> Tensor:
        """`[slots, D, W - 1 + drafts]`."""
        states: Tensor = self.kv_cache[0]
        return states if is_conv_state_dim_first() else states.mT

    def states(self) -> Tensor:
        """`[slots, HV, K, V]`."""
        states: Tensor = self.kv_cache[1]
        return states.mT


def _unsupported_setting(config: Any, state_dtypes: tuple[torch.dtype, ...]) -> str | None:
    if current_platform.is_cuda():
        if not is_usable_gpu(torch.cuda.current_device()):
            return UNUSABLE_GPU
    elif not current_platform.is_unspecified():
        return f"it does not support the platform {current_platform.device_name}"
    if config.model_config.dtype not in (torch.bfloat16, torch.float16):
        return f"it is not tuned for {config.model_config.dtype}"
    if any(dtype.itemsize == 1 for dtype in state_dtypes):
        return "it has no 8-bit states"
    if config.mamba_config.enable_stochastic_rounding:
        return "it does not round states stochastically"
    if config.num_spec_tokens_for_verification > MAX_DRAFTS:
        return f"it is not tuned for more than {MAX_DRAFTS} draft tokens"
    if config.cache_config.use_kda_recoverssm:
        return "it does not support RecoverSSM"
    if envs.VLLM_BATCH_INVARIANT:
        return "with VLLM_BATCH_INVARIANT, bits would depend on how a prompt is cut into chunks"
    return None


@cache
def _warm_up(**sizes: Any) -> None:
    warmup(**sizes)
