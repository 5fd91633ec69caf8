"""The small matrix products inside one head, which a task does on its own in its scratch memory."""

from functools import cache
from typing import NamedTuple

import numpy as np

from gabctl.jit import inlined
from gabctl.ops.cpu.matmul.block import block_product, row_major
from gabctl.ops.cpu.matmul.matrix import source_of
from gabctl.ops.cpu.matmul.packing import Panels, Region, packer
from gabctl.ops.cpu.matmul.tile import COLUMNS, Tile
from gabctl.ops.cpu.runtime.kernel import ceil_div
from gabctl.ops.cpu.simd.pointers import F32, F32Array, FloatArray, call, pointer


class Routines(NamedTuple):
    """The addresses of a tile's routines, and the values in its words."""

    multiply_block: int
    pack: int
    pack_transposed: int
    per_word: int


@cache
def routines_for(tile: Tile, kind: str) -> Routines:
    """For right operands that are stored as `kind`."""
    packers = (packer(kind, transposed, tile).address() for transposed in (False, True))
    return Routines(block_product(tile).address(), next(packers), next(packers), tile.per_word)


@inlined
def padded(size: int) -> int:
    """Whole panels on any processor, and whole vectors of words."""
    return ceil_div(size, 64) * 64


@inlined
def pack(routines: Routines, b: FloatArray, memory: F32) -> Panels:
    """Pack b for `a @ b`, into at most `padded(rows) × padded(columns)` words."""
    panels = Panels(memory, COLUMNS, padded(b.rows) // routines.per_word * COLUMNS)
    call(routines.pack, source_of(b), Region(0, b.rows, 0, b.columns), panels)
    return panels


@inlined
def pack_transposed(routines: Routines, b: FloatArray, memory: F32) -> Panels:
    """As `pack`, for `a @ b.T`."""
    panels = Panels(memory, COLUMNS, padded(b.columns) // routines.per_word * COLUMNS)
    call(routines.pack_transposed, source_of(b), Region(0, b.columns, 0, b.rows), panels)
    return panels


@inlined
def multiply(routines: Routines, a: FloatArray, b: Panels, top: int, left: int, out: F32Array, add: bool) -> None:
    """Put `a @ b[top:, left:]` in `out`, or add it there. `left` starts a panel."""
    per_word, addend = routines.per_word, out.data if add else pointer(0, np.float32)
    corner = Panels(b.data + (left // COLUMNS * b.stride + top // per_word * COLUMNS), COLUMNS, b.stride)
    strips = row_major(a.data, a.stride // per_word)
    call(routines.multiply_block, strips, corner, ceil_div(a.columns, per_word), out, addend, 0)
