"""Loading a vector of weights from any stored form. Quantised ones are restored in registers."""

import math
from typing import Any

from llvmlite import ir

from gabctl.ops.cpu.simd.codegen import FLOATS, INT16, INT32, INT64, INTS, VECTOR, Code, primitive
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import fma, widen
from gabctl.ops.weights import BITS, GROUP


def emit_raw(code: Code, bits: int, lanes: int, source: Any, row: Any, column: Any, end: Any) -> Any:
    """`lanes` values of `bits` each, as integers."""
    offset = code.add(code.mul(row, source.row_bytes), code.mul(column, INT64(bits // 8)))
    pointer, vector = code.bytes_at(source.values, offset), ir.VectorType(ir.IntType(bits), lanes)
    return code.get(pointer, vector) if end is None else code.get_some(pointer, vector, code.sub(end, column))


def _codes(code: Code, bits: int, source: Any, row: Any, column: Any) -> Any:
    if bits == 8:
        return code.zext(emit_raw(code, 8, LANES, source, row, column, None), INTS)
    each = min(8 if bits == 4 else 4, LANES)  # codes that are loaded together, in the fewest bytes that hold them
    words = ir.VectorType(INT32, LANES // each)(None)
    for index in range(LANES // each):
        bit = code.mul(code.add(column, INT64(index * each)), INT64(bits))
        pointer = code.bytes_at(source.values, code.add(code.mul(row, source.row_bytes), code.lshr(bit, INT64(3))))
        word = code.zext(code.get(pointer, ir.IntType(-(-each * bits // 8) * 8)), INT32)
        words = code.insert_element(words, code.lshr(word, code.trunc(code.and_(bit, INT64(7)), INT32)), INT32(index))
    words = code.shuffle(words, words, [lane // each for lane in range(LANES)])
    return code.and_(code.lshr(words, INTS([lane % each * bits for lane in range(LANES)])), INTS(2**bits - 1))


def _dequantized(code: Code, bits: int, source: Any, row: Any, column: Any) -> Any:
    groups = code.udiv(source.row_bytes, INT64(GROUP * bits // 8))
    offset = code.mul(code.add(code.mul(row, groups), code.udiv(column, INT64(GROUP))), INT64(2))
    # Filling both halves of every lane lets the load do the broadcast.
    doubled = (
        code.splat(code.get(code.bytes_at(side, offset), INT16), 2 * LANES) for side in (source.scales, source.biases)
    )
    scale, bias = (code.bitcast(code.shl(code.bitcast(halves, INTS), INTS(16)), FLOATS) for halves in doubled)
    return fma(code, code.sitofp(_codes(code, bits, source, row, column), FLOATS), scale, bias)


def emit_read(code: Code, kind: str, source: Any, row: Any, column: Any, end: Any) -> Any:
    if BITS[kind] <= 8:
        weights = _dequantized(code, BITS[kind], source, row, column)
        return weights if end is None else code.select(code.below(code.sub(end, column)), weights, FLOATS(0.0))
    raw = emit_raw(code, BITS[kind], LANES, source, row, column, end)
    if kind != "f16":
        return widen(code, raw) if kind == "bf16" else code.bitcast(raw, FLOATS)
    # Move the fields to where float32 has them, then correct the exponent's bias: any processor can do this.
    moved = code.and_(code.shl(code.sext(raw, INTS), INTS(13)), INTS(0x8FFFE000))
    finite = code.icmp_unsigned("!=", code.and_(moved, INTS(0x0F800000)), INTS(0x0F800000))
    return code.fmul(code.bitcast(moved, FLOATS), code.select(finite, FLOATS(2.0**112), FLOATS(math.inf)))


@primitive(VECTOR)
def read(code: Code, _kind: Any, source: Any, row: Any, column: Any, end: Any = None) -> Any:
    """The weights of a row from `column`, a multiple of LANES below `end`. Those from `end` on are zero."""
    return emit_read(code, code.kinds[0].literal_value, source, row, column, end)
