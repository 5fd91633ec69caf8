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
from gabctl.ops.cpu.attention.products import padded, routines_for
from gabctl.ops.cpu.attention.recording import RecordedContinuations
from gabctl.ops.cpu.attention.rope import rope_table, rotate_and_store
from gabctl.ops.cpu.matmul.projection import Output, Projection, operand
from gabctl.ops.cpu.matmul.rows import mask_of
from gabctl.ops.cpu.matmul.tile import choose_tile
from gabctl.ops.cpu.runtime.autodiff import attach, memory_of, new_output, training
from gabctl.ops.cpu.runtime.buffers import empty, empty_like
from gabctl.ops.cpu.runtime.kernel import ceil_div
from gabctl.ops.weights import Precision, dtype_of, shape_of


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
    (tokens, dim), head_dim, starts = x.shape, weights.head_dim, None
    tile, heads = choose_tile(precision, tokens), shape_of(weights.query)[0] // head_dim
    if isinstance(sequences, Rows):
        kv = temporary_layout(sequences.count, tokens // sequences.count, heads, head_dim, tile.dtype)
        starts = None if sequences.starts is None else memory_of(sequences.starts).astype(np.int32, copy=False)
    else:
        spans = sequences.spans if isinstance(sequences, RecordedContinuations) else cached_spans(sequences)
        kv = cached_layout(sequences.caches[0], spans, layer)
    count, length = len(kv.spans), room(kv.spans)
    decoding = not isinstance(sequences, Rows) and tokens == count
    rope, scale = rope_table(weights.rope, head_dim, 1 << (length - 1).bit_length()), head_dim**-0.5

    def forward(x: np.ndarray, residual: np.ndarray) -> Any:
        y, out = new_output(tokens, dim)
        x = operand(x, tile.dtype)
        inputs = [Projection(x, w, wait=i == 0) for i, w in enumerate((weights.query, weights.key, weights.value))]
        q, k, v = (projection.take() for projection in inputs)
        queries, mixed = (empty_like(q, np.float32 if decoding else tile.dtype) for _ in range(2))
        splits = 1 if decoding else ceil_div(4 * threads.count(), count)
        rotate_and_store(count * splits, q=q, k=k, v=v, rope=rope, scale=scale, queries=queries, kv=kv)
        shared: dict[str, Any] = {"queries": queries, "kv": kv, "out": mixed}
        if decoding:
            attend_once(count * heads, **shared, scratch=4 * padded(length))
        else:
            shared["routines"], shared["starts"] = routines_for(tile, dtype_of(kv.element)), starts
            shared["mask"] = mask_of(dropout and dropout.at(0))
            shared["log_sums"] = np.empty(tokens * heads, np.float32) if training() else None
            attend(count * heads, **shared, scratch=attend_scratch(length, head_dim))
        last = operand(mixed, tile.dtype)
        output = Output(last, weights.output, weights.output_bias, dropout and dropout.at(1), residual, out)

        def backward(dy: mx.array) -> Any:
            if not isinstance(sequences, Rows):
                raise RuntimeError("attention over a cache has no gradient")
            dx, into = new_output(tokens, dim)
            gradients = Gradients(*(empty(tokens, projection.matrix.rows, tile.dtype) for projection in inputs))
            dout, scratch = output.backward(memory_of(dy)), attend_back_scratch(length, head_dim)
            attend_back(
                count * heads, **shared, dout=dout, rope=rope, scale=scale, gradients=gradients, scratch=scratch
            )
            for index, (projection, gradient) in enumerate(zip(inputs, gradients, strict=True)):
                projection.backward(gradient, into, add=index > 0)
            return dx, dy

        return [y], backward

    return attach(forward, x, residual)[0]
