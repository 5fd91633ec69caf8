"""Run as a program, this builds the integer tile for a processor that need not be at hand.

`assembly TRIPLE FEATURES` prints its machine code. `emulate TRIPLE FEATURES ARGUMENTS…` runs pytest on it here, with
plain arithmetic in place of the dot instruction.
"""

import sys
from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from gabctl import jit, ops
lazy from gabctl.ops.cpu.matmul.integer import tile
lazy from gabctl.ops.cpu.simd import codegen


def assembly(triple, features):
    module, pointer = ir.Module(), codegen.FLOAT.as_pointer()
    for bits in *ops.CODE_BITS, tile.FROM_FLOATS:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer, codegen.INT64]), f"tile{bits}")
        code, (data, size) = codegen.Code(function.append_basic_block()), function.args
        array = SimpleNamespace(data=data, rows=size, columns=size, stride=size)

        def words(group, code=code, data=data, bits=bits):
            count = tile.group_words(bits) - 2
            return [[code.get(code.at(code.at(data, group), 64 * word), codegen.INTS)] for word in range(count)]

        tile.emit_tile(code, bits, 1, 1, array, words, data, array, data)
        code.ret_void()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features)
    print(machine.emit_assembly(llvm.parse_assembly(str(module))))


def emulate(*arguments):
    real = codegen.Code.llvm

    def llvm(code, name, result, *values, **options):
        if "sdot" not in name:
            return real(code, name, result, *values, **options)
        sums, x, y = values
        products = code.mul(*(code.sext(side, ir.VectorType(codegen.INT32, 16)) for side in (x, y)))
        for first in range(4):
            sums = code.add(sums, code.shuffle(products, products, list(range(first, 16, 4))))
        return sums

    codegen.Code.llvm = llvm
    sys.exit(pytest.main(list(arguments)))


if __name__ == "__main__":
    action, triple, features, *rest = sys.argv[1:]
    jit.target = lambda: (triple, "emulated", features)
    assembly(triple, features) if action == "assembly" else emulate(*rest)
