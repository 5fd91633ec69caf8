"""Making the arrays that training keeps."""

import mlx.core as mx
import numpy as np

from gabctl.ops.backend import current_device, operation
from gabctl.ops.weights import view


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


def to_host(array: mx.array) -> np.ndarray:
    """As `view`, for an array that training goes on using. On CUDA, reading one moves it off the card for good."""
    if current_device() == "cpu" or not mx.cuda.is_available():
        return view(array)
    values = np.array(array * 1)
    mx.clear_cache()  # or the copy's buffer, which has moved, would be used again
    return values
