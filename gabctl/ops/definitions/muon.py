"""Muon: momentum whose singular values are all brought near 1, for each matrix of a stack on its own."""

from collections.abc import Collection
from dataclasses import dataclass

import mlx.core as mx

from gabctl.ops.arguments import Scalar, Tree
from gabctl.ops.backend import operation
from gabctl.ops.definitions.linear import matmul
from gabctl.ops.definitions.training import cleared
from gabctl.ops.weights import Precision

# Each round maps a singular value x to ax + bx³ + cx⁵, the closest such curve to 1 over what the round before
# leaves, with 2% to spare for rounding. Together they take all of 0.01 to 1 into 0.7 to 1.3.
ROUNDS = (7.2182, -19.547, 13.7314), (3.8846, -3.2637, 0.72), (2.6741, -1.9233, 0.4201)
TINY = 1e-30  # under a trace, so that a matrix without gradients does not move


@dataclass(frozen=True)
class MuonStep:
    """Every matrix's momentum takes in its gradient, and those that are `due` move."""

    due: Collection[str]
    size: float  # the root mean square of a matrix's change, if its momentum has full rank
    decay: float  # what a weight is multiplied by as it moves
    momentum: float
    gradient_scale: Scalar  # as in `AdamWStep`
    precision: Precision


def orthogonalized(x: mx.array, precision: Precision) -> mx.array:
    """Newton–Schulz rounds on the shorter side of each matrix."""
    wide = x.shape[-2] <= x.shape[-1]
    for index, (a, b, c) in enumerate(ROUNDS):
        gram = matmul(x, x, precision, flip_a=not wide, flip_b=wide)
        square = matmul(gram, gram, precision)
        # The trace is the sum of the singular values' fourth powers: a tighter bound than Frobenius's, and free.
        scale = 1.0 if index else (mx.trace(square, axis1=-2, axis2=-1)[..., None, None] + TINY) ** -0.25
        factor = scale * (a * mx.eye(gram.shape[-1]) + b * scale**2 * gram + c * scale**4 * square)
        x = matmul(factor, x, precision) if wide else matmul(x, factor, precision)
    return x


@mx.compile
def _taken_in(momentum: mx.array, gradient: mx.array, scale: mx.array, rate: mx.array) -> mx.array:
    return mx.where(mx.isnan(scale), momentum, rate * momentum + scale * gradient)


@mx.compile
def _moved(weight: mx.array, direction: mx.array, scale: mx.array, decay: mx.array, size: mx.array) -> mx.array:
    return mx.where(mx.isnan(scale), weight, decay * weight - size * direction)


@operation
def muon(weights: Tree, gradients: Tree, momenta: Tree, step: MuonStep) -> tuple[Tree, Tree, Tree]:
    """The weights and momenta after one update, with the gradients back at zero; in the order of the arguments."""
    weights, momenta = dict(weights), dict(momenta)
    scale, rate, decay = map(mx.array, (step.gradient_scale, step.momentum, step.decay))
    for name, weight in weights.items():
        momenta[name] = _taken_in(momenta[name], gradients[name], scale, rate)
        if name in step.due:
            ahead = _taken_in(momenta[name], gradients[name], scale, rate)  # Nesterov's
            size = mx.array(step.size * max(weight.shape[-2:]) ** 0.5)
            weights[name] = _moved(weight, orthogonalized(ahead, step.precision), scale, decay, size)
    return weights, cleared(weights), momenta
