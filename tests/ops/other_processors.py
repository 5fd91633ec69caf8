"""Run as a program, this builds the integer tile for a processor that need not be at hand.

`assembly TRIPLE FEATURES` prints its machine code. `emulate TRIPLE FEATURES ARGUMENTS…` runs pytest on it here, with
plain arithmetic in place of the instructions that this processor may lack.
"""

import re
import sys
from functools import reduce
from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from gabctl import jit, ops
lazy from gabctl.ops.cpu.matmul.integer import tile
lazy from gabctl.ops.cpu.simd import codegen


def assembly(triple, features):
    module, pointer = ir.Module(), codegen.FLOAT.as_pointer()
    for bits in *ops.CODE_BITS, tile.WIDE:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer, codegen.INT64]), f"tile{bits}")
        code, (data, size) = codegen.Code(function.append_basic_block()), function.args
        array = SimpleNamespace(data=data, rows=size, columns=size, stride=size)

        def words(group, code=code, data=data, bits=bits):
            count = ops.GROUP // tile.per_word(bits)
            return [[code.get(code.at(code.at(data, group), 64 * word), codegen.INTS)] for word in range(count)]

        tile.emit_tile(code, bits, 1, 1, array, words, data, array, data)
        code.ret_void()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features)
    print(machine.emit_assembly(llvm.parse_assembly(str(module))))


def _dots(code, x, y, each, *, unsigned=False):
    """The products of two vectors of integers, summed `each` at a time."""
    wide = ir.VectorType(codegen.INT32, x.type.count)
    products = code.mul((code.zext if unsigned else code.sext)(x, wide), code.sext(y, wide))
    return reduce(code.add, (code.shuffle(products, products, list(range(i, wide.count, each))) for i in range(each)))


def _saturated(code, values):
    clamped = code.larger(code.smaller(values, values.type(32767)), values.type(-32768))
    return code.trunc(clamped, ir.VectorType(codegen.INT16, values.type.count))


def _to_bf16(code, values):
    bits = code.bitcast(values, codegen.INTS)
    to_even = code.add(code.and_(code.lshr(bits, bits.type(16)), bits.type(1)), bits.type(0x7FFF))
    return code.trunc(code.lshr(code.add(bits, to_even), bits.type(16)), ir.VectorType(codegen.INT16, bits.type.count))


def _dot_bf16(code, sums, *pairs):
    words = [code.bitcast(side, codegen.INTS) for side in pairs]
    for half in [code.and_(w, w.type(-65536)) for w in words], [code.shl(w, w.type(16)) for w in words]:
        sums = code.fadd(sums, code.fmul(*(code.bitcast(side, codegen.FLOATS) for side in half)))
    return sums


# By a part of its name, each instruction in plain arithmetic. Operands are in the order of the makers' manuals.
INSTRUCTIONS = {
    "sdot": lambda code, sums, x, y: code.add(sums, _dots(code, x, y, 4)),
    "vpdpbusd": lambda code, sums, x, y: code.add(sums, _dots(code, x, y, 4, unsigned=True)),
    "vpdpwssd": lambda code, sums, x, y: code.add(sums, _dots(code, x, y, 2)),
    "pmaddw.d.512": lambda code, x, y: _dots(code, x, y, 2),
    "pmaddubs.w.512": lambda code, x, y: _saturated(code, _dots(code, x, y, 2, unsigned=True)),
    "cvtneps2bf16": _to_bf16,
    "cvtne2ps2bf16": lambda code, high, low: code.concatenate([_to_bf16(code, low), _to_bf16(code, high)]),
    "dpbf16ps": _dot_bf16,
}


def emulate(*arguments):
    real = codegen.Code.llvm

    def llvm(code, name, result, *values, **options):
        for part, plain in INSTRUCTIONS.items():
            if part in name:
                return code.bitcast(plain(code, *values), result)
        return real(code, name, result, *values, **options)

    def asm(code, signature, text, constraints, values, side_effect):
        if not text:
            return values[0]
        operands = [values[int(number) - 1] for number in re.findall(r"\$([23])", text)]  # AT&T's order is reversed
        return llvm(code, text, signature.return_type, values[0], *reversed(operands))

    codegen.Code.llvm, codegen.Code.asm = llvm, asm
    sys.exit(pytest.main(list(arguments)))


if __name__ == "__main__":
    action, triple, features, *rest = sys.argv[1:]
    jit.target = lambda: (triple, "emulated", features)
    assembly(triple, features) if action == "assembly" else emulate(*rest)
