"""Making the arrays that training keeps."""

import mlx.core as mx
import numpy as np

from gabctl.ops.cpu.runtime.arena import allocate


def own(values: np.ndarray) -> mx.array:
    array = allocate(values.shape)
    np.asarray(array)[...] = values
    return array


def zeros(shape: tuple[int, ...]) -> mx.array:
    return own(np.broadcast_to(np.float32(0), shape))
