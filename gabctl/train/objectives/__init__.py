"""What training lowers. A new loss is a module here with an `Objective`, which a method chooses."""

from typing import Any, Protocol

import mlx.core as mx

from gabctl import ops
from gabctl.model import Transformer
from gabctl.train.objectives.next_token import NextToken


class Objective(Protocol):
    """A batch is a named tuple of arrays, of any kind that the objective chooses."""

    def count(self, batch: Any) -> int:
        """What the loss is a mean over, such as scored tokens or pairs."""

    def loss(
        self, model: Transformer, batch: Any, scale: mx.array, seed: mx.array
    ) -> tuple[mx.array, ops.Tree, ops.RoutingStats | None]:
        """The batch's summed loss times `scale`, any named metrics on the same scale, and how a mixture routed.

        It is traced for its gradient, and compiled on a GPU. The uint32 `seed` chooses the dropout.
        """
