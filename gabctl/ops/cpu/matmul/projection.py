"""Multiplying rows by a weight of any form, forward and backward. Every layer's products go through here."""

from typing import Any

import numpy as np

from gabctl.ops.arguments import Dropout
from gabctl.ops.cpu.matmul.gemm import add_outer, multiply, one_group
from gabctl.ops.cpu.matmul.gemv import multiply_few
from gabctl.ops.cpu.matmul.matrix import Trained, as_matrix, as_vector
from gabctl.ops.cpu.matmul.rows import add_rows, finish, gather
from gabctl.ops.cpu.matmul.tile import FEW_ROWS
from gabctl.ops.cpu.runtime.autodiff import decoding
from gabctl.ops.cpu.runtime.buffers import empty, empty_like
from gabctl.ops.weights import Adapted


def operand(x: np.ndarray, dtype: np.dtype, dropout: Dropout | None = None) -> np.ndarray:
    """x in the type that a tile multiplies, after any dropout."""
    return x if x.dtype == dtype and not dropout else gather(x, empty_like(x, dtype), dropout=dropout)


class Projection:
    """`out = addend + x @ weight.T + bias`, for an `operand` x whose rows `offsets` cuts into a group per expert."""

    def __init__(
        self,
        x: np.ndarray,
        weight: Any,
        offsets: np.ndarray | None = None,
        *,
        out: np.ndarray | None = None,
        addend: np.ndarray | None = None,
        bias: Any = None,
        wait: bool = True,
    ) -> None:
        self.x, self.bias = x, bias
        self.offsets = one_group(len(x)) if offsets is None else offsets
        self.weight = weight.base if isinstance(weight, Adapted) else weight
        self.matrix = as_matrix(self.weight)
        if x.shape[1] != self.matrix.columns:
            raise ValueError(f"rows of {x.shape[1]} values cannot be multiplied by a {self.matrix.shape} weight")
        self._out = out = empty(len(x), self.matrix.rows) if out is None else out
        few = decoding() or (x.dtype == np.float32 and len(x) <= FEW_ROWS * (len(self.offsets) - 1))
        (multiply_few if few else multiply)(x, self.matrix.T, self.offsets, out, addend, wait)
        self.adapter = None
        if isinstance(weight, Adapted):
            reduce = Projection(x, weight.reduce, offsets)
            expand = Projection(operand(reduce.take(), x.dtype), weight.expand, offsets, out=out, addend=out)
            expand.take()
            self.adapter = reduce, expand
        if bias is not None:
            finish(out, bias=as_vector(bias))

    def take(self) -> np.ndarray:
        """The result, once: the backward pass does not need it, so it is not kept."""
        return self.__dict__.pop("_out")

    def replace_input(self, x: np.ndarray) -> None:
        """So that a caller who can make x again need not keep it until the backward pass."""
        self.x = x
        if self.adapter:
            self.adapter[0].x = x

    def backward(self, dy: np.ndarray, dx: np.ndarray | None = None, *, add: bool = False) -> np.ndarray:
        """Add to the weight's gradient unless it is frozen, and put x's gradient in `dx`, or add it there."""
        dx = empty_like(self.x, np.float32) if dx is None else dx
        multiply(dy, self.matrix, self.offsets, dx, dx if add else None)
        if isinstance(self.weight, Trained):
            add_outer(dy, self.x, self.offsets, self.weight.gradient)
        if isinstance(self.bias, Trained):
            add_rows(dy, self.offsets, self.bias.gradient)
        if self.adapter:
            reduce, expand = self.adapter
            reduce.backward(operand(expand.backward(dy), dy.dtype), dx, add=True)
        return dx


class Output:
    """A layer's last step: `out = residual + dropout(x @ weight.T + bias)`."""

    def __init__(
        self, x: np.ndarray, weight: Any, bias: Any, dropout: Dropout | None, residual: np.ndarray, out: np.ndarray
    ) -> None:
        self.dropout = dropout
        self.projection = Projection(x, weight, out=out, addend=None if dropout else residual, bias=bias)
        self.projection.take()
        if dropout:
            finish(out, dropout=dropout, residual=residual)

    def backward(self, dy: np.ndarray) -> np.ndarray:
        return self.projection.backward(operand(dy, self.projection.x.dtype, self.dropout))
