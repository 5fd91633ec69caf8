"""Weights in the form that suits a decode step, whose time on a GPU goes to launching kernels and not to arithmetic.

`mx.compile` would repeat a cast or a concatenation of weights in every step. Here each is made once and kept.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from typing import Any

import mlx.core as mx

from gabctl.ops.weights import Quantized, Weight

_kept: ContextVar[dict[Any, Any] | None] = ContextVar("kept", default=None)


@contextmanager
def decoding(kept: dict[Any, Any]) -> Iterator[None]:
    """Build a decode step. `kept` belongs to one model, whose weights must not change."""
    with _kept.set(kept):
        yield


def is_decoding() -> bool:
    return _kept.get() is not None


def once(make: Callable[..., mx.array], dtype: mx.Dtype, *weights: mx.array) -> mx.array:
    """`make(dtype, *weights)`, which only a model's first decode step computes."""
    if (kept := _kept.get()) is None:
        return make(dtype, *weights)
    if (key := (make, dtype, *map(id, weights))) not in kept:
        kept[key] = make(dtype, *weights), weights  # held, so that their ids stay theirs
        mx.eval(kept[key][0])
    return kept[key][0]


def _concatenated(dtype: mx.Dtype, *parts: mx.array) -> mx.array:
    """Frozen parts become views of the whole, which so takes no more memory. Float32 ones may be in training."""
    whole = mx.concatenate([part.astype(dtype) for part in parts])
    for part, end in zip(parts, accumulate(map(len, parts)), strict=True):
        if part.dtype == dtype:
            part[:] = whole[end - len(part) : end]
    mx.eval(parts)
    return whole


def joined(weights: list[Any], dtype: mx.Dtype) -> Weight | None:
    """One matrix with the rows of all these, if this is a decode step in bf16 and they are stored alike."""
    if not is_decoding() or dtype != mx.bfloat16:
        return None
    if all(isinstance(weight, mx.array) and weight.ndim == 2 for weight in weights):
        return once(_concatenated, dtype, *weights)
    if all(isinstance(w, Quantized) and len(w.shape) == 2 and w.bits == weights[0].bits for w in weights):
        sides = zip(*((weight.codes, weight.scales, weight.biases) for weight in weights), strict=True)
        codes, scales, biases = (once(_concatenated, parts[0].dtype, *parts) for parts in sides)
        return Quantized(codes, scales, biases, weights[0].columns)
    return None
