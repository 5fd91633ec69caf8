"""The forms that a weight takes: stored in a file's layout, trained in MLX, or frozen under an adapter."""

from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx
import numpy as np

type Dtype = Literal["f32", "bf16", "q8", "q4"]
type Precision = Literal["f32", "bf16"]

BF16 = np.dtype(np.uint16)  # NumPy has no bfloat16, so its bits travel as uint16
BITS = {"f32": 32, "bf16": 16, "f16": 16, "q8": 8, "q6": 6, "q5": 5, "q4": 4}  # of one value or code
CODE_BITS = 4, 5, 6, 8  # a calibrated `q4` model chooses among these for each tensor
GROUP = 64  # weights in a row that share a scale and a bias


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix `scale × code + bias`, in the layout of MLX's affine quantisation. Rows are padded to whole groups.

    The arrays are NumPy's as stored, and MLX's once placed on a GPU.
    """

    codes: Any  # uint32 [..., out, groups × GROUP × bits / 32]: a row is one little-endian stream of bits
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

    def __getitem__(self, index: int | slice) -> Quantized:
        """One expert of a stack, or some rows of a matrix."""
        return Quantized(self.codes[index], self.scales[index], self.biases[index], self.columns)

    def unpacked(self) -> np.ndarray:
        """The codes, a byte each, as `[..., out, groups, GROUP]`."""
        bits = self.bits
        packed = np.ascontiguousarray(self.codes).view(np.uint8).reshape(-1, bits)  # eight codes to a row
        codes = np.empty((len(packed), 8), np.uint8)
        for index in range(8):
            byte, shift = divmod(index * bits, 8)
            code = packed[:, byte] >> shift
            if shift + bits > 8:
                code |= packed[:, byte + 1] << 8 - shift
            codes[:, index] = code & 2**bits - 1
        return codes.reshape(*self.scales.shape, GROUP)


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Rows of uint8 codes, in whole groups, as `Quantized.codes`."""
    packed = np.ascontiguousarray(codes)
    if bits == 8:
        return packed.view(np.uint32)
    for size in 2, 4, 8:  # neighbours join into pairs, fours and eights
        whole, half = packed.view(f"<u{size}"), 4 * size
        packed = whole & (1 << half) - 1 | whole >> half << bits * size // 2
    eights = packed.view(np.uint8).reshape(-1, 8)[:, :bits].view(f"V{bits}")
    return eights.copy().view(np.uint8).reshape(*codes.shape[:-1], -1).view(np.uint32)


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
    """`f32`, `f16`, `bf16`, or `q` and the bits of a code."""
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
        groups = weight.unpacked() * to_float32(weight.scales)[..., None]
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
