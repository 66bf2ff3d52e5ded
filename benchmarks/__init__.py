"""Checks and times chunkwise beside the peers that are installed: `python -m benchmarks`."""
