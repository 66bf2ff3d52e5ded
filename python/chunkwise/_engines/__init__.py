"""Adapters that run other programs' layers on chunkwise.

An engine calls the entry points below in each of its processes, wherever chunkwise is installed.
They import nothing of the engine unless their variable is set.
"""

import os


def load_in_vllm() -> None:
    """The entry point of the group `vllm.general_plugins`."""
    if os.environ.get("CHUNKWISE_VLLM") == "1":
        from chunkwise._engines.vllm import register

        register()
