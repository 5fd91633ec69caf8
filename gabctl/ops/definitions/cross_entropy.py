"""Scoring targets against the output matrix. A negative target is not scored."""

import mlx.core as mx

from gabctl.ops.backend import current_device, kernels_run, operation
from gabctl.ops.definitions.linear import compute_dtype, project
from gabctl.ops.weights import Precision, Weight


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
