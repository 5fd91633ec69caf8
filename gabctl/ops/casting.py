"""Stored weights from one precision to another."""

import numpy as np

from gabctl.ops.weights import BF16, GROUP, Dtype, Part, Quantized, Stored, dtype_of


def to_float32(weight: Stored) -> np.ndarray:
    """A weight's values as one array. A float32 array is returned as it is."""
    if isinstance(weight, tuple):
        return np.stack([to_float32(part) for part in weight])
    if isinstance(weight, Quantized):
        shifts = np.arange(0, 32, weight.bits, dtype=np.uint32)
        codes = ((weight.codes[..., None] >> shifts) & (2**weight.bits - 1)).astype(np.float32)
        groups = codes.reshape(*weight.scales.shape, GROUP) * to_float32(weight.scales)[..., None]
        groups += to_float32(weight.biases)[..., None]
        return groups.reshape(*weight.shape[:-1], -1)[..., : weight.columns]
    if weight.dtype == BF16:
        return np.left_shift(weight, 16, dtype=np.uint32).view(np.float32)
    return weight.astype(np.float32, copy=False)


def cast_part(part: Part, dtype: Dtype) -> Part:
    """One array in another precision; the same object if it is there already."""
    if dtype_of(part) == dtype:
        return part
    values = np.ascontiguousarray(to_float32(part))
    if dtype == "f32":
        return values
    from gabctl.ops.cpu.casting import quantize, to_bf16  # Numba is slow to import, and a GPU needs it for nothing else

    return to_bf16(values) if dtype == "bf16" else quantize(values, 8 if dtype == "q8" else 4)


def cast(weight: Stored, dtype: Dtype) -> Stored:
    return tuple(cast_part(part, dtype) for part in weight) if isinstance(weight, tuple) else cast_part(weight, dtype)
