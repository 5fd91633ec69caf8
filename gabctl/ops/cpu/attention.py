"""Causal attention with RoPE, its cache, and the recorded decode step."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np

from gabctl import threads
from gabctl.ops.arguments import AttentionWeights, Cache, Continuations, Dropout, Rows, Sequences
from gabctl.ops.cpu.autodiff import attach, checked_ids, fresh, memory, training
from gabctl.ops.cpu.buffers import empty, stride
from gabctl.ops.cpu.heads import attend, attend_once, attend_scratch, rounded, turn
from gabctl.ops.cpu.heads_backward import attend_back, attend_back_scratch
from gabctl.ops.cpu.launch import Program, hold, pieces, program
from gabctl.ops.cpu.packing import packer
from gabctl.ops.cpu.projection import FLOAT32, Output, Projection, operand, operand_type
from gabctl.ops.cpu.rows import dropout_words
from gabctl.ops.cpu.tile import block_product
from gabctl.ops.weights import BF16, Precision, dtype_of, shape_of

_RECORDINGS = 8  # each holds the activations of its step, about 1 MB a sequence for Gab 1B


@cache
def _angles(places: int, size: int, theta: float) -> np.ndarray:
    """[place, 2, size]: what multiplies each channel, and what multiplies its partner."""
    angles = np.repeat(np.arange(places)[:, None] / theta ** (np.arange(0, size, 2) / size), 2, axis=1)
    return np.stack([np.cos(angles), np.sin(angles) * np.resize([-1, 1], size)], axis=1).astype(np.float32)


def _stored(cache: Cache) -> np.ndarray:
    if cache.memory is None:
        shape = cache.layers, 2, cache.kv_heads, cache.capacity, cache.head_dim
        dtype = FLOAT32 if cache.precision == "f32" else BF16
        # Mapped in small pages, so that a short sequence takes only the memory that it fills.
        pages = mmap.mmap(-1, int(np.prod(shape)) * dtype.itemsize, mmap.MAP_PRIVATE)
        cache.memory = np.ndarray(shape, dtype, pages)
    return cache.memory


def _cached_spans(sequences: Continuations) -> list[tuple[int, int, int, int, int]]:
    spans, first = [], 0
    for held, count in zip(sequences.caches, sequences.counts, strict=True):
        spans.append((first, count, held.length, _stored(held).ctypes.data, held.capacity))
        first += count
    return spans


@dataclass(frozen=True)
class _Recorded(Continuations):
    spans: np.ndarray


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
    (tokens, width), size, inner = x.shape, weights.head_dim, shape_of(weights.query)[0]
    heads, dtype = inner // size, operand_type(precision, tokens)
    pair, starts, decoding = 4 // dtype.itemsize, None, False
    if isinstance(sequences, Rows):
        layer, length = 0, tokens // sequences.count
        stored = empty(1, 2 * tokens * inner, dtype)
        step = 2 * length * inner * dtype.itemsize
        spans = np.array(
            [(i * length, length, 0, stored.ctypes.data + i * step, length) for i in range(sequences.count)]
        )
        starts = None if sequences.starts is None else memory(sequences.starts).astype(np.int32, copy=False)
    else:
        stored = np.empty(0, _stored(sequences.caches[0]).dtype)  # only its type is read
        length = max(held.capacity for held in sequences.caches)
        spans = sequences.spans if isinstance(sequences, _Recorded) else np.array(_cached_spans(sequences))
        decoding = tokens == len(spans)
    angles, parts = _angles(1 << (length - 1).bit_length(), size, weights.rope.theta), len(spans) * heads
    dropped = dropout_words(dropout and dropout.at(0))

    def routines() -> tuple[int, ...]:
        packers = (packer(dtype_of(stored), depth_in_rows, pair) for depth_in_rows in (False, True))
        return block_product(pair).address(), *(routine.address() for routine in packers)

    def forward(x: np.ndarray, residual: np.ndarray) -> Any:
        y, out = fresh(tokens, width)
        x = operand(x, dtype)
        inputs = [
            Projection(x, weight, wait=i == 0) for i, weight in enumerate((weights.query, weights.key, weights.value))
        ]
        q, k, v = (projection.take() for projection in inputs)
        queries, mixed = (empty(tokens, inner, FLOAT32 if decoding else dtype) for _ in range(2))
        row, shape = stride(queries), (spans, layer, heads, size)
        splits = 1 if decoding else pieces(4 * threads.count(), len(spans))
        turn(len(spans) * splits, q, k, v, stride(q), queries, row, stored, *shape, angles, splits)
        log_sums = np.empty(tokens * heads, np.float32) if training() else None
        if decoding:
            attend_once(parts, queries, mixed, row, stored, *shape, scratch=4 * rounded(length))
        else:
            attend(
                parts,
                *(*routines(), queries, row, mixed.ctypes.data, *shape, stored.itemsize, starts, log_sums, *dropped),
                scratch=attend_scratch(length, size),
            )
        hold(mixed)
        output = Output(
            operand(mixed, dtype), weights.output, weights.output_bias, dropout and dropout.at(1), residual, out
        )

        def backward(dy: mx.array) -> Any:
            if not isinstance(sequences, Rows):
                raise RuntimeError("attention over a cache has no gradient")
            dx, into = fresh(tokens, width)
            dmixed, gradients = output.backward(memory(dy)), [empty(tokens, inner, dtype) for _ in inputs]
            hold(mixed, stored)
            attend_back(
                parts,
                *(*routines(), queries, row, mixed.ctypes.data, stored.ctypes.data, dmixed, stride(dmixed)),
                *(gradient.ctypes.data for gradient in gradients),
                *(length, heads, size, starts, log_sums, angles, *dropped),
                scratch=attend_back_scratch(length, size),
            )
            for index, (projection, gradient) in enumerate(zip(inputs, gradients, strict=True)):
                projection.backward(gradient, into, add=index > 0)
            return dx, dy

        return [y], backward

    return attach(forward, x, residual)[0]


def copy_cache(cache: Cache, length: int) -> Cache:
    copied = replace(cache, length=length, memory=None)
    _stored(copied)[:, :, :, :length] = _stored(cache)[:, :, :, :length]
    return copied


def decoder(step: Callable[[mx.array, Continuations], mx.array]) -> Callable[[mx.array, Continuations], mx.array]:
    """Record the step's kernels once for each number of sequences, then run them again with no Python in between.

    Only the ids and the spans differ from step to step, and the kernels read both from memory.
    """
    recordings: dict[int, tuple[Program, np.ndarray, np.ndarray, np.ndarray]] = {}

    def decode(ids: mx.array, sequences: Continuations) -> mx.array:
        if ids.size in recordings:
            recorded, inputs, spans, logits = recordings[ids.size] = recordings.pop(ids.size)  # now the newest
            inputs[:], spans[:] = checked_ids(ids, logits.shape[1]), _cached_spans(sequences)
            recorded.run()
        else:
            own_ids, spans = mx.array(np.array(ids, np.int32)), np.array(_cached_spans(sequences))
            with program() as recorded:
                logits = np.asarray(step(own_ids, _Recorded(sequences.caches, sequences.counts, spans)))
            recordings[ids.size] = recorded, np.asarray(own_ids), spans, logits
            if len(recordings) > _RECORDINGS:
                del recordings[next(iter(recordings))]
        return mx.array(logits)

    return decode
