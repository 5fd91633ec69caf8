"""Dropout that needs no random state."""

import mlx.core as mx

from gabctl.ops.arguments import Dropout


def drop(x: mx.array, dropout: Dropout | None) -> mx.array:
    """Zero some elements and scale up the rest. The hash is MurmurHash3's finaliser."""
    if dropout is None:
        return x

    def word(value: int) -> mx.array:
        return mx.array(value, mx.uint32)

    bits = mx.arange(x.size, dtype=mx.uint32).reshape(x.shape) * word(0x9E3779B9) + dropout.seed
    bits = (bits ^ (bits >> 16)) * word(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * word(0xC2B2AE35)
    return mx.where((bits >> 8) >= dropout.threshold, x / (1 - dropout.rate), 0)
