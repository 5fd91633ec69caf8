"""The two feed-forward layers, forward and backward. A mixture sorts its rows by expert, and back again."""

from typing import Any

import mlx.core as mx
import numpy as np

from gabctl.ops.arguments import Dropout, FeedForwardWeights, Routing, RoutingStats
from gabctl.ops.cpu.feed_forward.activation import Hidden
from gabctl.ops.cpu.feed_forward.router import Router
from gabctl.ops.cpu.matmul.gemm import one_group
from gabctl.ops.cpu.matmul.projection import Output, Projection, operand
from gabctl.ops.cpu.matmul.rows import gather
from gabctl.ops.cpu.matmul.tile import choose_tile
from gabctl.ops.cpu.runtime.autodiff import attach, memory_of, new_output
from gabctl.ops.cpu.runtime.buffers import empty
from gabctl.ops.weights import Precision, Weight, shape_of


def feed_forward(
    x: mx.array,
    weights: FeedForwardWeights,
    *,
    precision: Precision,
    residual: mx.array,
    dropout: Dropout | None = None,
) -> mx.array:
    tokens, dim = x.shape

    def forward(x: np.ndarray, residual: np.ndarray) -> Any:
        y, out = new_output(tokens, dim)
        hidden = Hidden(operand(x, choose_tile(precision, tokens).dtype), weights, one_group(tokens))
        output = Output(hidden.values, weights.down, None, dropout, residual, out)

        def backward(dy: mx.array) -> Any:
            dx, into = new_output(tokens, dim)
            hidden.backward(output.backward(memory_of(dy)), into)
            return dx, dy

        return [y], backward

    return attach(forward, x, residual)[0]


def mixture(
    x: mx.array,
    router: Weight,
    weights: FeedForwardWeights,
    *,
    choices: int,
    precision: Precision,
    residual: mx.array,
    routing: Routing | None = None,
    normalize: bool = True,
) -> tuple[mx.array, RoutingStats | None]:
    tokens, dim = x.shape
    sorted_shape = tokens * choices, dim, choose_tile(precision, tokens * choices, shape_of(router)[0]).dtype

    def forward(x: np.ndarray, residual: np.ndarray) -> Any:
        y, out = new_output(tokens, dim)
        scores = Projection(x, router)
        routes = Router(scores.take(), choices, normalize, routing)
        hidden = Hidden(gather(x, empty(*sorted_shape), routes.row_tokens), weights, routes.offsets)
        down = Projection(hidden.values, weights.down, routes.offsets)
        outputs = down.take()
        routes.combine(outputs, residual, out, weighted=True)

        def backward(cotangent: mx.array, *dstats: mx.array) -> Any:
            dx, into = new_output(tokens, dim)
            dy = memory_of(cotangent)
            scores.backward(routes.backward(dy, outputs, *map(float, dstats[:2])), into)
            dsorted = gather(dy, empty(*sorted_shape), routes.row_tokens, routes.row_shares)
            dx_sorted = hidden.backward(down.backward(dsorted), dx=outputs)  # whose memory is free by now
            routes.combine(dx_sorted, into, into, weighted=False)
            return dx, cotangent

        return [y, *routes.stats], backward

    y, *stats = attach(forward, x, residual)
    return y, RoutingStats(*stats) if stats else None
