"""The matrices of a layer, by the input that they read, and the rescaling that makes them easier to round.

Multiplying a column by a factor and dividing its input by the same leaves the model as it was. The division goes into
the norm's gain or the row that makes that input, so it costs nothing when the model runs.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from gabctl import ops
from gabctl.formats import StoredModel
from gabctl.model.tensors import EMBEDDING, OUTPUT
from gabctl.quantize.moments import Layer, Moments
from gabctl.quantize.rounding import Rounder

# Added to a Hessian's diagonal, in units of its median: a floor, and more the fewer tokens there were for each input.
# This much keeps the rounding from fitting the calibration text at the cost of other text.
_DAMPING, _DAMPING_FOR_FEW = 0.2, 2.0
# A column's factor grows with its input's energy, and shrinks with the energy of its own weights.
_INPUT_POWER, _WEIGHT_POWER = 0.1, -0.25
_SAMPLED_ROWS = 256


@dataclass(frozen=True)
class Site:
    """Matrices that read the same input. In a mixture, each expert has sites of its own."""

    parts: dict[str, ops.Part]
    moments: Moments
    factors: np.ndarray  # for their columns
    divisors: dict[str, np.ndarray] = field(default_factory=dict)  # for the rows of some

    def rescaled(self, name: str, rows: slice) -> np.ndarray:
        values = rows_of(self.parts[name], rows) * self.factors
        return values / self.divisors[name][rows, None] if name in self.divisors else values

    def rounder(self) -> Rounder:
        return Rounder(_damped(self.moments) / self.factors / self.factors[:, None])


def rows_of(part: ops.Part, rows: slice) -> np.ndarray:
    return ops.to_float32(part[rows])


def spread(part: ops.Part, count: int) -> slice:
    """At most `count` rows, from all over a matrix."""
    step = max(part.shape[0] // count, 1)
    return slice(0, step * count, step)


def row_energy(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)[:, None] + np.float32(1e-30)


def _damping(moments: Moments) -> float:
    energy = moments.matrix.diagonal()
    typical = max(np.median(energy), 1e-3 * energy.mean(), 1e-20)
    return float((_DAMPING + _DAMPING_FOR_FEW * len(energy) / moments.tokens) * typical)


def _damped(moments: Moments) -> np.ndarray:
    hessian = moments.matrix.copy()
    np.fill_diagonal(hessian, hessian.diagonal() * 1.001 + _damping(moments))  # the factor outweighs float32's errors
    return hessian


def _factors(parts: Iterable[ops.Part], moments: Iterable[Moments]) -> np.ndarray:
    inputs = sum(own.matrix.diagonal() + _damping(own) for own in moments)
    samples = (rows_of(part, spread(part, _SAMPLED_ROWS)) for part in parts)
    weights = sum((rows * rows / row_energy(rows)).sum(axis=0) for rows in samples) + 1e-20
    factors = inputs**_INPUT_POWER * weights**_WEIGHT_POWER
    return np.clip(factors / np.median(factors), 1 / 8, 8).astype(np.float32)


def _vocabulary_sites(stored: StoredModel, layer: Layer) -> list[Site]:
    """Looking up a row of the embedding reads all its columns alike."""
    (moments,), ones = layer.inputs, np.ones(stored.config.dim, np.float32)
    output, embedding = ({name: _part(stored, name, None)} for name in (layer.name, EMBEDDING))
    if layer.name == OUTPUT:
        return [Site(output, moments, ones), Site(embedding, Moments(np.diag(ones), moments.tokens), ones)]
    return [Site(embedding, moments, ones)]


def _part(stored: StoredModel, name: str, expert: int | None) -> ops.Part:
    weight = stored.weights[name]
    return weight if expert is None and not isinstance(weight, tuple) else weight[expert or 0]


def sites_of(stored: StoredModel, layer: Layer) -> tuple[list[Site], dict[str, np.ndarray]]:
    """A layer's sites in the order of its experts, and the float tensors that make up for their factors."""
    if not layer.inner:
        return _vocabulary_sites(stored, layer), {}
    names = (f"{layer.name}.{kind}_proj.weight" for kind in ("q", "k", "v", "o", "gate", "up", "down"))
    *readers, last = (name for name in names if name in stored.weights)
    experts = range(len(layer.inputs)) if layer.name.endswith(".experts") else [None]
    parts = [{name: _part(stored, name, expert) for name in readers} for expert in experts]
    factors = _factors((part for own in parts for part in own.values()), layer.inputs)
    makeweights = {f"{layer.norm}.weight": 1 / factors, f"{layer.norm}.bias": 1 / factors}
    makeweights[layer.name.removesuffix(".experts") + ".router.weight"] = factors
    changed = {
        name: ops.to_float32(stored.weights[name]) * by for name, by in makeweights.items() if name in stored.weights
    }

    # Only under a gate is a row of `up` a plain factor of one input of `down`.
    linear = f"{layer.name}.gate_proj.weight" in readers and not stored.config.up_bias
    sites = []
    for expert, own, inputs, inner in zip(experts, parts, layer.inputs, layer.inner, strict=True):
        part = _part(stored, last, expert)
        inner_factors = _factors([part], [inner]) if linear else np.ones(part.shape[1], np.float32)
        divisors = {readers[-1]: inner_factors} if linear else {}
        sites += [Site(own, inputs, factors, divisors), Site({last: part}, inner, inner_factors)]
    return sites, changed
