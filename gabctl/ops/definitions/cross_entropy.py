"""Scoring targets against the output matrix. A negative target is not scored."""

from typing import Any, NamedTuple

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


def _taught_chunk(logits: mx.array, targets: mx.array, teacher: Teacher) -> tuple[mx.array, mx.array]:
    """The summed cross-entropy and KL divergence, and the gradient of their mix at the logits."""
    vocab, scored = logits.shape[1], targets[:, None] >= 0
    taught = project(teacher.states.astype(compute_dtype(teacher.precision)), teacher.weight)[:, :vocab]
    ours, theirs = (side.astype(mx.float32) for side in (logits, taught))
    ours, theirs = (side - mx.logsumexp(side, axis=1, keepdims=True) for side in (ours, theirs))
    chosen = mx.take_along_axis(ours, mx.maximum(targets, 0)[:, None], axis=1)
    kl = (theirs.exp() * (theirs - ours[:, : theirs.shape[1]])).sum(axis=1, keepdims=True)
    wanted = teacher.share * mx.pad(theirs.exp(), [(0, 0), (0, vocab - theirs.shape[1])])
    wanted = wanted + (1 - teacher.share) * (mx.arange(vocab) == targets[:, None])
    return mx.where(scored, mx.concatenate([-chosen, kl], 1), 0).sum(axis=0), mx.where(scored, ours.exp() - wanted, 0)


def _with_gradient(logits: mx.array, loss: mx.array, chunks: list[mx.array]) -> mx.array:
    """The loss as a function of the logits, whose gradient has been worked out already."""

    def backward(inputs: list[mx.array], dloss: mx.array, _: mx.array) -> tuple[mx.array, ...]:
        dlogits = mx.concatenate([chunk * dloss.astype(chunk.dtype) for chunk in inputs[2:]])
        return dlogits, *map(mx.zeros_like, inputs[1:])

    node: Any = mx.custom_function(lambda logits, loss, *chunks: loss)
    node.vjp(backward)
    return node(logits, loss, *map(mx.stop_gradient, chunks))


@operation
def distillation(
    x: mx.array, weight: Weight, targets: mx.array, scale: mx.array, precision: Precision, teacher: Teacher
) -> tuple[mx.array, mx.array, mx.array]:
    """A term like `cross_entropy`, of which the teacher's share is the KL divergence from its predictions.

    The cross-entropy and the divergence follow, on the same scale and only to be reported. Output rows that just one
    of the two models has are padding, to which the teacher gives no probability.
    """
    logits, sums, gradients = project(x.astype(compute_dtype(precision)), weight), mx.zeros(2), list[mx.array]()
    constants = [mx.stop_gradient(array) for array in (logits, teacher.states, targets)]
    for start in range(0, len(x), _TAUGHT_TOKENS):
        chunk = [array[start : start + _TAUGHT_TOKENS] for array in constants]
        # Each chunk waits for the one before, or MLX would work on all of them side by side.
        ours, states, own_targets = mx.depends(chunk, [sums, *gradients[-1:]])
        losses, gradient = _taught_chunk(ours, own_targets, teacher._replace(states=states))
        sums = sums + losses
        gradients.append((gradient * scale).astype(logits.dtype))
    hard, kl = mx.stop_gradient(sums * scale)
    loss = (1 - teacher.share) * hard + teacher.share * kl
    return _with_gradient(logits, loss, gradients), hard, kl
