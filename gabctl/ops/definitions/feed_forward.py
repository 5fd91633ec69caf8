"""The feed-forward layer: one expert for every token, or a mixture with a router."""

from typing import NamedTuple

import mlx.core as mx
from mlx import nn

from gabctl.ops.arguments import Dropout, FeedForwardWeights, Routing, RoutingStats, expert_capacity
from gabctl.ops.backend import operation
from gabctl.ops.definitions.dropout import drop
from gabctl.ops.definitions.linear import COMPUTE, as_array, project
from gabctl.ops.weights import Precision, Weight

_SORT_FROM = 64  # with fewer assignments than this, sorting them by expert costs more than it saves


def _expert(x: mx.array, weights: FeedForwardWeights, experts: mx.array | None, in_order: bool) -> mx.array:
    hidden = project(x, weights.up, experts, in_order)
    if weights.bias is not None:
        bias = as_array(weights.bias)  # added in float32, because its gradient is a sum that would stall in bf16
        hidden = (hidden + (bias if experts is None else bias[experts][:, None])).astype(x.dtype)
    # MLX's GELU is the erf one. Both activations are fused, even in a pass that is not compiled.
    gate = None if weights.gate is None else project(x, weights.gate, experts, in_order)
    hidden = nn.gelu(hidden) if gate is None else hidden * nn.silu(gate)
    return project(hidden, weights.down, experts, in_order)


@operation
def feed_forward(
    x: mx.array,
    weights: FeedForwardWeights,
    *,
    precision: Precision,
    residual: mx.array,
    dropout: Dropout | None = None,
) -> mx.array:
    """`residual` plus one expert's output for x [tokens, dim]."""
    return residual + drop(_expert(x.astype(COMPUTE[precision]), weights, None, False), dropout)


class _Routes(NamedTuple):
    experts: mx.array  # [tokens, choices], the likeliest first
    shares: mx.array  # [tokens, choices]: what each expert's output is multiplied by
    stats: RoutingStats | None


def _route(x: mx.array, router: Weight, choices: int, normalize: bool, routing: Routing | None) -> _Routes:
    logits = project(x, router)
    experts = mx.stop_gradient(mx.argsort(-logits, axis=-1)[:, :choices])
    if normalize:
        shares = mx.softmax(mx.take_along_axis(logits, experts, axis=-1), axis=-1)
    else:
        shares = mx.take_along_axis(mx.softmax(logits, axis=-1), experts, axis=-1)
    if routing is None:
        return _Routes(experts, shares, None)

    tokens, count = logits.shape
    real = (mx.ones(tokens) if routing.real is None else routing.real.astype(mx.float32))[:, None]
    total = mx.maximum(real.sum(), 1)
    # First choices go in before second ones, so a full expert drops the weaker assignments.
    assigned = ((experts.T[..., None] == mx.arange(count)) * real).reshape(-1, count)
    kept = real
    if routing.capacity_factor:
        rank = (mx.cumsum(assigned, axis=0) * assigned).sum(axis=-1).reshape(choices, tokens).T
        kept = real * (rank <= expert_capacity(routing.capacity_factor, choices * total.astype(mx.int64), count))
    load = assigned.sum(axis=0) / (choices * total)
    balance = count * (load * (mx.softmax(logits, axis=-1) * real).sum(axis=0)).sum() / total
    z = (mx.logsumexp(logits, axis=-1, keepdims=True).square() * real).sum() / total
    return _Routes(experts, shares * kept, RoutingStats(balance, z, load))


@operation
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
    """`residual` plus each token's likeliest experts. Only with `routing` are tokens dropped and losses measured.

    An expert's output is weighted by its probability among the chosen ones or, without `normalize`, among all.
    """
    routes = _route(x, router, choices, normalize, routing)
    x, experts = x.astype(COMPUTE[precision])[:, None], routes.experts.flatten()
    if experts.size < _SORT_FROM:
        outputs = _expert(mx.repeat(x, choices, axis=0), weights, experts, False)
    else:
        order = mx.stop_gradient(mx.argsort(experts))
        outputs = _expert(x[order // choices], weights, experts[order], True)[mx.stop_gradient(mx.argsort(order))]
    mixed = (outputs.reshape(*routes.shares.shape, -1) * routes.shares[..., None]).sum(axis=1)
    return residual + mixed, routes.stats
