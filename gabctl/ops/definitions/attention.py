"""Causal attention with RoPE, from its input projections to its output."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np

from gabctl.ops.arguments import AttentionWeights, Cache, Continuations, Dropout, Rope, Rows, Sequences
from gabctl.ops.backend import current_device, limit_buffer_cache, operation
from gabctl.ops.definitions.decode_weights import decoding
from gabctl.ops.definitions.dropout import drop
from gabctl.ops.definitions.kv_cache import Layers, Row, Stack, stack_of
from gabctl.ops.definitions.linear import as_array, compute_dtype, project, project_each
from gabctl.ops.weights import Precision

DECODE_TOKENS = 16  # the most that a decode step adds to one sequence
_METAL_HEAD_DIMS = 64, 72, 80, 96, 128, 192, 256


@operation
def attention(
    x: mx.array,
    weights: AttentionWeights,
    sequences: Sequences,
    *,
    layer: int,
    precision: Precision,
    residual: mx.array,
    dropout: Dropout | None = None,
) -> mx.array:
    """`residual` plus attention over x [tokens, dim]. Caches take the new keys and values, but keep their length."""
    x = x.astype(compute_dtype(precision))
    qkv = project_each(x, [weights.query, weights.key, weights.value])
    if weights.qkv_biases:
        qkv = [(part + as_array(bias)).astype(x.dtype) for part, bias in zip(qkv, weights.qkv_biases, strict=True)]
    if isinstance(sequences, Rows):
        mixed = _attend_rows(qkv, weights, sequences, dropout and dropout.at(0))
    elif isinstance(sequences, _Decoding):
        mixed = _attend_stacked(qkv, weights, sequences, layer)
    else:
        mixed = _attend_cached(qkv, weights, sequences, layer)
    out = project(mixed, weights.output)
    if weights.output_bias is not None:
        out = out + as_array(weights.output_bias)
    return residual + drop(out, dropout and dropout.at(1))


def _split_heads(qkv: list[mx.array], weights: AttentionWeights, rows: int, offset: int | mx.array) -> list[mx.array]:
    """Queries, keys and values as [rows, heads, length, head size], the first two rotated by their position."""
    length = len(qkv[0]) // rows
    shape = (rows, length, -1) if length > 1 else (rows, -1, 1)  # one token needs no transposing
    q, k, v = (part.reshape(*shape, weights.head_dim) for part in qkv)
    if norms := weights.norms:
        q, k = (
            mx.fast.rms_norm(part, as_array(gain), norms.epsilon).astype(v.dtype)
            for part, gain in ((q, norms.query), (k, norms.key))
        )
    if length > 1:
        q, k, v = (part.swapaxes(1, 2) for part in (q, k, v))
    return [_rotate(q, weights.rope, offset), _rotate(k, weights.rope, offset), v]


def _rotate(x: mx.array, rope: Rope, offset: int | mx.array) -> mx.array:
    size = x.shape[-1]
    base, periods = (None, mx.array(rope.periods(size), mx.float32)) if rope.scaling else (rope.theta, None)
    return mx.fast.rope(x, size, traditional=rope.interleaved, base=base, scale=1.0, offset=offset, freqs=periods)


def _scale(weights: AttentionWeights) -> float:
    return weights.scale or weights.head_dim**-0.5


def _join_heads(mixed: mx.array) -> mx.array:
    rows, _, length, _ = mixed.shape
    return (mixed.swapaxes(1, 2) if length > 1 else mixed).reshape(rows * length, -1)


def fuses_attention(head_dim: int, length: int, precision: Precision, *, masked: bool) -> bool:
    """Whether this GPU takes attention's gradient without storing its scores. `masked` is more than causal."""
    if not mx.cuda.is_available():
        return not masked and head_dim in _METAL_HEAD_DIMS
    ampere = int(mx.device_info().get("compute_capability_major", 0)) >= 8
    return ampere and precision == "bf16" and length % 128 == 0 and head_dim % 8 == 0 and head_dim <= 128


def _attend_rows(qkv: list[mx.array], weights: AttentionWeights, rows: Rows, dropout: Dropout | None) -> mx.array:
    if rows.shared is None and rows.holes is None:
        q, k, v = _split_heads(qkv, weights, rows.count, 0)
    else:  # RoPE takes an offset for each row, so each token becomes a row while it is rotated
        rotated = _split_heads(qkv, weights, rows.positions.size, rows.positions)
        q, k, v = (part.reshape(rows.count, -1, part.shape[1], weights.head_dim).swapaxes(1, 2) for part in rotated)
    scale, length, masked = _scale(weights), q.shape[2], rows.starts is not None

    def attend(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        if dropout is None:
            return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=rows.visible if masked else "causal")
        k, v = (mx.repeat(side, q.shape[1] // side.shape[1], axis=1) for side in (k, v))
        visible = rows.visible if masked else mx.tri(length, length, 0, mx.bool_)
        scores = mx.where(visible, (q * scale) @ k.swapaxes(-1, -2), -mx.inf)
        return drop(mx.softmax(scores, axis=-1, precise=True), dropout) @ v

    precision: Precision = "f32" if q.dtype == mx.float32 else "bf16"
    fused = dropout is None and fuses_attention(weights.head_dim, length, precision, masked=masked)
    # Otherwise the scores are computed again on the way back, so that only one block's exist at a time.
    return _join_heads((attend if fused else mx.checkpoint(attend))(q, k, v))


def _attend_cached(qkv: list[mx.array], weights: AttentionWeights, sequences: Continuations, layer: int) -> mx.array:
    """Any number of new tokens for each sequence. All writes come before any read, so that they are made in place."""
    queries = []
    for cache, count, last in zip(sequences.caches, sequences.counts, accumulate(sequences.counts), strict=True):
        q, *fresh = _split_heads([part[last - count : last] for part in qkv], weights, 1, cache.length)
        stack, row = cache.memory or Row(Stack([cache], q.dtype), 0)
        stack.reserve(cache.length + count)
        for held, new in zip(stack.layers[layer], fresh, strict=True):
            held[row : row + 1, :, cache.length : cache.length + count] = new
        queries.append(q)
    mixed = []
    for cache, q in zip(sequences.caches, queries, strict=True):
        stack, row = cache.memory
        k, v = (held[row : row + 1, :, : cache.length + q.shape[2]] for held in stack.layers[layer])
        mask = "causal" if q.shape[2] > 1 else None
        mixed.append(_join_heads(mx.fast.scaled_dot_product_attention(q, k, v, scale=_scale(weights), mask=mask)))
    return mx.concatenate(mixed)


@dataclass(frozen=True)
class _Decoding(Continuations):
    """As many new tokens for each row of a stack. The lengths are an array, so that every step is the same graph."""

    layers: Layers
    lengths: mx.array
    positions: mx.array  # of the new tokens, [rows, 1, tokens, 1]
    visible: mx.array


def _attend_stacked(qkv: list[mx.array], weights: AttentionWeights, step: _Decoding, layer: int) -> mx.array:
    q, *fresh = _split_heads(qkv, weights, len(step.lengths), step.lengths)
    k, v = step.layers[layer] = [
        mx.put_along_axis(held, step.positions, new, axis=2)
        for held, new in zip(step.layers[layer], fresh, strict=True)
    ]
    return _join_heads(_attend_masked(q, k, v, _scale(weights), step.visible))


def _attend_masked(q: mx.array, k: mx.array, v: mx.array, scale: float, visible: mx.array) -> mx.array:
    if q.shape[2] > 1 or not mx.cuda.is_available():
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=visible)
    # CUDA has no fused kernel for one query under a mask, and MLX's fallback launches twice as many as this.
    scores = q.reshape(*k.shape[:2], -1, q.shape[-1]) @ k.swapaxes(-1, -2)
    return (mx.softmax(mx.where(visible, scores * scale, -mx.inf), axis=-1, precise=True) @ v).reshape(q.shape)


@operation
def copy_cache(cache: Cache, length: int) -> Cache:
    """An independent cache that holds the first `length` tokens of this one."""
    copied = replace(cache, length=length)
    Stack([copied], compute_dtype(cache.precision))
    return copied


@operation
def decoder(step: Callable[[mx.array, Continuations], mx.array]) -> Callable[[mx.array, Continuations], mx.array]:
    """Prepare a forward pass that is called again and again with one new token for each sequence, or a few."""
    limit_buffer_cache()  # again, if training has lifted the limit
    kept: dict[Any, Any] = {}

    def run(ids: mx.array, lengths: mx.array, layers: Layers) -> tuple[mx.array, Layers]:
        positions = lengths[:, None, None, None] + mx.arange(ids.size // lengths.size)[:, None]
        visible = mx.arange(layers[0][0].shape[2]) <= positions
        with decoding(kept):
            return step(ids, _Decoding((), (), layers, lengths, positions, visible)), layers

    prepared = mx.compile(run) if current_device() == "gpu" else run  # on a CPU it would call a C++ compiler

    def decode(ids: mx.array, sequences: Continuations) -> mx.array:
        stack = stack_of(sequences.caches, compute_dtype(sequences.caches[0].precision))
        spare = [0] * (stack.rows - stack.used)
        lengths, counts = [cache.length for cache in sequences.caches] + spare, [*sequences.counts, *spare]
        width = 1 << (max(counts) - 1).bit_length()  # a power of two, so that few shapes are compiled
        stack.reserve(max(lengths) + width)
        real = np.arange(width) < np.array(counts)[:, None]
        if not real.all():  # what padding writes lies in a spare row, or past a cache's length
            ids = ids[mx.array(real.cumsum() - 1)]
        logits, stack.layers = prepared(ids, mx.array(lengths), stack.layers)
        return logits if real.all() else logits[mx.array(np.flatnonzero(real))]

    return decode
