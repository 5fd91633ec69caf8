"""Causal attention with RoPE, from its input projections to its output."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

import mlx.core as mx

from gabctl.ops.arguments import AttentionWeights, Cache, Continuations, Dropout, Rows, Sequences
from gabctl.ops.backend import operation
from gabctl.ops.definitions.dropout import drop
from gabctl.ops.definitions.linear import COMPUTE, as_array, project
from gabctl.ops.weights import Precision

_GROWTH = 256  # a cache grows by this many places, so that a GPU meets few distinct shapes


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
    """`residual` plus attention over x [tokens, width]. Caches take the new keys and values, but keep their length."""
    x = x.astype(COMPUTE[precision])
    qkv = [project(x, weight) for weight in (weights.query, weights.key, weights.value)]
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
    """Queries, keys and values as [rows, heads, length, head size], the first two turned by their position."""
    q, k, v = (part.reshape(rows, part.shape[0] // rows, weights.heads, -1).swapaxes(1, 2) for part in qkv)
    turned = [
        mx.fast.rope(part, part.shape[-1], traditional=True, base=weights.rope_theta, scale=1.0, offset=offset)
        for part in (q, k)
    ]
    return [*turned, v]


def _join_heads(mixed: mx.array) -> mx.array:
    return mixed.swapaxes(1, 2).flatten(0, 1).flatten(1)


def _attend_rows(qkv: list[mx.array], weights: AttentionWeights, rows: Rows, dropout: Dropout | None) -> mx.array:
    q, k, v = _split_heads(qkv, weights, rows.count, 0)
    scale = q.shape[-1] ** -0.5
    if rows.starts is None and dropout is None:
        return _join_heads(mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask="causal"))
    places = mx.arange(q.shape[2])
    visible = places[:, None] >= places
    if rows.starts is not None:
        visible = visible & (places >= rows.starts[:, None, :, None])
    if dropout is None:
        return _join_heads(mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=visible))
    scores = mx.where(visible, (q * scale) @ k.swapaxes(-1, -2), -mx.inf)
    return _join_heads(drop(mx.softmax(scores, axis=-1, precise=True), dropout) @ v)


def _attend_cached(qkv: list[mx.array], weights: AttentionWeights, cache: Cache, layer: int) -> mx.array:
    q, *fresh = _split_heads(qkv, weights, 1, cache.length)
    end = cache.length + q.shape[2]
    if cache.memory is None:
        shape = 1, cache.heads, 0, cache.head_dim
        cache.memory = [[mx.zeros(shape, q.dtype) for _ in fresh] for _ in range(cache.layers)]
    held = cache.memory[layer]
    for side, new in enumerate(fresh):
        if (missing := end - held[side].shape[2]) > 0:
            held[side] = mx.pad(held[side], [(0, 0), (0, 0), (0, missing + -end % _GROWTH), (0, 0)])
        held[side][:, :, cache.length : end] = new
    k, v = (side[:, :, :end] for side in held)
    mask = "causal" if q.shape[2] > 1 else None
    return _join_heads(mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask=mask))


@operation
def copy_cache(cache: Cache, length: int) -> Cache:
    """An independent cache that holds the first `length` tokens of this one."""
    memory = cache.memory and [[mx.array(side) for side in held] for held in cache.memory]
    return replace(cache, length=length, memory=memory)


@operation
def decoder(step: Callable[[mx.array, Continuations], mx.array]) -> Callable[[mx.array, Continuations], mx.array]:
    """Prepare a forward pass that is called again and again with one new token for each sequence."""
    return step
