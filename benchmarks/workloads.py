"""The amounts of work that gabctl and the other engines are all given, in tokens."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np

PROMPT = 512
REPLY = 48
DEPTH = 4000
CLIENTS, CLIENT_REPLY = 16, 32
OPENING = 4  # the prompt of a reply that is timed for its decoding


def passages(ids: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """Endless pieces of a text. Neighbours differ, so a cached prompt does not serve the next one."""
    return cycle(ids[: len(ids) // length * length].reshape(-1, length))
