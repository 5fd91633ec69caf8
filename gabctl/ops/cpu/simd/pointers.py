"""How compiled code sees memory: C pointers, and 2-D arrays of which `array[i]` is the pointer to row i.

Nothing checks bounds. An argument that was None is a null pointer or array, which is false in an `if`.
"""

import operator
from typing import Annotated, Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import make_attribute_wrapper, models, register_model

from gabctl.jit import inlined
from gabctl.ops.cpu.simd.codegen import FLOAT, INT32, INT64, Code, Record, primitive, register


class Memory(NamedTuple):
    """What an annotation says of a NumPy argument."""

    dtype: type | None  # None is float32 or bf16: the kernel is compiled for each that it meets
    is_array: bool = False  # otherwise only the pointer is passed
    checked: bool = True


type F32 = Annotated[Any, Memory(np.float32)]
type I32 = Annotated[Any, Memory(np.int32)]
type I64 = Annotated[Any, Memory(np.int64)]
type Bytes = Annotated[Any, Memory(np.uint8)]
type Floats = Annotated[Any, Memory(None)]
type Words = Annotated[Any, Memory(np.float32, checked=False)]  # any type, moved 32 bits at a time
type F32Array = Annotated[Any, Memory(np.float32, is_array=True)]
type I32Array = Annotated[Any, Memory(np.int32, is_array=True)]
type I64Array = Annotated[Any, Memory(np.int64, is_array=True)]
type FloatArray = Annotated[Any, Memory(None, is_array=True)]


class ArrayType(Record):
    fields = "data", "rows", "columns", "stride"  # the stride counts elements

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"array2d({dtype})")


@register_model(ArrayType)
class _ArrayModel(models.StructModel):
    def __init__(self, manager: Any, kind: ArrayType) -> None:
        members = types.CPointer(kind.dtype), types.int64, types.int64, types.int64
        super().__init__(manager, kind, list(zip(kind.fields, members, strict=True)))


for _field in ArrayType.fields:
    make_attribute_wrapper(ArrayType, _field, _field)
for _key in operator.add, operator.iadd:
    register(
        _key,
        [(types.CPointer, types.Integer)],
        lambda left, _: left if isinstance(left, types.CPointer) else None,
        lambda code, pointer, index: code.at(pointer, index),
    )
register(
    operator.getitem,
    [(ArrayType, types.Integer)],
    lambda array, _: types.CPointer(array.dtype) if isinstance(array, ArrayType) else None,
    lambda code, array, row: code.at(array.data, code.mul(row, array.stride)),
)
register(
    bool,
    [(types.CPointer,), (ArrayType,)],
    lambda kind: types.boolean if isinstance(kind, types.CPointer | ArrayType) else None,
    lambda code, value: cgutils.is_not_null(code, getattr(value, "data", value)),
)


@primitive(lambda data, *_: ArrayType(data.dtype))
def array_at(code: Code, data: Any, rows: Any, columns: Any, stride: Any = None) -> Any:
    return cgutils.make_anonymous_struct(code, [data, rows, columns, stride or columns])


@inlined
def window(array: FloatArray, top: int, rows: int, left: int, columns: int) -> FloatArray:
    """`array[top : top + rows, left : left + columns]`."""
    return array_at(array[top] + left, rows, columns, array.stride)


@primitive(types.int64)
def address(code: Code, pointer: Any) -> Any:
    return code.ptrtoint(pointer, INT64)


def _pointer_like(_: Any, other: Any) -> Any:
    return types.CPointer(other.dtype)


@primitive(_pointer_like)
def pointer(code: Code, target: Any, _: Any) -> Any:
    """An address or pointer, as a pointer to a NumPy scalar type or to the elements of another pointer or array."""
    element = code.kinds[1].dtype
    kind = (FLOAT if element == types.float32 else ir.IntType(element.bitwidth)).as_pointer()
    return code.inttoptr(target, kind) if target.type == INT64 else code.bitcast(target, kind)


@primitive(types.int64)
def item_size(code: Code, _: Any) -> Any:
    return INT64(code.kinds[0].dtype.bitwidth // 8)


def call_address(code: Code, function: Any, values: list[Any]) -> None:
    """Numba's calling convention puts a slot for the result and one for an exception before the arguments."""
    values = [cgutils.alloca_once(code, INT64), cgutils.alloca_once(code, INT64), *values]
    code.call(code.inttoptr(function, ir.FunctionType(INT32, [value.type for value in values]).as_pointer()), values)


@primitive()
def call(code: Code, function: Any, *values: Any) -> None:
    """Call a `Routine` by its address, so that it is compiled once and not into every caller."""
    members = ([value] if isinstance(value, ir.Value) else vars(value).values() for value in values)
    call_address(code, function, [member for group in members for member in group])


@primitive()
def prefetch(code: Code, target: Any, locality: Any) -> None:
    """Start loading an address's cache line: into the first-level cache for locality 3, the second for 2."""
    code.prefetch(target, code.kinds[1].literal_value)
