"""The two feed-forward layers, forward and backward. A mixture sorts its rows by expert, and back again."""

from typing import Any

import mlx.core as mx
import numpy as np

from gabctl.ops.arguments import Dropout, FeedForwardWeights, Routing, RoutingStats
from gabctl.ops.cpu.feed_forward.activation import Hidden
from gabctl.ops.cpu.feed_forward.router import Router
from gabctl.ops.cpu.matmul.gemm import one_group
from gabctl.ops.cpu.matmul.matrix import Trained
from gabctl.ops.cpu.matmul.projection import Operand, Output, Projection
from gabctl.ops.cpu.matmul.rows import gather
from gabctl.ops.cpu.matmul.tile import choose_tile
from gabctl.ops.cpu.runtime.autodiff import attach, memory_of, new_output
from gabctl.ops.cpu.runtime.buffers import empty
from gabctl.ops.weights import Precision, Weight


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
        hidden = Hidden(Operand(x, precision), weights, one_group(tokens))
        output = Output(Operand(hidden.values, precision), weights.down, None, dropout, residual, out)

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
    # With frozen experts, as under LoRA, activations are what fills the memory. So their inputs and outputs, which
    # are two thirds of it, are not kept: the backward pass sorts x again, and takes the shares'
    # gradient from the hidden layer.
    frozen = not isinstance(weights.down, Trained)
    observe, observed = routing and routing.observe, []  # the kernels fill those arrays only after `forward`

    def forward(x: np.ndarray, residual: np.ndarray) -> Any:
        y, out = new_output(tokens, dim)
        scores = Projection(Operand(x, "f32"), router)
        routes = Router(scores.take(), choices, normalize, routing)

        def sort(rows: np.ndarray, factors: np.ndarray | None = None) -> Operand:
            sorted_rows = empty(tokens * choices, dim, choose_tile(precision).dtype)
            return Operand(gather(rows, sorted_rows, routes.row_tokens, factors), precision)

        hidden = Hidden(sort(x), weights, routes.offsets)
        down = Projection(Operand(hidden.values, precision), weights.down, routes.offsets)
        outputs: Any = down.take()
        routes.combine(outputs, residual, out, weighted=True)
        if observe:
            observed.append((routes.routes, outputs))
        if frozen:
            outputs = None
            hidden.keep_input(None)

        def backward(cotangent: mx.array, *dstats: mx.array) -> Any:
            dx, into = new_output(tokens, dim)
            dy = memory_of(cotangent)
            dhidden = down.backward(sort(dy, routes.row_shares))
            if frozen:
                hidden.keep_input(sort(x).values)
                dshares = routes.share_gradients(hidden.values, dhidden, is_sorted=True)
            else:
                dshares = routes.share_gradients(outputs, dy, is_sorted=False)
            scores.backward(Operand(routes.backward(dshares, *map(float, dstats[:2])), "f32"), into)
            dsorted = empty(tokens * choices, dim) if frozen else outputs  # whose memory is free by now
            routes.combine(hidden.backward(dhidden, dsorted), into, into, weighted=False)
            return dx, cotangent

        return [y, *routes.stats], backward

    y, *stats = attach(forward, x, residual)
    if observe:
        chosen, outputs = observed.pop()
        observe(chosen.experts, chosen.shares, np.sqrt(np.einsum("ij,ij->i", outputs, outputs))[chosen.sorted_rows])
    return y, RoutingStats(*stats) if stats else None
