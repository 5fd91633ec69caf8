"""Stored weights from one precision to another."""

import numpy as np

from gabctl.ops.weights import BITS, Part, Stored, dtype_of, to_float32
lazy from gabctl.ops.cpu.casting import (  # Numba is slow to import, and a GPU needs it for nothing else
    quantize,
    to_bf16,
)


def cast_part(part: Part, dtype: str) -> Part:
    """One array in another precision, named as by `dtype_of`; the same object if it is there already."""
    if dtype_of(part) == dtype:
        return part
    values = np.ascontiguousarray(to_float32(part))
    if dtype == "f32":
        return values
    return to_bf16(values) if dtype == "bf16" else quantize(values, BITS[dtype])


def cast(weight: Stored, dtype: str) -> Stored:
    return tuple(cast_part(part, dtype) for part in weight) if isinstance(weight, tuple) else cast_part(weight, dtype)
