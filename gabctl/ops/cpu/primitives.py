"""Teaching Numba a vector type, pointer arithmetic, and functions that are written as LLVM IR.

Numba's own loops vectorise elementwise work, but neither a register tile nor a loop with a masked tail.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from gabctl.ops.cpu.processor import LANES

# What kernels' parameters are annotated with. A pointer is indexed and advanced in elements, as in C.
Vector: TypeAlias = Any
F32: TypeAlias = Annotated[Any, types.float32]
I32: TypeAlias = Annotated[Any, types.int32]
I64: TypeAlias = Annotated[Any, types.int64]
Bytes: TypeAlias = Annotated[Any, types.uint8]
Floats: TypeAlias = Annotated[Any, None]  # float32 or bf16: the kernel is compiled for each that it meets

FLOAT, INT16, INT32, INT64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("vector")


VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


class Code(ir.IRBuilder):
    """An IR builder that also knows the Numba types of the arguments being lowered."""

    kinds: tuple[Any, ...]

    def llvm(self, name: str, result: Any, *values: Any, flags: tuple[str, ...] = ()) -> Any:
        signature = ir.FunctionType(result, [value.type for value in values])
        return self.call(cgutils.get_or_insert_function(self.module, signature, name), values, fastmath=flags)

    def splat(self, value: Any, lanes: int = LANES) -> Any:
        if isinstance(value.type, ir.VectorType):
            return value
        first = self.insert_element(ir.VectorType(value.type, lanes)(None), value, INT32(0))
        return self.pick(first, first, [0] * lanes)

    def vector(self, value: Any) -> Any:
        """A vector as it is, or a number in every lane."""
        return self.splat(self.sitofp(value, FLOAT) if value.type == INT64 else value)

    def pick(self, first: Any, second: Any, lanes: list[int]) -> Any:
        return self.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(lanes))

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
        place = self.bitcast(pointer, kind.as_pointer())
        return self.llvm(f"llvm.masked.load.{suffix(kind)}.p0", kind, place, INT32(1), mask, kind(None))

    def put_masked(self, pointer: Any, value: Any, mask: Any) -> None:
        place = self.bitcast(pointer, value.type.as_pointer())
        self.llvm(f"llvm.masked.store.{suffix(value.type)}.p0", ir.VoidType(), value, place, INT32(1), mask)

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

    def prefetch(self, place: Any, locality: int) -> None:
        byte = ir.IntType(8).as_pointer()
        place = self.inttoptr(place, byte) if place.type == INT64 else self.bitcast(place, byte)
        self.llvm("llvm.prefetch.p0", ir.VoidType(), place, INT32(0), INT32(locality), INT32(1))


def suffix(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def _register(function: Any, patterns: list[tuple[Any, ...]], result: Any, emit: Callable[..., Any]) -> None:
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
            return value

        values = list(map(plain, values, signature.args))
        code = Code(builder.block)
        code.kinds = signature.args
        value = emit(code, *values)
        builder.position_at_end(code.block)
        return context.get_dummy_value() if value is None else value

    infer_global(function, types.Function(Template))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def primitive(result: Any = types.none) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(code, *values)` callable from compiled code, where it is inlined. Numbers arrive as i64 or float.

    `result` is a Numba type, or a function from the arguments' types to one.
    """

    def define(emit: Callable[..., Any]) -> Any:
        _register(emit, [(types.VarArg(types.Any),)], result, emit)
        return emit

    return define


def _arithmetic(keys: list[Any], instruction: str) -> None:
    def emit(code: Code, left: Any, right: Any) -> Any:
        return getattr(code, instruction)(code.vector(left), code.vector(right), flags=("contract",))

    patterns = [(_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)]
    for key in keys:
        _register(key, patterns, lambda *kinds: VECTOR if VECTOR in kinds else None, emit)


_arithmetic([operator.add, operator.iadd], "fadd")
_arithmetic([operator.sub, operator.isub], "fsub")
_arithmetic([operator.mul, operator.imul], "fmul")
_arithmetic([operator.truediv], "fdiv")
for _key in operator.add, operator.iadd:
    _register(
        _key,
        [(types.CPointer, types.Integer)],
        lambda left, _: left if isinstance(left, types.CPointer) else None,
        lambda code, pointer, index: code.at(pointer, index),
    )


@primitive(types.int64)
def address(code: Code, pointer: Any) -> Any:
    """A pointer as a number; 0 for an argument that was None."""
    return code.ptrtoint(pointer, INT64)


def _pointer_like(_: Any, other: Any) -> Any:
    return other if isinstance(other, types.CPointer) else types.CPointer(other.instance_type)


@primitive(_pointer_like)
def pointer(code: Code, place: Any, _: Any) -> Any:
    """An address or pointer, as a pointer to a NumPy scalar type or to what another pointer points to."""
    element = _pointer_like(*code.kinds).dtype
    kind = (FLOAT if element == types.float32 else ir.IntType(element.bitwidth)).as_pointer()
    return code.inttoptr(place, kind) if place.type == INT64 else code.bitcast(place, kind)


@primitive(types.int64)
def item_size(code: Code, _: Any) -> Any:
    return INT64(code.kinds[0].dtype.bitwidth // 8)


def call_address(code: Code, function: Any, values: list[Any]) -> None:
    """Numba's calling convention puts a place for the result and one for an exception before the arguments."""
    values = [cgutils.alloca_once(code, INT64), cgutils.alloca_once(code, INT64), *values]
    code.call(code.inttoptr(function, ir.FunctionType(INT32, [value.type for value in values]).as_pointer()), values)


@primitive()
def call(code: Code, function: Any, *values: Any) -> None:
    """Call a routine by its address, so that it is compiled once and not into every caller.

    It takes integers and pointers. A tuple stands for its members.
    """
    flat: list[Any] = []
    for kind, value in zip(code.kinds[1:], values, strict=True):
        flat += cgutils.unpack_tuple(code, value, len(kind)) if isinstance(kind, types.BaseTuple) else [value]
    call_address(code, function, flat)


@primitive()
def prefetch(code: Code, place: Any, locality: Any) -> None:
    """Start loading an address's cache line: into the first-level cache for locality 3, the second for 2."""
    code.prefetch(place, code.kinds[1].literal_value)
