"""Matrices as the kernels read them: in place, in whichever layout and precision they are stored."""

import math
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from llvmlite import ir

from gabctl.ops.casting import to_float32
from gabctl.ops.cpu.primitives import FLOATS, INT16, INT32, INT64, INTS, VECTOR, Code, primitive
from gabctl.ops.cpu.processor import AVX512, HAS_VBMI, LANES
from gabctl.ops.cpu.vector import BFLOAT, HALVES, widen
from gabctl.ops.weights import GROUP, Quantized, dtype_of, shape_of, view

BITS = {"f32": 32, "bf16": 16, "f16": 16, "q8": 8, "q4": 4}


@dataclass(frozen=True, eq=False)
class Trained:
    """A weight being trained: its values, and the total that its gradient is added to."""

    values: np.ndarray
    total: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


@dataclass(frozen=True, eq=False)
class Matrix:
    """One matrix, or several alike. Compiled code sees one as a `source`: (values, scales, biases, stride)."""

    table: np.ndarray  # int64 [matrices, 3]: the addresses of the values, the scales and the biases
    kind: str
    rows: int
    columns: int
    stride: int  # bytes between the rows in memory
    flipped: bool  # the rows in memory are this matrix's columns
    owner: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.owner)

    @property
    def T(self) -> "Matrix":
        return Matrix(self.table, self.kind, self.columns, self.rows, self.stride, not self.flipped, self.owner)


def _stored(weight: Any) -> Any:
    """The stored form of a weight, which may also be in training or in MLX."""
    if isinstance(weight, Trained):
        return weight.values
    if not isinstance(weight, mx.array):
        return weight
    return np.ascontiguousarray(view(weight))


def as_vector(weight: Any) -> np.ndarray | None:
    """A gain, a bias or a stack of biases, which the kernels want as plain float32."""
    if weight is None:
        return None
    return np.ascontiguousarray(to_float32(weight.owner if isinstance(weight, Matrix) else _stored(weight)))


def as_matrix(weight: Any) -> Matrix:
    if isinstance(weight, Matrix):
        return weight
    stored = _stored(weight)
    parts = stored if isinstance(stored, tuple) else (stored,)
    arrays = [(p.codes, p.scales, p.biases) if isinstance(p, Quantized) else (p,) for p in parts]
    first = arrays[0][0]
    flipped = first.strides[-1] != first.itemsize
    if flipped and first.strides[-2] != first.itemsize:
        raise ValueError("a stored matrix must be row-major or the transpose of that")
    table = np.zeros((len(first) if first.ndim == 3 else len(parts), 3), np.int64)
    table[:, : len(arrays[0])] = [[array.ctypes.data for array in part] for part in arrays]
    if first.ndim == 3:
        table[:, : len(arrays[0])] += np.outer(range(len(first)), [array.strides[0] for array in arrays[0]])
    rows, columns = parts[0].shape[-2:]
    return Matrix(table, dtype_of(stored), rows, columns, first.strides[-1 if flipped else -2], flipped, stored)


def _spread_nibbles(code: Code, place: Any) -> Any:
    """LANES 4-bit codes, each in the lowest bits of its lane, under whatever follows it."""
    if HAS_VBMI:
        octets = ir.VectorType(ir.IntType(8), 4 * LANES)
        sources = code.bitcast(code.splat(code.get(place, INT64), LANES // 2), octets)
        shifts = octets([byte // 4 * 4 for byte in range(4 * LANES)])
        return code.bitcast(code.llvm("llvm.x86.avx512.pmultishift.qb.512", octets, shifts, sources), INTS)
    if AVX512:
        pair = code.get(place, ir.VectorType(INT32, 2))
        words = code.pick(pair, pair, [lane // 8 for lane in range(LANES)])
    else:
        words = code.splat(code.zext(code.get(place, ir.IntType(4 * LANES)), INT32))
    return code.lshr(words, INTS([4 * (lane % 8) for lane in range(LANES)]))


def emit_read(code: Code, kind: str, source: Any, row: Any, column: Any, end: Any) -> Any:
    values, scales, biases, stride = (code.extract_value(source, field) for field in range(4))
    start = code.mul(row, stride)

    def place(base: Any, offset: Any) -> Any:
        return code.at(code.inttoptr(base, ir.IntType(8).as_pointer()), offset)

    def get(element: Any, offset: Any) -> Any:
        where, vector = place(values, code.add(start, offset)), ir.VectorType(element, LANES)
        return code.get(where, vector) if end is None else code.get_some(where, vector, code.sub(end, column))

    if kind == "f32":
        return code.bitcast(get(INT32, code.mul(column, INT64(4))), FLOATS)
    if kind == "bf16":
        return widen(code, get(INT16, code.mul(column, INT64(2))))
    if kind == "f16":
        # Move the fields to float32's places, then correct the exponent's bias: no processor needs more than this.
        moved = code.and_(code.shl(code.sext(get(INT16, code.mul(column, INT64(2))), INTS), INTS(13)), INTS(0x8FFFE000))
        finite = code.icmp_unsigned("!=", code.and_(moved, INTS(0x0F800000)), INTS(0x0F800000))
        return code.fmul(code.bitcast(moved, FLOATS), code.select(finite, FLOATS(2.0**112), FLOATS(math.inf)))

    bits = BITS[kind]
    group = code.add(code.lshr(start, INT64((GROUP * bits // 8).bit_length() - 1)), code.udiv(column, INT64(GROUP)))
    # Filling both halves of every lane lets the load do the broadcast.
    doubled = (
        code.splat(code.get(place(side, code.mul(group, INT64(2))), INT16), 2 * LANES) for side in (scales, biases)
    )
    scale, bias = (code.bitcast(code.shl(code.bitcast(halves, INTS), INTS(16)), FLOATS) for halves in doubled)

    def restored(codes: Any) -> Any:
        return code.fadd(code.fmul(code.sitofp(codes, FLOATS), scale, flags=("contract",)), bias, flags=("contract",))

    if bits == 8:
        weights = restored(
            code.zext(code.get(place(values, code.add(start, column)), ir.VectorType(ir.IntType(8), LANES)), INTS)
        )
    else:
        where = place(values, code.add(start, code.lshr(column, INT64(1))))
        codes = _spread_nibbles(code, where)
        if AVX512:  # a group's 16 possible weights fit one register, and the look-up ignores the higher bits
            weights = code.llvm("llvm.x86.avx512.permvar.sf.512", FLOATS, restored(INTS(list(range(16)))), codes)
        else:
            weights = restored(code.and_(codes, INTS(15)))
    return weights if end is None else code.select(code.below(code.sub(end, column)), weights, FLOATS(0.0))


@primitive(VECTOR)
def read(code: Code, _kind: Any, source: Any, row: Any, column: Any, end: Any = None) -> Any:
    """The weights of a row from `column`, a multiple of LANES below `end`. Those from `end` on are zero."""
    return emit_read(code, code.kinds[0].literal_value, source, row, column, end)


@primitive(VECTOR)
def read_pairs(code: Code, _kind: Any, source: Any, row: Any, column: Any, end: Any = None) -> Any:
    """Twice as many weights, as bf16, two neighbours to a lane."""
    kind = code.kinds[0].literal_value
    if kind == "bf16":
        start = code.add(code.extract_value(source, 0), code.mul(row, code.extract_value(source, 3)))
        place, halves = code.at(code.inttoptr(start, INT16.as_pointer()), column), ir.VectorType(INT16, 2 * LANES)
        pairs = code.get(place, halves) if end is None else code.get_some(place, halves, code.sub(end, column))
    else:
        low, high = (emit_read(code, kind, source, row, code.add(column, INT64(offset)), end) for offset in (0, LANES))
        pairs = _to_bf16(code, low, high)
    return code.bitcast(pairs, FLOATS)


def _to_bf16(code: Code, low: Any, high: Any) -> Any:
    both = code.llvm("llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(BFLOAT, 2 * LANES), high, low)
    return code.bitcast(both, ir.VectorType(HALVES.element, 2 * LANES))


@primitive(VECTOR)
def interleave(code: Code, first: Any, second: Any) -> Any:
    """Two vectors as bf16, with the same lane of each in one lane."""
    both = _to_bf16(code, first, second)
    return code.bitcast(code.pick(both, both, [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]), FLOATS)
