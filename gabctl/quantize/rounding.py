"""Rounding a matrix so that its products change least: GPTQ, with a search for each group's scale and bias.

Columns are rounded one after another, and each makes up for the errors before it as far as their inputs are
correlated. With the Hessian factored as `(I + F)ᵀ D (I + F)`, F strictly lower, that needs no inverse: column k is
rounded from its value plus `F[k] @ errors`, and what is then rounded off costs `D[k]` times its square.
"""

from itertools import product
from typing import Any

import numpy as np

from gabctl import jit, ops
from gabctl.ops import GROUP
from gabctl.ops.cpu.simd.pointers import pointer
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import load, maximum, minimum, nearest, splat, store

_STRIP = 4 * LANES  # rows at once: four sums in registers, so that no addition waits
# The grids that are tried, by how many steps they stop short of a group's least and greatest values.
_CLIPS = np.array(list(product((0.0, 0.2, 0.4, 0.65), repeat=2)), np.float32).T[..., None]


@jit.compiled(fastmath={"contract"})
def _try_grids(addresses: np.ndarray, grids: int, rows: int, top: int) -> None:
    """Round a group on each grid, and add up each row's cost. The codes are left as the last grid has them."""
    values, feedback, costs = (
        pointer(addresses[0], np.float32), pointer(addresses[1], np.float32), pointer(addresses[2], np.float32)
    )  # fmt: skip
    scales, biases = pointer(addresses[3], np.float32), pointer(addresses[4], np.float32)
    losses, codes, errors = (
        pointer(addresses[5], np.float32), pointer(addresses[6], np.float32), pointer(addresses[7], np.float32)
    )  # fmt: skip
    for strip in range(0, rows, _STRIP):
        for grid in range(grids):
            for k in range(GROUP):
                a = b = c = d = splat(0)
                for j in range(k):
                    factor, at = splat(feedback[k * GROUP + j]), j * _STRIP
                    a, b = a + factor * load(errors, at), b + factor * load(errors, at + LANES)
                    c, d = c + factor * load(errors, at + 2 * LANES), d + factor * load(errors, at + 3 * LANES)
                for lane, shift in ((0, a), (LANES, b), (2 * LANES, c), (3 * LANES, d)):
                    own, row = grid * rows + strip + lane, k * rows + strip + lane
                    scale, bias, value = load(scales, own), load(biases, own), load(values, row)
                    code = nearest(minimum(maximum((value + shift - bias) / scale, 0), top))
                    error = value - (code * scale + bias)
                    store(error, errors, k * _STRIP + lane)
                    store(load(losses, own) + (error + shift) * (error + shift) * costs[k], losses, own)
                    if grid == grids - 1:
                        store(code, codes, row)


def _as_bf16(values: np.ndarray) -> np.ndarray:
    """The nearest values that bf16 holds, still in float32."""
    return (values.view(np.uint32) + 0x8000 & 0xFFFF0000).view(np.float32)


class Rounder:
    """Rounds any matrix whose inputs have this Hessian, which must be positive definite."""

    def __init__(self, hessian: np.ndarray) -> None:
        self._columns, groups = len(hessian), -(-len(hessian) // GROUP)
        padded = np.eye(groups * GROUP, dtype=np.float32) * np.float32(1e-6)
        padded[: len(hessian), : len(hessian)] = hessian / hessian.diagonal().mean()
        # The loudest inputs go first, while most columns can still make up for them. Groups stay together.
        energy = padded.diagonal().reshape(groups, GROUP)
        self._groups = np.argsort(-energy.sum(axis=1), kind="stable")
        self._order = (np.argsort(-energy, kind="stable") + GROUP * np.arange(groups)[:, None])[self._groups].ravel()
        backwards = self._order[::-1]
        factor = np.linalg.cholesky(padded[backwards][:, backwards])[::-1, ::-1].T
        self._costs, self._feedback = factor.diagonal() ** 2, np.ascontiguousarray(factor / factor.diagonal()[:, None])
        for start in range(GROUP, len(padded), GROUP):  # so that earlier errors move a whole group at once
            own = self._feedback[start : start + GROUP]
            own[:, :start] = np.linalg.inv(own[:, start : start + GROUP]) @ own[:, :start]

    def _round_group(self, values: np.ndarray, own: slice, top: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The codes `[GROUP, rows]`, scales and biases."""
        rows, low, high = values.shape[1], values.min(axis=0), values.max(axis=0)
        feedback, codes = np.ascontiguousarray(self._feedback[own, own]), np.empty_like(values)

        def losses_on(scales: np.ndarray, biases: np.ndarray) -> np.ndarray:
            losses, errors = np.zeros_like(scales), np.empty((GROUP, _STRIP), np.float32)
            arrays = values, feedback, self._costs[own], scales, biases, losses, codes, errors
            _try_grids(np.array([array.ctypes.data for array in arrays]), len(scales), rows, top)
            return losses

        step = (high - low) / top
        biases = _as_bf16(low + _CLIPS[0] * step)
        scales = _as_bf16(np.maximum((high - _CLIPS[1] * step - biases) / top, 1e-30))
        best: Any = losses_on(scales, biases).argmin(axis=0), np.arange(rows)
        scales, biases = scales[best], biases[best]
        losses_on(scales[None], biases[None])
        return codes, scales, biases

    def round(self, matrix: np.ndarray, bits: int) -> ops.Quantized:
        rows, width = len(matrix), len(self._order)
        errors = np.zeros((width, rows + -rows % _STRIP), np.float32)  # a group holds its weights until it is rounded
        places = np.argsort(self._order)
        errors[places[: self._columns], :rows] = matrix.T
        codes, sides = np.empty(errors.shape, np.uint8), np.empty((2, width // GROUP, errors.shape[1]), np.float32)
        for start, group in zip(range(0, width, GROUP), self._groups, strict=True):
            own = slice(start, start + GROUP)
            values = errors[own] + self._feedback[own, :start] @ errors[:start]
            levels, scales, biases = self._round_group(values, own, 2**bits - 1)
            errors[own] -= levels * scales + biases
            codes[own], sides[:, group] = levels, (scales, biases)
        scales, biases = np.ascontiguousarray((sides.view(np.uint32) >> 16).astype(ops.BF16).swapaxes(1, 2)[:, :rows])
        return ops.Quantized(ops.pack(codes[places, :rows].T, bits), scales, biases, self._columns)
