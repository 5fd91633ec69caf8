"""Cross-entropy against the output matrix."""

import mlx.core as mx

from gabctl.ops.backend import operation
from gabctl.ops.definitions.linear import linear
from gabctl.ops.weights import Precision, Weight


@operation
def cross_entropy(
    x: mx.array, weight: Weight, targets: mx.array, scale: mx.array, precision: Precision
) -> tuple[mx.array, mx.array]:
    """`scale` times the summed loss, and each token's loss without a gradient. A negative target is not scored.

    The first result must enter an objective as it is: any factor on it belongs in `scale`.
    """
    logits = linear(x, weight, precision)
    chosen = mx.take_along_axis(logits, mx.maximum(targets, 0)[:, None], axis=-1)[:, 0]
    losses = mx.where(targets >= 0, mx.logsumexp(logits, axis=-1) - chosen, 0)
    return losses.sum() * scale, mx.stop_gradient(losses)
