"""The feed-forward layer: one expert for every token, or a mixture with a router."""

from typing import Any, NamedTuple

import mlx.core as mx
from mlx import nn

from gabctl.ops.arguments import Dropout, FeedForwardWeights, Routing, RoutingStats, expert_capacity
from gabctl.ops.backend import operation
from gabctl.ops.definitions.decode_weights import is_decoding
from gabctl.ops.definitions.dropout import drop
from gabctl.ops.definitions.linear import as_array, compute_dtype, project, project_each
from gabctl.ops.weights import Precision, Weight, shape_of, view

_SORT_FROM = 64  # with fewer assignments than this, sorting them by expert costs more than it saves
_SORT_DECODING_FROM = 4  # assignments to each expert. A decode step has no gradient, for which sorting saves memory
_PAD_UP_TO = 2.0  # the largest capacity factor at which padding each expert's rows beats sorting them


@mx.checkpoint  # computing it again on the way back is quicker than storing every intermediate value
def _activation(up: mx.array, bias: mx.array | None, gate: mx.array | None = None) -> mx.array:
    if bias is not None:  # added in float32, because its gradient is a sum that would stall in bf16
        up = (up + bias[..., None, :]).astype(up.dtype)
    return nn.gelu(up) if gate is None else up * nn.silu(gate)  # MLX's GELU is the erf one


def _expert(x: mx.array, weights: FeedForwardWeights, experts: mx.array | None, in_order: bool) -> mx.array:
    bias = None if weights.bias is None else as_array(weights.bias)[... if experts is None else experts]
    up, *gate = project_each(x, [weights.up] if weights.gate is None else [weights.up, weights.gate], experts, in_order)
    return project(_activation(up, bias, *gate), weights.down, experts, in_order)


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
    return residual + drop(_expert(x.astype(compute_dtype(precision)), weights, None, False), dropout)


class _Routes(NamedTuple):
    """Every array is `[choices, tokens]`, with each token's likeliest expert first."""

    experts: mx.array
    shares: mx.array  # what the expert's output is multiplied by
    stats: RoutingStats | None = None
    ranks: mx.array | None = None  # under a capacity: its row among the expert's, or -1 if it is dropped


def _route(x: mx.array, router: Weight, choices: int, normalize: bool, routing: Routing | None) -> _Routes:
    logits = project(x, router)
    experts = mx.stop_gradient(mx.argsort(-logits, axis=-1)[:, :choices])
    if normalize:
        shares = mx.softmax(mx.take_along_axis(logits, experts, axis=-1), axis=-1)
    else:
        shares = mx.take_along_axis(mx.softmax(logits, axis=-1), experts, axis=-1)
    experts, shares = experts.T, shares.T
    if routing is None:
        return _Routes(experts, shares)

    tokens, count = logits.shape
    real = mx.ones(tokens, mx.bool_) if routing.real is None else routing.real
    total = mx.maximum(real.sum(), 1)
    # First choices go in before second ones, so a full expert drops the weaker assignments.
    assigned = ((experts == mx.arange(count)[:, None, None]) & real).reshape(count, -1).astype(mx.int32)
    running = mx.cumsum(assigned, axis=-1)
    load = running[:, -1] / (choices * total)
    balance = count * (load * (mx.softmax(logits, axis=-1) * real[:, None]).sum(axis=0)).sum() / total
    z = (mx.logsumexp(logits, axis=-1).square() * real).sum() / total
    stats = RoutingStats(balance, z, load)
    if not routing.capacity_factor:
        return _Routes(experts, shares * real, stats)
    ranks = mx.take_along_axis(running, experts.reshape(1, -1), axis=0).reshape(experts.shape) - 1
    kept = real & (ranks < expert_capacity(routing.capacity_factor, choices * total.astype(mx.int64), count))
    return _Routes(experts, shares * kept, stats, mx.where(kept, ranks, -1))


def _gather(x: mx.array, rows: mx.array) -> mx.array:
    """`x[rows]`. A GPU moves one element a thread, so the elements are made as wide as they can be."""
    return x[rows] if x.shape[-1] * x.itemsize % 8 else x.view(mx.uint64)[rows].view(x.dtype)


def _take(x: mx.array, rows: mx.array, takers: mx.array, *, padded: bool) -> mx.array:
    """`x[rows]`, where column i of `takers` lists the results that row i goes to, perhaps `padded` with -1.

    Knowing them makes the gradient a gather too. MLX's own is a scatter, slow and different on every run.
    """

    take: Any = mx.custom_function(lambda x, rows, takers: _gather(x, rows))

    @take.vjp
    def _(primals: tuple[mx.array, ...], cotangent: mx.array, _: mx.array) -> tuple[mx.array, ...]:
        _, rows, takers = primals
        parts = list(_gather(cotangent, takers))
        if padded:
            parts = [mx.where(taker[:, None] >= 0, part, 0) for taker, part in zip(takers, parts, strict=True)]
        return sum(parts[1:], parts[0]), mx.zeros_like(rows), mx.zeros_like(takers)

    return take(x, mx.stop_gradient(rows), mx.stop_gradient(takers))


def _run_padded(x: mx.array, weights: FeedForwardWeights, routes: _Routes, count: int, capacity: int) -> mx.array:
    """Give every expert `capacity` rows, so that all of them are one ordinary batched product."""
    assert routes.ranks is not None
    slots = mx.stop_gradient(mx.where(routes.ranks >= 0, routes.experts.astype(mx.int32) * capacity + routes.ranks, -1))
    filled_by = mx.full(count * capacity + 1, -1)  # the last entry takes what is dropped
    filled_by[slots.flatten()] = mx.arange(slots.size)
    filled_by = filled_by[:-1]
    rows = _take(x, filled_by % len(x), slots, padded=True).reshape(count, capacity, -1)
    return _take(_expert(rows, weights, None, False).flatten(0, 1), slots.flatten(), filled_by[None], padded=True)


def _run_sorted(x: mx.array, weights: FeedForwardWeights, experts: mx.array) -> mx.array:
    order = mx.stop_gradient(mx.argsort(experts.flatten()).astype(mx.int32))
    slots = mx.zeros_like(order)
    slots[order] = mx.arange(order.size)
    rows = _take(x, order % len(x), slots.reshape(experts.shape), padded=False)
    outputs = _expert(rows[:, None], weights, experts.flatten()[order], True).squeeze(1)
    return _take(outputs, slots, order[None], padded=False)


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
    routes, count = _route(x, router, choices, normalize, routing), shape_of(router)[0]
    x = x.astype(compute_dtype(precision))
    if routing and 0 < routing.capacity_factor <= _PAD_UP_TO:
        capacity = expert_capacity(routing.capacity_factor, routes.experts.size, count)
        outputs = _run_padded(x, weights, routes, count, capacity + -capacity % 8)
    elif routes.experts.size >= max(_SORT_FROM, is_decoding() * _SORT_DECODING_FROM * count):
        outputs = _run_sorted(x, weights, routes.experts)
    else:
        outputs = _expert(x[:, None], weights, routes.experts, False)
    outputs = outputs.reshape(choices, *x.shape)
    if routing and routing.observe:
        norms = mx.linalg.norm(outputs.astype(mx.float32), axis=-1)
        routing.observe(view(routes.experts.T), view(routes.shares.T), view(norms.T))
    shares = routes.shares[..., None]
    if is_decoding():  # written out, the sum fuses into one kernel
        terms = zip(mx.split(outputs, choices), mx.split(shares, choices), strict=True)
        return sum((output * share for output, share in terms), residual[None]).squeeze(0), routes.stats
    return residual + (outputs * shares).sum(axis=0), routes.stats
