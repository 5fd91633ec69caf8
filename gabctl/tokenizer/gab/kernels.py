"""What the tokenizer's compiled loops share: the splitting and merging rules, and access to text by the word."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types, uint64
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable

from gabctl.jit import compiled
from gabctl.tokenizer.gab.merging import enter, homes, merge, merged_id
from gabctl.tokenizer.gab.splitting import kind_at, marker_length, split, unsigned

# These loops allocate nothing. Counting references to their arrays would cost more than the rest of their work.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(8)] + [-1], np.int64)
_WORD = ir.IntType(64)
PIECES_AT_ONCE = 1024  # their text and bounds stay in the first-level cache between splitting and use


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a loop that Python calls."""
    return compiled(function, **_OPTIONS)


def inlined(function: Callable[..., Any]) -> Any:
    """Let kernels call a function, whose code becomes part of theirs."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


for _function in (kind_at, homes, merged_id, enter):
    inlined(_function)
for _large_function in (marker_length, split, merge):
    register_jitable(**_OPTIONS)(_large_function)


@overload(unsigned, jit_options={"forceinline": True})
def _unsigned(index):  # type: ignore[no-untyped-def]  # Numba compares this signature with the lambda's
    return lambda index: uint64(index)


def _word_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), _WORD.as_pointer())


@intrinsic
def load(typing: Any, array: Any, at: Any) -> Any:
    """The eight bytes that start at `array[at]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_word_pointer(context, builder, signature, arguments), align=1)

    return types.int64(array, types.int64), generate


@intrinsic
def store(typing: Any, array: Any, at: Any, word: Any) -> Any:
    """Write eight bytes, starting at `array[at]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _word_pointer(context, builder, signature, arguments), align=1)

    return types.void(array, types.int64, types.int64), generate


@intrinsic
def mix(typing: Any, state: Any, word: Any) -> Any:
    """One round of a hash: the two halves of a 128-bit product, folded together."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(builder.zext(builder.xor(*arguments), wide), wide(0x9E3779B97F4A7C15))
        return builder.xor(builder.trunc(product, _WORD), builder.trunc(builder.lshr(product, wide(64)), _WORD))

    return types.int64(types.int64, types.int64), generate


@intrinsic
def prefetch(typing: Any, array: Any, at: Any) -> Any:
    """Start to fetch `array[at]` into the processor's cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, flag = _word_pointer(context, builder, signature, arguments), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
        builder.call(function, [pointer, flag(0), flag(3), flag(1)])  # to read, to keep, as data

    return types.void(array, types.int64), generate


@intrinsic(prefer_literal=True)
def least(typing: Any, array: Any, at: Any, count: Any) -> Any:
    """The least of a constant number of int32s that start at `array[at]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(32), count.literal_value)
        pointer = builder.bitcast(_word_pointer(context, builder, signature, arguments), vector.as_pointer())
        name = f"llvm.vector.reduce.smin.v{vector.count}i32"
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(vector.element, [vector]), name)
        return builder.call(function, [builder.load(pointer, align=4)])

    return types.int32(array, types.int64, count), generate


@inlined
def low_bytes(count: int) -> int:
    """A mask of a word's first `count` bytes."""
    return _LOW_BYTES[unsigned(min(max(count, 0), 8))]


@inlined
def word_at(text: Any, at: int, end: int) -> int:
    """Up to eight bytes of `text[at:end]`, padded with zeros."""
    if at + 8 <= len(text):
        return load(text, at) & low_bytes(end - at)
    word = 0
    for index in range(at, end):
        word |= text[index] << 8 * (index - at)
    return word


@inlined
def digest(text: Any, begin: int, end: int) -> int:
    """A 64-bit hash of `text[begin:end]`. Held-out splits depend on it, so it never changes."""
    state = mix(end - begin, 0x2545F4914F6CDD1D)
    at = begin
    while at + 8 < end:
        state = mix(state, load(text, at))
        at += 8
    return mix(mix(state, word_at(text, at, end)), 0)
