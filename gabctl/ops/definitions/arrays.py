"""Making the arrays that training keeps."""

import mlx.core as mx
import numpy as np

from gabctl.ops.backend import operation


@operation
def zeros(shape: tuple[int, ...]) -> mx.array:
    """An evaluated float32 array with a buffer of its own, placed where the device reads it fastest."""
    array = mx.zeros(shape)
    mx.eval(array)
    return array


@operation
def own(values: np.ndarray) -> mx.array:
    """As `zeros`, but holding a copy of float32 values."""
    return mx.array(values)
