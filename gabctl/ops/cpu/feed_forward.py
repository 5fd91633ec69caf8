"""The feed-forward layer, dense or as a mixture."""

from typing import Any

import mlx.core as mx
import numpy as np

from gabctl.ops.arguments import Dropout, FeedForwardWeights, Routing, RoutingStats
from gabctl.ops.cpu.autodiff import attach, fresh, memory
from gabctl.ops.cpu.buffers import empty
from gabctl.ops.cpu.experts import Hidden
from gabctl.ops.cpu.matrix import as_matrix
from gabctl.ops.cpu.products import one_group
from gabctl.ops.cpu.projection import Output, Projection, operand, operand_type
from gabctl.ops.cpu.router import Routes
from gabctl.ops.cpu.rows import combine, gather
from gabctl.ops.weights import Precision, Weight, shape_of


def feed_forward(
    x: mx.array,
    weights: FeedForwardWeights,
    *,
    precision: Precision,
    residual: mx.array,
    dropout: Dropout | None = None,
) -> mx.array:
    tokens, width = x.shape

    def forward(x: np.ndarray, residual: np.ndarray) -> Any:
        y, out = fresh(tokens, width)
        hidden = Hidden(operand(x, operand_type(precision, tokens)), weights, one_group(tokens))
        output = Output(hidden.values, weights.down, None, dropout, residual, out)

        def backward(dy: mx.array) -> Any:
            dx, into = fresh(tokens, width)
            hidden.backward(output.backward(memory(dy)), into)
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
    tokens, width = x.shape
    sorted_shape = tokens * choices, width, operand_type(precision, tokens * choices, shape_of(router)[0])

    def forward(x: np.ndarray, residual: np.ndarray) -> Any:
        y, out = fresh(tokens, width)
        scores = Projection(x, router)
        routes = Routes(scores.take(), choices, routing)
        hidden = Hidden(gather(as_matrix(x), empty(*sorted_shape), routes.slot_tokens), weights, routes.offsets)
        down = Projection(hidden.values, weights.down, routes.offsets)
        outputs = down.take()
        combine(outputs, routes.slots, routes.shares, residual, out)

        def backward(cotangent: mx.array, *dstats: mx.array) -> Any:
            dx, into = fresh(tokens, width)
            dy = memory(cotangent)
            scores.backward(routes.backward(dy, outputs, *map(float, dstats[:2])), into)
            dsorted = gather(as_matrix(dy), empty(*sorted_shape), routes.slot_tokens, routes.slot_shares)
            combine(hidden.backward(down.backward(dsorted), outputs), routes.slots, None, into, into)
            return dx, cotangent

        return [y, *routes.stats], backward

    y, *stats = attach(forward, x, residual)
    return y, RoutingStats(*stats) if stats else None
