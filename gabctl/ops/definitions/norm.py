"""Normalising and scaling the residual stream."""

import mlx.core as mx

from gabctl.ops.backend import operation
from gabctl.ops.definitions.linear import as_array
from gabctl.ops.weights import Weight


@operation
def norm(x: mx.array, gain: Weight, bias: Weight | None, epsilon: float) -> mx.array:
    """RMSNorm, or LayerNorm when there is a bias."""
    if bias is None:
        return mx.fast.rms_norm(x, as_array(gain), epsilon)
    return mx.fast.layer_norm(x, as_array(gain), as_array(bias), epsilon)


@operation
def scale(x: mx.array, factor: float) -> mx.array:
    """`x × factor`. The model does no arithmetic of its own, because a recorded decode step would not repeat it."""
    return x * factor
