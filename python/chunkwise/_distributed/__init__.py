"""Calls whose time axis is split over the ranks of a `torch.distributed` process group."""
