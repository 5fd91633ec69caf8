"""Placing weights, looking up their rows and multiplying by them."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from math import prod

import mlx.core as mx
import numpy as np

from gabctl.ops.backend import current_device, operation
from gabctl.ops.definitions.decode_weights import joined, once
from gabctl.ops.weights import GROUP, Adapted, Precision, Quantized, Stored, Weight, shape_of, to_mlx

_TF32 = "MLX_ENABLE_TF32"


def compute_dtype(precision: Precision) -> mx.Dtype:
    """The type that products take, with an NVIDIA card set up for it.

    TF32 rounds float32 products to 10 bits, so float32 work switches it off. bf16 work needs it on, because MLX takes
    it as leave to use tensor cores for the experts at all. MLX reads the switch as it evaluates a graph.
    """
    if _TF32 not in os.environ:
        mx.config.update(_TF32, int(precision == "bf16"))
    return mx.bfloat16 if precision == "bf16" else mx.float32


def as_array(weight: Weight) -> mx.array:
    if not isinstance(weight, mx.array):
        raise TypeError(f"a {type(weight).__name__} cannot be used here until `place` has made it an array")
    return weight


@operation
def place(weight: Stored) -> Weight:
    """A stored weight in a form that only the operations take. A GPU gets a copy; a CPU reads it where it lies."""

    def gathered(arrays: list[np.ndarray]) -> mx.array:
        array = to_mlx(np.stack(arrays) if isinstance(weight, tuple) else arrays[0])
        if array.dtype == mx.float16:  # now, or every step would convert it
            array = array.astype(mx.bfloat16)
        mx.eval(array)
        return array

    parts = weight if isinstance(weight, tuple) else (weight,)
    if isinstance(parts[0], Quantized):
        names = "codes", "scales", "biases"
        codes, scales, biases = (gathered([getattr(part, name) for part in parts]) for name in names)
        return Quantized(codes, scales, biases, parts[0].columns)
    return gathered([np.asarray(part) for part in parts])


@operation
def embed(table: Weight, ids: mx.array) -> mx.array:
    """The table's rows, in float32. The caller keeps `ids` in range."""
    if isinstance(table, Adapted):
        return embed(table.base, ids) + embed(table.expand, ids) @ as_array(table.reduce)
    if isinstance(table, Quantized):
        scales, biases = (side[ids].astype(mx.float32) for side in (table.scales, table.biases))
        return mx.dequantize(table.codes[ids], scales, biases, GROUP, table.bits)[:, : table.columns]
    return as_array(table)[ids].astype(mx.float32)


@lru_cache(256)
def _row_numbers(rows: tuple[int, ...], shape: tuple[int, ...]) -> mx.array:
    """Which row of x each product takes. Left to MLX, this would be worked out on the device in every step."""
    return mx.array(np.broadcast_to(np.arange(prod(rows), dtype=np.uint32).reshape(rows), shape).copy())


def _transposed(dtype: mx.Dtype, matrix: mx.array) -> mx.array:
    return matrix.astype(dtype).swapaxes(-1, -2)


def project(x: mx.array, weight: Weight, experts: mx.array | None = None, in_order: bool = False) -> mx.array:
    """`x @ weight.T` in x's precision. With `experts`, x is [..., 1, in] and each row has its own.

    Without them, stacked weights take a stack of inputs, `[experts, rows, in]`.
    """
    if isinstance(weight, Adapted):
        return _with_adapter(x, project(x, weight.reduce, experts, in_order), weight, experts, in_order)
    rows = None if experts is None or in_order else _row_numbers(x.shape[:-2], experts.shape)
    if isinstance(weight, Quantized):
        if padding := -weight.columns % GROUP:
            x = mx.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)])
        weight = replace(weight, scales=weight.scales.astype(x.dtype), biases=weight.biases.astype(x.dtype))
        stored = weight.codes, weight.scales, weight.biases
        if experts is None:
            return mx.quantized_matmul(x, *stored, group_size=GROUP, bits=weight.bits)
        return mx.gather_qmm(x, *stored, rows, experts, group_size=GROUP, bits=weight.bits, sorted_indices=in_order)
    matrix = once(_transposed, x.dtype, as_array(weight))
    if experts is None:
        return x @ matrix
    kind = x.dtype if current_device() == "gpu" else mx.float32  # MLX's CPU gather_mm takes nothing else
    product = mx.gather_mm(x.astype(kind), matrix.astype(kind), rows, experts, sorted_indices=in_order)
    return product.astype(x.dtype)


def _with_adapter(x: mx.array, low: mx.array, weight: Adapted, experts: mx.array | None, in_order: bool) -> mx.array:
    """`low` is x times the adapter's first factor."""
    base = project(x, weight.base, experts, in_order)
    if experts is None:
        return mx.addmm(base, low, once(_transposed, x.dtype, as_array(weight.expand)))
    return base + project(low, weight.expand, experts, in_order)


def _stacked_rows(dtype: mx.Dtype, *matrices: mx.array) -> mx.array:
    return mx.concatenate(list(matrices), axis=-2).astype(dtype)


def _columns_of(whole: mx.array, weights: Sequence[Weight]) -> list[mx.array]:
    return list(mx.split(whole, list(accumulate(shape_of(weight)[-2] for weight in weights[:-1])), axis=-1))


def project_each(
    x: mx.array, weights: list[Weight], experts: mx.array | None = None, in_order: bool = False
) -> list[mx.array]:
    """`project` for each of several weights, in one product where they can be joined."""
    adapted = [weight for weight in weights if isinstance(weight, Adapted)]
    if len(adapted) == len(weights) > 1:
        firsts = [as_array(weight.reduce) for weight in adapted]
        lows = _columns_of(project(x, once(_stacked_rows, x.dtype, *firsts), experts, in_order), firsts)
        if experts is not None:  # before MLX 0.33, CUDA's `gather_mm` misreads rows that have gaps between them
            lows = [mx.contiguous(low) for low in lows]
        return [_with_adapter(x, low, weight, experts, in_order) for low, weight in zip(lows, adapted, strict=True)]
    if len(weights) > 1 and (whole := joined(weights, x.dtype)) is not None:
        return _columns_of(project(x, whole), weights)
    return [project(x, weight, experts, in_order) for weight in weights]


@operation
def linear(x: mx.array, weight: Weight, precision: Precision) -> mx.array:
    """`x @ weight.T`, multiplied in `precision` and returned in float32."""
    return project(x.astype(compute_dtype(precision)), weight).astype(mx.float32)


@operation
def matmul(a: mx.array, b: mx.array, precision: Precision, *, flip_a: bool = False, flip_b: bool = False) -> mx.array:
    """`a @ b` for stacks of float32 matrices, either of them transposed first. It has no gradient."""
    a, b = (m.swapaxes(-1, -2) if flip else m for m, flip in ((a, flip_a), (b, flip_b)))
    return mx.stop_gradient(a.astype(compute_dtype(precision)) @ b.astype(compute_dtype(precision))).astype(mx.float32)
