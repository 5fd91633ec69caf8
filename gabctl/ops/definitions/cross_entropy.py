"""Scoring targets against the output matrix. A negative target is not scored."""

from typing import NamedTuple

import mlx.core as mx

from gabctl.ops.backend import current_device, kernels_run, operation
from gabctl.ops.definitions.linear import compute_dtype, project
from gabctl.ops.weights import Precision, Weight

_TAUGHT_TOKENS = 256  # whose teacher's logits exist at a time


class Teacher(NamedTuple):
    """What gives a frozen model's logits, and its share of the loss."""

    states: mx.array  # [tokens, its own dim]
    weight: Weight
    precision: Precision
    share: float


def scored_only(x: mx.array, targets: mx.array, most: int) -> tuple[mx.array, mx.array]:
    """`most` tokens, among them all that are scored, so that few others get logits. The kernels skip them anyway."""
    if kernels_run() or not 0 < most < len(targets):
        return x, targets
    chosen = mx.stop_gradient(mx.argsort(-targets)[:most])
    return x[chosen], targets[chosen]


@operation
def logprobs(x: mx.array, weight: Weight, targets: mx.array, precision: Precision) -> mx.array:
    """Each target's log-probability, or 0 where it is not scored. An objective may do anything with them."""
    logits = project(x.astype(compute_dtype(precision)), weight)
    if current_device() == "cpu":  # only the GPUs' fused kernel sums bf16 logits in float32
        logits = logits.astype(mx.float32)
    return mx.where(targets >= 0, -mx.fast.cross_entropy(logits, mx.maximum(targets, 0)), 0)


@operation
def cross_entropy(x: mx.array, weight: Weight, targets: mx.array, scale: mx.array, precision: Precision) -> mx.array:
    """`scale` times the summed loss, as a term of the objective that is being minimised.

    Knowing its factor lets the kernels take the gradient while the logits exist. Use `logprobs` for any other purpose.
    """
    return -logprobs(x, weight, targets, precision).sum() * scale


@operation
def distillation(
    x: mx.array, weight: Weight, targets: mx.array, scale: mx.array, precision: Precision, teacher: Teacher
) -> tuple[mx.array, mx.array, mx.array]:
    """A term like `cross_entropy`, of which the teacher's share is the KL divergence from its predictions.

    The cross-entropy and the divergence follow, on the same scale and only to be reported. Output rows that just one
    of the two models has are padding, to which the teacher gives no probability.
    """

    @mx.checkpoint
    def sums(logits: mx.array, states: mx.array, targets: mx.array) -> mx.array:
        theirs = project(states.astype(compute_dtype(teacher.precision)), teacher.weight)[:, : logits.shape[1]]
        ours, theirs = (side.astype(mx.float32) for side in (logits, mx.stop_gradient(theirs)))
        ours, theirs = (side - mx.logsumexp(side, axis=1, keepdims=True) for side in (ours, theirs))
        chosen = mx.take_along_axis(ours, mx.stop_gradient(mx.maximum(targets, 0))[:, None], axis=1)[:, 0]
        kl = (theirs.exp() * (theirs - ours[:, : theirs.shape[1]])).sum(axis=1)
        return mx.where(targets >= 0, mx.stack([-chosen, kl]), 0).sum(axis=1)

    logits, cuts = project(x.astype(compute_dtype(precision)), weight), range(_TAUGHT_TOKENS, len(x), _TAUGHT_TOKENS)
    chunks = zip(*(mx.split(array, list(cuts)) for array in (logits, teacher.states, targets)), strict=True)
    hard, kl = mx.stack([sums(*chunk) for chunk in chunks]).sum(axis=0) * scale
    return (1 - teacher.share) * hard + teacher.share * kl, hard, kl
