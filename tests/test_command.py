"""The `chunkwise` command as the Python package has it. `chunkwise-cli` tests what it does."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import pytest

import chunkwise
from chunkwise import _native

COMMAND = [sys.executable, "-m", "chunkwise"]


def test_the_process_ends_with_the_commands_status(tmp_path: Path) -> None:
    missing = tmp_path / os.fsdecode(b"not-utf-8-\xff")
    done = subprocess.run([*COMMAND, "run", missing], capture_output=True, text=True, timeout=300)
    assert done.returncode == 1
    assert f"error: cannot use {tmp_path}/not-utf-8-" in done.stderr


def open_when_read(pipe: Path, reader: subprocess.Popen[bytes]) -> BinaryIO:
    """Opens a named pipe for writing, which succeeds once `reader` waits for its content."""
    while reader.poll() is None:
        with suppress(OSError):
            return open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb")
        time.sleep(0.05)
    pytest.fail("the command ended without opening its file")


def test_ctrl_c_ends_a_command_that_waits(tmp_path: Path) -> None:
    os.mkfifo(pipe := tmp_path / "pipe")
    # A shell's background job starts with the signal ignored, so this sets Python's usual handler.
    source = (
        "import signal, chunkwise.__main__ as command\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "command.main()"
    )
    command = [sys.executable, "-c", source, "run", pipe]
    with subprocess.Popen(command) as process, open_when_read(pipe, process):
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--version"], 0, f"chunkwise {chunkwise.__version__}\n"),
        (["doctor"], 0, "\nruns on   "),
        (["warmup", "--arch", "90", "--operations", "sample", "--list"], 0, "sm_90a sample"),
        (["warmup", "--arch", "90", "--value-dim", "1025"], 1, "must be from 1 to 1024"),
        (["bogus"], 2, "Usage: chunkwise <COMMAND>"),
    ],
)
def test_a_command_returns_without_ending_the_interpreter(
    arguments: list[str], status: int, words: str, capfd: pytest.CaptureFixture[str]
) -> None:
    assert _native.run_command(arguments) == status
    output, errors = capfd.readouterr()
    assert words in (errors if status else output)
