"""Multiplying rows by a weight of any form, forward and backward. Every layer's products go through here."""

from typing import Any

import numpy as np

from gabctl.ops.arguments import Dropout
from gabctl.ops.cpu.matmul.gemm import add_outer, multiply, one_group
from gabctl.ops.cpu.matmul.gemv import multiply_few
from gabctl.ops.cpu.matmul.integer.activations import round_activations
from gabctl.ops.cpu.matmul.integer.product import add_integer_outer, integer_bits, multiply_integers
from gabctl.ops.cpu.matmul.matrix import Matrix, Trained, as_matrix, as_vector
from gabctl.ops.cpu.matmul.rows import add_rows, finish, gather
from gabctl.ops.cpu.matmul.tile import choose_tile
from gabctl.ops.cpu.runtime.autodiff import decoding
from gabctl.ops.cpu.runtime.buffers import empty, empty_like
from gabctl.ops.weights import Adapted, Precision

_FEW_ROWS = 3  # up to this many rows for each matrix, packing it for a tile costs more than it saves


class Operand:
    """The left side of some products, after any dropout. It is rounded once, however many weights it meets."""

    def __init__(self, x: np.ndarray, precision: Precision, dropout: Dropout | None = None) -> None:
        dtype = choose_tile(precision).dtype
        self.values = x if x.dtype == dtype and not dropout else gather(x, empty_like(x, dtype), dropout=dropout)
        self.precision = precision
        self._integers: dict[int, np.ndarray] = {}

    def multiply(
        self, b: Matrix, offsets: np.ndarray, out: np.ndarray, addend: np.ndarray | None, *,
        wait: bool = True, gradient: bool = False,
    ) -> None:  # fmt: skip
        """out = addend + this @ b, by whichever kernel is the fastest for the precision."""
        if bits := self._bits(b, gradient):
            if bits not in self._integers:
                self._integers[bits], wait = round_activations(self.values, bits), True
            multiply_integers(self._integers[bits], bits, b, offsets, out, addend, wait)
        else:
            (multiply_few if decoding() else multiply)(self.values, b, offsets, out, addend, wait)

    def add_outer(self, x: np.ndarray, offsets: np.ndarray, weight: Matrix, gradient: np.ndarray) -> None:
        """Add to the gradient of the weight that took x to the rows whose gradient this is."""
        if bits := self._bits(weight, gradient=True):
            add_integer_outer(self.values, bits, x, offsets, gradient)
        else:
            add_outer(self.values, x, offsets, gradient)

    def _bits(self, b: Matrix, gradient: bool) -> int | None:
        return integer_bits(b, gradient=gradient) if self.precision == "bf16" else None


class Projection:
    """`out = addend + x @ weight.T + bias`, for an x whose rows `offsets` cuts into a group for each expert."""

    def __init__(
        self,
        x: Operand,
        weight: Any,
        offsets: np.ndarray | None = None,
        *,
        out: np.ndarray | None = None,
        addend: np.ndarray | None = None,
        bias: Any = None,
        wait: bool = True,
    ) -> None:
        (rows, columns), self.bias = x.values.shape, bias
        self.offsets = one_group(rows) if offsets is None else offsets
        self.weight = weight.base if isinstance(weight, Adapted) else weight
        self.matrix = as_matrix(self.weight)
        if columns != self.matrix.columns:
            raise ValueError(f"rows of {columns} values cannot be multiplied by a {self.matrix.shape} weight")
        self._out = out = empty(rows, self.matrix.rows) if out is None else out
        if x.precision == "f32" and rows <= _FEW_ROWS * (len(self.offsets) - 1):
            multiply_few(x.values, self.matrix.T, self.offsets, out, addend, wait)
        else:
            x.multiply(self.matrix.T, self.offsets, out, addend, wait=wait)
        self.adapter = None
        if isinstance(weight, Adapted):
            reduce = Projection(x, weight.reduce, offsets, wait=False)
            expand = Projection(Operand(reduce.take(), x.precision), weight.expand, offsets, out=out, addend=out)
            expand.take()
            self.adapter = reduce, expand
        self.keep_input(x.values)
        if bias is not None:
            finish(out, bias=as_vector(bias))

    def take(self) -> np.ndarray:
        """The result, once: the backward pass does not need it, so it is not kept."""
        return self.__dict__.pop("_out")

    def keep_input(self, x: np.ndarray | None) -> None:
        """Only a weight's gradient needs x. A caller who can make it again may take it away until then."""
        self.x: Any = x if isinstance(self.weight, Trained) else None
        if self.adapter:
            self.adapter[0].keep_input(x)

    def backward(self, dy: Operand, dx: np.ndarray | None = None, *, add: bool = False) -> np.ndarray:
        """Add to the weight's gradient unless it is frozen, and put x's gradient in `dx`, or add it there."""
        dx = empty(len(dy.values), self.matrix.columns) if dx is None else dx
        dy.multiply(self.matrix, self.offsets, dx, dx if add else None, gradient=True)
        if isinstance(self.weight, Trained):
            dy.add_outer(self.x, self.offsets, self.matrix, self.weight.gradient)
        if isinstance(self.bias, Trained):
            add_rows(dy.values, self.offsets, self.bias.gradient)
        if self.adapter:
            reduce, expand = self.adapter
            reduce.backward(Operand(expand.backward(dy), dy.precision), dx, add=True)
        return dx


class Output:
    """A layer's last step: `out = residual + dropout(x @ weight.T + bias)`."""

    def __init__(
        self, x: Operand, weight: Any, bias: Any, dropout: Dropout | None, residual: np.ndarray, out: np.ndarray
    ) -> None:
        self.dropout, self.precision = dropout, x.precision
        self.projection = Projection(x, weight, out=out, addend=None if dropout else residual, bias=bias)
        self.projection.take()
        if dropout:
            finish(out, dropout=dropout, residual=residual)

    def backward(self, dy: np.ndarray) -> np.ndarray:
        return self.projection.backward(Operand(dy, self.precision, self.dropout))
