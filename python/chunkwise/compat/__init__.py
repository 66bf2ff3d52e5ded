"""Drop-ins for other libraries' kernels, with their names, argument order, defaults and layouts.

Each module is a thin adapter over chunkwise's operations, so all work on the CPU too. An option
that would change the result is honoured or refused, never ignored; tuning hints are accepted.
"""
