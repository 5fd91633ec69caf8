"""A router from balanced k-means on the states that it will read."""

import numpy as np

_ROUNDS = 10
_BALANCING_STEPS = 30  # in a round
_DAMPING = 0.01  # of the states' mean energy
_SPREAD = 1.0  # the standard deviation of a logit


def _constant_direction(states: np.ndarray) -> np.ndarray:
    """A vector whose product with every state is near 1. A router has no bias, so this stands in for one."""
    moments = (states.T @ states).astype(np.float64)
    moments[np.diag_indices_from(moments)] += _DAMPING * np.median(moments.diagonal()) + 1e-12
    return np.linalg.solve(moments, states.sum(axis=0)).astype(np.float32)


def even_router(states: np.ndarray, clusters: int) -> np.ndarray:
    """`[clusters, dim]`: rows that are each the highest for as many `states`, and for ones that lie together.

    States share a large mean, so under random rows a few experts would take nearly all tokens.
    """
    mean, constant = states.mean(axis=0), _constant_direction(states)
    scales = states.std(axis=0)
    scales += np.median(scales) + 1e-12  # so that neither loud channels nor silent ones decide
    points, ones = (states - mean) / scales, (states @ constant)[:, None]
    centres = np.random.default_rng(0).standard_normal((clusters, len(mean)), np.float32)
    biases = np.zeros(clusters, np.float32)
    for _ in range(_ROUNDS):
        rows = centres / ((points @ centres.T).std(axis=0)[:, None] + 1e-12) / scales
        rows -= np.outer(rows @ mean, constant)
        logits = states @ rows.T
        for step in range(_BALANCING_STEPS):
            chosen = (logits + ones * biases).argmax(axis=1)
            excess = np.bincount(chosen, minlength=clusters) * clusters / len(states) - 1
            biases -= np.minimum(excess, 1) / (3 + step / 3)
        for cluster in np.unique(chosen):
            centres[cluster] = points[chosen == cluster].mean(axis=0)
    return _SPREAD * (rows + np.outer(biases, constant))
