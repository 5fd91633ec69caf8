"""The forms that a weight takes: stored in a file's layout, trained in MLX, or frozen under an adapter."""

from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx
import numpy as np

type Dtype = Literal["f32", "bf16", "q8", "q4"]
type Precision = Literal["f32", "bf16"]

BF16 = np.dtype(np.uint16)  # NumPy has no bfloat16, so its bits travel as uint16
BITS = {"f32": 32, "bf16": 16, "f16": 16, "q8": 8, "q4": 4}  # of one value or code
GROUP = 64  # weights in a row that share a scale and a bias


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix `scale × code + bias`, in the layout of MLX's affine quantisation. Rows are padded to whole groups.

    The arrays are NumPy's as stored, and MLX's once placed on a GPU.
    """

    codes: Any  # uint32 [..., out, groups × GROUP × bits / 32], first weight in the lowest bits
    scales: Any  # bf16 [..., out, groups]
    biases: Any  # bf16 [..., out, groups]
    columns: int  # the width before padding

    @property
    def bits(self) -> int:
        return self.codes.shape[-1] * 32 // (self.scales.shape[-1] * GROUP)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.columns)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + self.biases.nbytes


# An array is float32, float16 or BF16, perhaps a read-only map, and either row-major or the `.T` of a row-major one.
type Part = np.ndarray | Quantized
# Experts are one stacked part or a tuple of alike parts, one each, wherever in the file they lie.
type Stored = Part | tuple[Part, ...]


@dataclass(frozen=True, eq=False)
class Adapted:
    """A frozen matrix with a low-rank adapter: `base + expand @ reduce`. Stacked experts have an adapter each."""

    base: Weight
    reduce: Weight  # [..., rank, in]
    expand: Weight  # [..., out, rank]


type Weight = mx.array | Stored | Adapted


def shape_of(weight: Weight) -> tuple[int, ...]:
    if isinstance(weight, Adapted):
        return shape_of(weight.base)
    return (len(weight), *weight[0].shape) if isinstance(weight, tuple) else tuple(weight.shape)


def dtype_of(weight: Stored) -> str:
    """`f32`, `f16`, `bf16`, `q8` or `q4`."""
    if isinstance(weight, tuple):
        return dtype_of(weight[0])
    if isinstance(weight, Quantized):
        return f"q{weight.bits}"
    return "f32" if weight.itemsize == 4 else "bf16" if weight.dtype == BF16 else "f16"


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


def view(array: mx.array) -> np.ndarray:
    """Evaluate an array and see its memory from NumPy, without a copy."""
    return np.asarray(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array)


def to_mlx(array: np.ndarray) -> mx.array:
    copied = mx.array(np.ascontiguousarray(array))
    return copied.view(mx.bfloat16) if array.dtype == BF16 else copied
