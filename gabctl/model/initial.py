"""A new model's weights."""

from typing import Literal

import numpy as np

from gabctl import ops
from gabctl.model.config import ModelConfig
from gabctl.model.tensors import tensors


def initial_weights(config: ModelConfig, seed: int, init: Literal["published", "identity"] = "published") -> ops.Tree:
    """The published start: matrices uniform in ±1/√n, gains at 1, biases at 0. The same on every device.

    From the `identity` start a block adds nothing, and the embedding is scaled by the width, not by the vocabulary.
    """
    random = np.random.default_rng(seed)
    weights = {}
    for name, tensor in tensors(config).items():
        if tensor.role in ("gain", "bias"):
            values = np.full(tensor.shape, tensor.role == "gain", np.float32)
        elif init == "identity" and name.endswith(("o_proj.weight", "down_proj.weight")):
            values = np.zeros(tensor.shape, np.float32)
        else:
            n = tensor.shape[-1]
            if tensor.role == "embedding" and init == "published":
                n = config.vocab
            elif name.endswith("o_proj.weight"):
                n = config.head_dim  # each head owns an output matrix in the original
            values = random.random(tensor.shape, np.float32)
            values -= 0.5
            values *= 2 / n**0.5
        weights[name] = ops.own(values)
    return weights
