"""The `chunkwise` command, which `python -m chunkwise` runs too.

The package has imported torch by now. So the command finds the NVRTC that the operations would
find, and `warmup` fills the cache entries that they will look up.
"""

import signal
import sys

from chunkwise import _native


def main() -> int:
    """Runs the command on `sys.argv`, and returns its exit status."""
    # Python's own handler would act on Ctrl-C only after the command has finished.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
