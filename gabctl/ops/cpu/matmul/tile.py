"""The register tile: the block of a product whose sums stay in vector registers through the whole depth.

Its operands come in 32-bit words, each holding values that are neighbours in depth. One step broadcasts a word from
each of ROWS rows of the left operand, and multiplies it into VECTORS vectors of words from the right one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from gabctl.ops.cpu.runtime.autodiff import decoding
from gabctl.ops.cpu.simd.codegen import FLOATS, Code
from gabctl.ops.cpu.simd.processor import HAS_BF16, LANES, REGISTERS
from gabctl.ops.cpu.simd.vector import BFLOAT, fma
from gabctl.ops.weights import BF16, Precision

ROWS, VECTORS = 6, REGISTERS // 8  # the sums nearly fill the register file
COLUMNS = VECTORS * LANES
STRIP = 3 * LANES  # rows in a strip of the left operand: whole vectors, and whole tiles


@dataclass(frozen=True, eq=False)
class Tile:
    """All that differs between precisions. Packing and the products ask nothing else."""

    name: str  # as `dtype_of` calls its operands
    dtype: np.dtype  # of both operands
    per_word: int  # values in a word
    narrow: Callable[..., Any]  # (code, *vectors): `per_word` float32 vectors as one vector of operands, in order
    multiply_add: Callable[..., Any]  # (code, words, words, sums): the new sums


_BF16_VECTOR = ir.VectorType(BFLOAT, 2 * LANES)


def _narrow_bf16(code: Code, low: Any, high: Any) -> Any:
    return code.llvm("llvm.x86.avx512bf16.cvtne2ps2bf16.512", _BF16_VECTOR, high, low)


def _dot_bf16(code: Code, x: Any, y: Any, sums: Any) -> Any:
    x, y = code.bitcast(x, _BF16_VECTOR), code.bitcast(y, _BF16_VECTOR)
    return code.llvm("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, x, y)


F32_TILE = Tile("f32", np.dtype(np.float32), 1, lambda _, vector: vector, fma)
BF16_TILE = Tile("bf16", BF16, 2, _narrow_bf16, _dot_bf16)
TILES = {tile.name: tile for tile in (F32_TILE, BF16_TILE)}
_BY_DTYPE = {tile.dtype: tile for tile in TILES.values()}


def choose_tile(precision: Precision) -> Tile:
    """bf16 only where it is faster: on a processor with its instructions, and where memory does not set the speed."""
    return BF16_TILE if precision == "bf16" and HAS_BF16 and not decoding() else F32_TILE


def tile_of(operand: np.ndarray) -> Tile:
    return _BY_DTYPE[operand.dtype]
