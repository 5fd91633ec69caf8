"""The attention layer: its projections, RoPE, the heads and the output, forward and backward."""

from typing import Any

import mlx.core as mx
import numpy as np

from gabctl import threads
from gabctl.ops.arguments import AttentionWeights, Dropout, Rows, Sequences
from gabctl.ops.cpu.attention.backward import Gradients, attend_back, attend_back_scratch
from gabctl.ops.cpu.attention.decode import attend_once
from gabctl.ops.cpu.attention.forward import attend, attend_scratch
from gabctl.ops.cpu.attention.kv_cache import cached_layout, cached_spans, room, temporary_layout
from gabctl.ops.cpu.attention.packed_rows import packed_rows
from gabctl.ops.cpu.attention.products import routines_for
from gabctl.ops.cpu.attention.recording import RecordedContinuations
from gabctl.ops.cpu.attention.rope import rope_table, rotate_and_store
from gabctl.ops.cpu.matmul.projection import Operand, Output, Projection
from gabctl.ops.cpu.matmul.rows import mask_of
from gabctl.ops.cpu.matmul.tile import choose_tile
from gabctl.ops.cpu.norm import Norm
from gabctl.ops.cpu.runtime.autodiff import attach, decoding, memory_of, new_output, training
from gabctl.ops.cpu.runtime.buffers import empty, empty_like
from gabctl.ops.cpu.runtime.kernel import ceil_div
from gabctl.ops.weights import Precision, dtype_of, shape_of


class _Input:
    """The queries, keys or values of all heads before RoPE: a projection, then any bias and any norm."""

    def __init__(self, x: Operand, weights: AttentionWeights, index: int) -> None:
        weight = (weights.query, weights.key, weights.value)[index]
        bias = weights.qkv_biases and weights.qkv_biases[index]
        self.projection, self.norm = Projection(x, weight, bias=bias, wait=index == 0), None
        self.values = self.projection.take()
        if (norms := weights.norms) and index < 2:
            out = empty_like(self.values, np.float32)
            self.norm = Norm(self.values, (norms.query, norms.key)[index], None, norms.epsilon, out)
            self.values = out

    def take(self) -> np.ndarray:
        """As `Projection.take`."""
        return self.__dict__.pop("values")

    def backward(self, gradient: Operand, dx: np.ndarray, *, add: bool) -> None:
        if self.norm:
            self.norm.backward(gradient.values, gradient.values)
        self.projection.backward(gradient, dx, add=add)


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
    (tokens, dim), head_dim, tile = x.shape, weights.head_dim, choose_tile(precision)
    heads, kv_heads = (shape_of(weight)[0] // head_dim for weight in (weights.query, weights.key))
    packed, mask = packed_rows(sequences), mask_of(None)
    if isinstance(sequences, Rows):
        kv = temporary_layout(sequences.count, tokens // sequences.count, kv_heads, head_dim, tile.dtype)
        mask = mask_of(dropout and dropout.at(0))
    else:
        spans = sequences.spans if isinstance(sequences, RecordedContinuations) else cached_spans(sequences)
        kv = cached_layout(sequences.caches[0], spans, layer)
    count, length = len(kv.spans), room(kv.spans)
    rope, scale = rope_table(weights.rope, head_dim, 1 << (length - 1).bit_length()), weights.scale or head_dim**-0.5

    def forward(x: np.ndarray, residual: np.ndarray) -> Any:
        y, out = new_output(tokens, dim)
        operand = Operand(x, precision)
        inputs = [_Input(operand, weights, index) for index in range(3)]
        q, k, v = (side.take() for side in inputs)
        queries, mixed = (empty_like(q, tile.dtype) for _ in range(2))
        splits = 1 if decoding() else ceil_div(4 * threads.count(), count)
        rotate_and_store(count * splits, q=q, k=k, v=v, rope=rope, scale=scale, queries=queries, kv=kv, packed=packed)
        if decoding():
            attend_once(queries, kv, mixed)
        else:
            both_ways: dict[str, Any] = {  # what the forward and the backward kernel both take
                "routines": routines_for(tile, dtype_of(kv.element)), "queries": queries, "kv": kv, "packed": packed,
                "mask": mask, "out": mixed, "log_sums": np.empty(tokens * heads, np.float32) if training() else None,
            }  # fmt: skip
            attend(count * heads, **both_ways, scratch=attend_scratch(length, head_dim))
        last = Operand(mixed, precision)
        output = Output(last, weights.output, weights.output_bias, dropout and dropout.at(1), residual, out)

        def backward(dy: mx.array) -> Any:
            if not isinstance(sequences, Rows):
                raise RuntimeError("attention over a cache has no gradient")
            dx, into = new_output(tokens, dim)
            gradients = Gradients(*(empty(tokens, n * head_dim, tile.dtype) for n in (heads, kv_heads, kv_heads)))
            attend_back(
                count * kv_heads, **both_ways, dout=output.backward(memory_of(dy)), rope=rope, scale=scale,
                gradients=gradients, scratch=attend_back_scratch(length, head_dim),
            )  # fmt: skip
            for index, (side, gradient) in enumerate(zip(inputs, gradients, strict=True)):
                side.backward(Operand(gradient, precision), into, add=index > 0)
            return dx, dy

        return [y], backward

    return attach(forward, x, residual)[0]
