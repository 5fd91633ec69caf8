"""Data-parallel training on `mlx.distributed`."""
