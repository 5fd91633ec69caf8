"""What rounding each matrix would cost in KL divergence, from one backward pass.

A change ΔW costs half the mean square of its product with the gradient of sampled tokens' log-probability. A few rows
are rounded for real, and their errors stand for those of every row. With them as the fixed factor of an adapter, the
gradient of its other factor is that product, for every row at once.
"""

from collections import defaultdict
from concurrent.futures import Executor

import mlx.core as mx
import numpy as np

from gabctl import ops
from gabctl.formats import StoredModel, placed_weights, release
from gabctl.model import Batch, Transformer, tensors
from gabctl.progress import ShowProgress
from gabctl.quantize.moments import Walk, chunks
from gabctl.quantize.sites import Site, row_energy, rows_of, sites_of, spread

_ROWS = 8  # of text for the trial rounding, and as many others for the gradients
_PROBES = 16  # rows of each matrix


def _probe(site: Site) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each matrix: errors at 4 bits in rows of unit length, and the energy of each of its rows."""
    rounder, found = site.rounder(), {}
    for name, part in site.parts.items():
        rows = rows_of(part, spread(part, _PROBES))
        errors = ops.to_float32(rounder.round(rows * site.factors, 4)) / site.factors - rows
        energy = np.concatenate([row_energy(rows_of(part, chunk)) for chunk in chunks(part.shape[0])])
        found[name] = errors / np.sqrt(row_energy(rows)), energy
    return found


def _probes(
    stored: StoredModel, text: np.ndarray, pool: Executor, progress: ShowProgress
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """`_probe`'s errors and energies for the whole model, with experts stacked."""
    found, table = defaultdict(list), tensors(stored.config)
    for layer in Walk(stored, text, pool).layers("Trying each matrix", progress):
        for probes in pool.map(_probe, sites_of(stored, layer)[0]):
            for name, probe in probes.items():
                found[name].append(probe)
    errors, energies = {}, {}
    for name in list(found):
        sides = zip(*found.pop(name), strict=True)
        errors[name], energies[name] = (np.stack(side) if table[name].stacked else side[0] for side in sides)
    return errors, energies


def sensitivities(stored: StoredModel, text: np.ndarray, pool: Executor, progress: ShowProgress) -> dict[str, float]:
    """For each matrix, the nats a token that it alone would cost at 4 bits."""
    errors, energies = _probes(stored, text[:_ROWS], pool, progress)
    frozen, fixed = placed_weights(stored, None), {name: ops.place(rows) for name, rows in errors.items()}

    def loss(zeros: ops.Tree, ids: mx.array, targets: mx.array) -> tuple[mx.array, ops.Tree]:
        adapted = {name: ops.Adapted(frozen[name], fixed[name], zeros[name]) for name in zeros}
        model = Transformer(stored.config, frozen | adapted, "bf16", stored.check)
        return model.token_losses(Batch(ids, targets)).sum(), {}

    shapes = {name: (*energies[name].shape[:-1], rows.shape[-2]) for name, rows in errors.items()}
    zeros, add = {name: ops.zeros(shape) for name, shape in shapes.items()}, ops.accumulator(loss)
    rows, costs = text[-_ROWS:], dict.fromkeys(shapes, 0.0)
    targets, opening = np.full_like(rows, -1), (rows.shape[1] - 1) // 2  # an opening was not sampled
    targets[:, opening:-1] = rows[:, opening + 1 :]
    with progress("Weighing each matrix", rows.size, "tokens") as advance:
        for row, following in zip(rows, targets, strict=True):
            gradients = {name: ops.zeros(shape) for name, shape in shapes.items()}
            _, gradients = add(zeros, gradients, mx.array(row[None]), mx.array(following[None]))
            for name in shapes:
                costs[name] += float((np.square(ops.view(gradients.pop(name))) * energies[name]).sum())
            advance(len(row))
    for weight in stored.weights.values():
        release(weight)
    scored = int(np.count_nonzero(targets >= 0)) or 1
    return {name: cost / (2 * scored * shapes[name][-1]) for name, cost in costs.items()}
