"""Adapters that run other programs' layers on chunkwise.

An engine calls the entry points below in each of its processes, wherever chunkwise is installed.
They import nothing of the engine unless their variable is set.
"""

import os

# A store after more tokens than a sequence has is made at its end.
ALL_TOKENS = 2**31 - 1


def load_in_vllm() -> None:
    """The entry point of the group `vllm.general_plugins`."""
    if os.environ.get("CHUNKWISE_VLLM") == "1":
        from chunkwise._engines.vllm import register

        register()


def load_in_sglang() -> None:
    """The entry point of the group `sglang.srt.plugins`."""
    if os.environ.get("CHUNKWISE_SGLANG") == "1":
        from chunkwise._engines.sglang import register

        register()
