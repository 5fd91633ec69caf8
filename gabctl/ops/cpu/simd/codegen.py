"""Teaching Numba a vector type, and functions that are written as LLVM IR.

Numba's own loops vectorise elementwise work, but neither a register tile nor a loop with a masked tail.
"""

import operator
from collections.abc import Callable
from itertools import batched
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from gabctl.ops.cpu.simd.processor import AVX2, LANES

FLOAT = ir.FloatType()
INT8, INT16, INT32, INT64 = map(ir.IntType, (8, 16, 32, 64))
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("vector")


VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


class Record(types.Type):
    """A Numba type whose value is an LLVM struct of named fields."""

    fields: tuple[str, ...]


class Code(ir.IRBuilder):
    """An IR builder that also knows the Numba types of the arguments being lowered."""

    kinds: tuple[Any, ...]

    def llvm(self, name: str, result: Any, *values: Any, flags: tuple[str, ...] = ()) -> Any:
        signature = ir.FunctionType(result, [value.type for value in values])
        return self.call(cgutils.get_or_insert_function(self.module, signature, name), values, fastmath=flags)

    def splat(self, value: Any, lanes: int = LANES) -> Any:
        """Broadcast a scalar to every lane."""
        if isinstance(value.type, ir.VectorType):
            return value
        first = self.insert_element(ir.VectorType(value.type, lanes)(None), value, INT32(0))
        return self.shuffle(first, first, [0] * lanes)

    def vector(self, value: Any) -> Any:
        """A vector as it is, or a number in every lane."""
        return self.splat(self.sitofp(value, FLOAT) if value.type == INT64 else value)

    def shuffle(self, first: Any, second: Any, lanes: list[int]) -> Any:
        return self.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(lanes))

    def concatenate(self, vectors: list[Any]) -> Any:
        """Join a power of two of vectors, end to end."""
        while len(vectors) > 1:
            vectors = [self.shuffle(x, y, list(range(2 * x.type.count))) for x, y in batched(vectors, 2, strict=True)]
        return vectors[0]

    def smaller(self, x: Any, y: Any) -> Any:
        return self.select(self.icmp_signed("<", x, y), x, y)

    def larger(self, x: Any, y: Any) -> Any:
        return self.select(self.icmp_signed(">", x, y), x, y)

    def opaque(self, vector: Any) -> Any:
        """The same vector, made here and now. LLVM would reorder integer sums and shuffles until registers spill."""
        if not AVX2:
            return vector
        return self.asm(ir.FunctionType(vector.type, [vector.type]), "", "=v,0", [vector], side_effect=True)

    def in_memory(self, kind: Any) -> Any:
        """A variable that stays on the stack, aligned. What LLVM spills by itself is copied about, and is not."""
        variable = cgutils.alloca_once(self, kind)
        if AVX2:
            self.asm(ir.FunctionType(ir.VoidType(), [variable.type]), "", "r", [variable], side_effect=True)
        return variable

    def bytes_at(self, address: Any, offset: Any) -> Any:
        return self.at(self.inttoptr(address, INT8.as_pointer()), offset)

    def at(self, pointer: Any, index: Any) -> Any:
        return self.gep(pointer, [INT64(index) if isinstance(index, int) else index])

    def get(self, pointer: Any, kind: Any) -> Any:
        return self.load(self.bitcast(pointer, kind.as_pointer()), align=1)

    def put(self, pointer: Any, value: Any) -> None:
        self.store(value, self.bitcast(pointer, value.type.as_pointer()), align=1)

    def below(self, count: Any, lanes: int = LANES) -> Any:
        """A mask of the first `count` lanes."""
        lane = ir.VectorType(INT32, lanes)(list(range(lanes)))
        return self.icmp_signed("<", lane, self.splat(self.trunc(count, INT32), lanes))

    def get_masked(self, pointer: Any, kind: Any, mask: Any) -> Any:
        target = self.bitcast(pointer, kind.as_pointer())
        return self.llvm(f"llvm.masked.load.{suffix(kind)}.p0", kind, target, INT32(1), mask, kind(None))

    def put_masked(self, pointer: Any, value: Any, mask: Any) -> None:
        target = self.bitcast(pointer, value.type.as_pointer())
        self.llvm(f"llvm.masked.store.{suffix(value.type)}.p0", ir.VoidType(), value, target, INT32(1), mask)

    def get_some(self, pointer: Any, kind: Any, count: Any) -> Any:
        """Load up to `count` lanes and zero the rest. Whole vectors skip the mask, which NEON would have to emulate."""
        result = cgutils.alloca_once(self, kind)
        with self.if_else(self.icmp_signed(">=", count, INT64(kind.count)), likely=True) as (whole, partial):
            with whole:
                self.store(self.get(pointer, kind), result)
            with partial:
                self.store(self.get_masked(pointer, kind, self.below(count, kind.count)), result)
        return self.load(result)

    def put_some(self, pointer: Any, value: Any, count: Any) -> None:
        with self.if_else(self.icmp_signed(">=", count, INT64(value.type.count)), likely=True) as (whole, partial):
            with whole:
                self.put(pointer, value)
            with partial:
                self.put_masked(pointer, value, self.below(count, value.type.count))

    def within_columns(self, columns: Any, vectors: int, work: Callable[..., None]) -> None:
        """Emit `work(get, put)` for rows of so many float vectors, and again with masks for those with fewer `columns`.

        Both functions take the number of the vector last.
        """
        with self.if_else(self.icmp_signed(">=", columns, INT64(vectors * LANES)), likely=True) as (whole, partial):
            with whole:
                work(lambda pointer, _: self.get(pointer, FLOATS), lambda pointer, value, _: self.put(pointer, value))
            with partial:
                masks = [self.below(self.sub(columns, INT64(v * LANES))) for v in range(vectors)]
                work(
                    lambda pointer, v: self.get_masked(pointer, FLOATS, masks[v]),
                    lambda pointer, value, v: self.put_masked(pointer, value, masks[v]),
                )

    def prefetch(self, target: Any, locality: int) -> None:
        byte = INT8.as_pointer()
        target = self.inttoptr(target, byte) if target.type == INT64 else self.bitcast(target, byte)
        self.llvm("llvm.prefetch.p0", ir.VoidType(), target, INT32(0), INT32(locality), INT32(1))


def suffix(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def register(function: Any, patterns: list[tuple[Any, ...]], result: Any, emit: Callable[..., Any]) -> None:
    """Have compiled code run `emit` for calls of `function` whose argument types match one of the patterns."""

    class Template(AbstractTemplate):
        key = function
        prefer_literal = True

        def generic(self, kinds: tuple[Any, ...], _: Any) -> Any:
            kind = result if isinstance(result, types.Type) else result(*kinds)
            return kind if kind is None else kind(*kinds)

    def lower(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        def plain(value: Any, kind: Any) -> Any:
            if isinstance(kind, types.Integer | types.Float):
                return context.cast(
                    builder, value, kind, types.int64 if isinstance(kind, types.Integer) else types.float32
                )
            if isinstance(kind, Record | types.BaseNamedTuple):
                return SimpleNamespace(**{name: builder.extract_value(value, i) for i, name in enumerate(kind.fields)})
            return value

        values = list(map(plain, values, signature.args, strict=False))
        code = Code(builder.block)
        code.kinds = signature.args
        value = emit(code, *values)
        builder.position_at_end(code.block)
        return context.get_dummy_value() if value is None else value

    infer_global(function, types.Function(Template))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def primitive(result: Any = types.none) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(code, *values)` callable from compiled code, where it is inlined.

    Numbers arrive as i64 or float, and arrays and NamedTuples with their fields as attributes. A constant that shapes
    the code is read from `code.kinds`. `result` is a Numba type, or a function from the arguments' types to one.
    """

    def define(emit: Callable[..., Any]) -> Any:
        register(emit, [(types.VarArg(types.Any),)], result, emit)
        return emit

    return define


def _arithmetic(keys: list[Any], instruction: str) -> None:
    def emit(code: Code, left: Any, right: Any) -> Any:
        return getattr(code, instruction)(code.vector(left), code.vector(right), flags=("contract",))

    patterns = [(_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)]
    for key in keys:
        register(key, patterns, lambda *kinds: VECTOR if VECTOR in kinds else None, emit)


_arithmetic([operator.add, operator.iadd], "fadd")
_arithmetic([operator.sub, operator.isub], "fsub")
_arithmetic([operator.mul, operator.imul], "fmul")
_arithmetic([operator.truediv], "fdiv")
