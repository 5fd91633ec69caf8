"""Loading a vector of weights from any stored form. Quantised ones are restored in registers."""

import math
from typing import Any

from llvmlite import ir

from gabctl.ops.cpu.simd.codegen import FLOATS, INT16, INT32, INT64, INTS, VECTOR, Code, primitive
from gabctl.ops.cpu.simd.processor import AVX512, HAS_VBMI, LANES
from gabctl.ops.cpu.simd.vector import widen
from gabctl.ops.weights import BITS, GROUP


def _unpack_nibbles(code: Code, pointer: Any) -> Any:
    """LANES 4-bit codes, each in the lowest bits of its lane, under whatever follows it."""
    if HAS_VBMI:
        octets = ir.VectorType(ir.IntType(8), 4 * LANES)
        sources = code.bitcast(code.splat(code.get(pointer, INT64), LANES // 2), octets)
        shifts = octets([byte // 4 * 4 for byte in range(4 * LANES)])
        return code.bitcast(code.llvm("llvm.x86.avx512.pmultishift.qb.512", octets, shifts, sources), INTS)
    if AVX512:
        pair = code.get(pointer, ir.VectorType(INT32, 2))
        words = code.shuffle(pair, pair, [lane // 8 for lane in range(LANES)])
    else:
        words = code.splat(code.zext(code.get(pointer, ir.IntType(4 * LANES)), INT32))
    return code.lshr(words, INTS([4 * (lane % 8) for lane in range(LANES)]))


def _bytes_at(code: Code, address: Any, offset: Any) -> Any:
    return code.at(code.inttoptr(address, ir.IntType(8).as_pointer()), offset)


def emit_raw(code: Code, bits: int, lanes: int, source: Any, row: Any, column: Any, end: Any) -> Any:
    """`lanes` values of `bits` each, as integers."""
    offset = code.add(code.mul(row, source.row_bytes), code.mul(column, INT64(bits // 8)))
    pointer, vector = _bytes_at(code, source.values, offset), ir.VectorType(ir.IntType(bits), lanes)
    return code.get(pointer, vector) if end is None else code.get_some(pointer, vector, code.sub(end, column))


def _dequantized(code: Code, bits: int, source: Any, row: Any, column: Any) -> Any:
    start = code.mul(row, source.row_bytes)
    group = code.add(code.lshr(start, INT64((GROUP * bits // 8).bit_length() - 1)), code.udiv(column, INT64(GROUP)))
    # Filling both halves of every lane lets the load do the broadcast.
    doubled = (
        code.splat(code.get(_bytes_at(code, side, code.mul(group, INT64(2))), INT16), 2 * LANES)
        for side in (source.scales, source.biases)
    )
    scale, bias = (code.bitcast(code.shl(code.bitcast(halves, INTS), INTS(16)), FLOATS) for halves in doubled)

    def restored(codes: Any) -> Any:
        return code.fadd(code.fmul(code.sitofp(codes, FLOATS), scale, flags=("contract",)), bias, flags=("contract",))

    if bits == 8:
        return restored(code.zext(emit_raw(code, 8, LANES, source, row, column, None), INTS))
    codes = _unpack_nibbles(code, _bytes_at(code, source.values, code.add(start, code.lshr(column, INT64(1)))))
    if AVX512:  # a group's 16 possible weights fit one register, and the look-up ignores the higher bits
        return code.llvm("llvm.x86.avx512.permvar.sf.512", FLOATS, restored(INTS(list(range(16)))), codes)
    return restored(code.and_(codes, INTS(15)))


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
