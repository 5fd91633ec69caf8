"""Causal attention with RoPE, from its input projections to its output."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

import mlx.core as mx

from gabctl.ops.arguments import AttentionWeights, Cache, Continuations, Dropout, Rope, Rows, Sequences
from gabctl.ops.backend import operation
from gabctl.ops.definitions.dropout import drop
from gabctl.ops.definitions.linear import COMPUTE, as_array, project
from gabctl.ops.weights import Precision

_GROWTH = 256  # a cache grows by this many positions, so that a GPU meets few distinct shapes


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
    x = x.astype(COMPUTE[precision])
    qkv = [project(x, weight) for weight in (weights.query, weights.key, weights.value)]
    if weights.qkv_biases:
        qkv = [(part + as_array(bias)).astype(x.dtype) for part, bias in zip(qkv, weights.qkv_biases, strict=True)]
    if isinstance(sequences, Rows):
        mixed = _attend_rows(qkv, weights, sequences, dropout and dropout.at(0))
    else:
        spans = zip(sequences.caches, sequences.counts, accumulate(sequences.counts), strict=True)
        mixed = mx.concatenate(
            [_attend_cached([part[end - n : end] for part in qkv], weights, cache, layer) for cache, n, end in spans]
        )
    out = project(mixed, weights.output)
    if weights.output_bias is not None:
        out = out + as_array(weights.output_bias)
    return residual + drop(out, dropout and dropout.at(1))


def _split_heads(qkv: list[mx.array], weights: AttentionWeights, rows: int, offset: int) -> list[mx.array]:
    """Queries, keys and values as [rows, heads, length, head size], the first two rotated by their position."""
    q, k, v = (part.reshape(rows, part.shape[0] // rows, -1, weights.head_dim) for part in qkv)
    if norms := weights.norms:
        q, k = (
            mx.fast.rms_norm(part, as_array(gain), norms.epsilon).astype(v.dtype)
            for part, gain in ((q, norms.query), (k, norms.key))
        )
    q, k, v = (part.swapaxes(1, 2) for part in (q, k, v))
    return [_rotate(q, weights.rope, offset), _rotate(k, weights.rope, offset), v]


def _rotate(x: mx.array, rope: Rope, offset: int) -> mx.array:
    size = x.shape[-1]
    base, periods = (None, mx.array(rope.periods(size), mx.float32)) if rope.scaling else (rope.theta, None)
    return mx.fast.rope(x, size, traditional=rope.interleaved, base=base, scale=1.0, offset=offset, freqs=periods)


def _scale(weights: AttentionWeights) -> float:
    return weights.scale or weights.head_dim**-0.5


def _join_heads(mixed: mx.array) -> mx.array:
    return mixed.swapaxes(1, 2).flatten(0, 1).flatten(1)


def _attend_rows(qkv: list[mx.array], weights: AttentionWeights, rows: Rows, dropout: Dropout | None) -> mx.array:
    q, k, v = _split_heads(qkv, weights, rows.count, 0)
    scale = _scale(weights)
    if rows.starts is None and dropout is None:
        return _join_heads(mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask="causal"))
    positions = mx.arange(q.shape[2])
    visible = positions[:, None] >= positions
    if rows.starts is not None:
        visible = visible & (positions >= rows.starts[:, None, :, None])
    if dropout is None:
        return _join_heads(mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=visible))
    k, v = (mx.repeat(side, q.shape[1] // side.shape[1], axis=1) for side in (k, v))
    scores = mx.where(visible, (q * scale) @ k.swapaxes(-1, -2), -mx.inf)
    return _join_heads(drop(mx.softmax(scores, axis=-1, precise=True), dropout) @ v)


def _attend_cached(qkv: list[mx.array], weights: AttentionWeights, cache: Cache, layer: int) -> mx.array:
    q, *fresh = _split_heads(qkv, weights, 1, cache.length)
    end = cache.length + q.shape[2]
    if cache.memory is None:
        shape = 1, cache.kv_heads, 0, cache.head_dim
        cache.memory = [[mx.zeros(shape, q.dtype) for _ in fresh] for _ in range(cache.layers)]
    held = cache.memory[layer]
    for side, new in enumerate(fresh):
        if (missing := end - held[side].shape[2]) > 0:
            held[side] = mx.pad(held[side], [(0, 0), (0, 0), (0, missing + -end % _GROWTH), (0, 0)])
        held[side][:, :, cache.length : end] = new
    k, v = (side[:, :, :end] for side in held)
    mask = "causal" if q.shape[2] > 1 else None
    return _join_heads(mx.fast.scaled_dot_product_attention(q, k, v, scale=_scale(weights), mask=mask))


@operation
def copy_cache(cache: Cache, length: int) -> Cache:
    """An independent cache that holds the first `length` tokens of this one."""
    memory = cache.memory and [[mx.array(side) for side in held] for held in cache.memory]
    return replace(cache, length=length, memory=memory)


@operation
def decoder(step: Callable[[mx.array, Continuations], mx.array]) -> Callable[[mx.array, Continuations], mx.array]:
    """Prepare a forward pass that is called again and again with one new token for each sequence."""
    return step
