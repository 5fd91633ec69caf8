"""Matrices as ggml stores them. Codes of 4 and 5 bits are copied and not rounded again, so calibration is kept."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
lazy import gguf

from gabctl import ops
from gabctl.formats.memory_maps import release, row_major
from gabctl.formats.model_file import cast_releasing

BLOCK = 32  # weights in a row that share a scale
_FLOAT_TYPES = {"f32": "F32", "f16": "F16", "bf16": "BF16"}
_AFFINE_TYPES = {"q4": "Q4_1", "q5": "Q5_1"}

type Filler = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Matrix:
    """A stored matrix times `factor`, with rows and columns added up to `shape`."""

    part: ops.Part
    shape: tuple[int, ...]
    rows: slice | np.ndarray = slice(None)  # those of `part` to take, in order
    factor: float = 1.0
    # From the float values to what is added, which is broadcast. Without one, zeros are added.
    added_columns: Filler | None = None
    added_rows: Filler | None = None

    def type_for(self, dtype: ops.Dtype | None) -> str:
        """The ggml type that holds it in a precision, or in its own."""
        kind = dtype or ops.dtype_of(self.part)
        if kind in _FLOAT_TYPES:
            return _FLOAT_TYPES[kind]
        if self.shape[1] % BLOCK:
            return "F16"
        return _AFFINE_TYPES.get(kind, "Q8_0") if self.part.shape[1] % BLOCK == 0 else "Q8_0"

    def encode(self, kind: str) -> np.ndarray:
        """Its bytes in a ggml type, a row of them for each row."""
        part = _take(self.part, self.rows)
        if kind in _AFFINE_TYPES.values():
            quantized = cast_releasing(part, "q4" if kind == "Q4_1" else None)
            assert isinstance(quantized, ops.Quantized)
            encoded = self._around_codes(quantized, kind)
        elif part.shape == self.shape and self.factor == 1 and _FLOAT_TYPES.get(ops.dtype_of(part)) == kind:
            return np.asarray(part).view(np.uint8)
        else:
            values = np.zeros(self.shape, np.float32)
            rows, columns = part.shape
            np.multiply(ops.to_float32(part), np.float32(self.factor), out=values[:rows, :columns])
            if self.added_columns:
                values[:rows, columns:] = self.added_columns(values[:rows, :columns])
            if self.added_rows:
                values[rows:] = self.added_rows(values[:rows])
            encoded = _rounded(values, kind)
        release(part)
        return encoded

    def _around_codes(self, part: ops.Quantized, kind: str) -> np.ndarray:
        encoded, (rows, columns) = _affine_blocks(part, self.factor), part.shape
        right = np.zeros((rows, self.shape[1] - columns), np.float32)
        below = np.zeros((self.shape[0] - rows, self.shape[1]), np.float32)
        if self.added_columns or self.added_rows:
            values = ops.to_float32(part) * np.float32(self.factor)
            if self.added_columns:
                right[:] = self.added_columns(values)
            if self.added_rows:
                below[:] = self.added_rows(np.hstack([values, right]))
        encoded = np.hstack([encoded, _rounded(right, kind)]) if right.size else encoded
        return np.vstack([encoded, _rounded(below, kind)]) if below.size else encoded


def _take(part: ops.Part, rows: slice | np.ndarray) -> ops.Part:
    """Some of a matrix's rows, in row-major order."""
    if isinstance(part, ops.Quantized):
        return ops.Quantized(part.codes[rows], part.scales[rows], part.biases[rows], part.columns)
    taken = row_major(part[rows])
    if not np.may_share_memory(taken, part):
        release(part)
    return taken


def _halves(values: np.ndarray) -> np.ndarray:
    """Each value as the two bytes of a float16, along a new last axis."""
    return values.astype("<f2")[..., None].view(np.uint8)


def _affine_blocks(part: ops.Quantized, factor: float) -> np.ndarray:
    """A block is its scale, its bias, any fifth bits, and the low bits of codes i and i + 16 in each byte."""
    rows, blocks = part.shape[0], part.columns // BLOCK
    codes = part.unpacked().reshape(rows, -1, BLOCK)[:, :blocks]
    fields = [
        _halves((ops.to_float32(side) * factor).repeat(ops.GROUP // BLOCK, 1)[:, :blocks])
        for side in (part.scales, part.biases)
    ]
    if part.bits == 5:
        fields.append(np.packbits(codes >> 4, -1, bitorder="little"))
    fields.append(codes[..., : BLOCK // 2] & 15 | codes[..., BLOCK // 2 :] << 4)
    return np.concatenate(fields, -1).reshape(rows, -1)


def _rounded(values: np.ndarray, kind: str) -> np.ndarray:
    """The two types that whole models are rounded to are made here, several times faster than `gguf` does it."""
    if kind == "BF16":
        return np.asarray(ops.cast_part(values, "bf16")).view(np.uint8)
    if kind != "Q8_0":
        return gguf.quantize(values, gguf.GGMLQuantizationType[kind]).view(np.uint8)
    blocks = values.reshape(len(values), -1, BLOCK)
    scales = np.abs(blocks).max(-1) / 127
    codes = np.rint(blocks / np.where(scales, scales, 1)[..., None]).astype(np.int8).view(np.uint8)
    return np.concatenate([_halves(scales), codes], -1).reshape(len(values), -1)
