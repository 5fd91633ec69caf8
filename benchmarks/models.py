"""The shapes that are timed, with random weights that route as trained ones do: each token to experts of its own."""

import hashlib
import json
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice, product
from pathlib import Path

import numpy as np

from benchmarks.harness import CACHE
from gabctl import ops
from gabctl.model import ModelConfig, tensors
lazy from gabctl.formats import StoredModel, write_safetensors
lazy from gabctl.tokenizer import parse_vocabulary

MINI = ModelConfig(vocab=4096, dim=256, layers=4, heads=4, experts=8, hidden=512, context=256)
# Two shapes that no kernel is tuned on.
NARROW = ModelConfig(vocab=5000, dim=320, layers=6, heads=5, experts=6, hidden=700, context=384)
WIDE = ModelConfig(vocab=8000, dim=1024, layers=4, heads=16, experts=64, hidden=256, context=512)

FIXTURES = Path(__file__).parent.parent / "tests" / "fixtures"


@cache
def random_matrix(shape: tuple[int, ...], role: str, seed: int = 0) -> np.ndarray:
    """Blocks add little to the embedding. Otherwise attention's average would send all tokens to the same experts."""
    spread = 1 if role == "embedding" else 0.3 / shape[-1] ** 0.5
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(spread)


def random_weights(config: ModelConfig, dtype: ops.Dtype = "f32") -> dict[str, ops.Stored]:
    """Alike matrices are one object until a contender or a file copies them, so even Gab 1B is made in a moment."""
    rounded = cache(lambda shape, role: ops.cast_part(random_matrix(shape, role), dtype))
    weights: dict[str, ops.Stored] = {}
    for seed, (name, tensor) in enumerate(tensors(config).items()):
        if tensor.stacked and tensor.is_matrix:
            weights[name] = (rounded(tensor.shape[1:], tensor.role),) * config.experts
        elif tensor.is_matrix:
            weights[name] = rounded(tensor.shape, tensor.role)
        elif tensor.role == "router":
            weights[name] = random_matrix(tensor.shape, tensor.role, seed)
        else:
            weights[name] = np.full(tensor.shape, 1 if tensor.role == "gain" else 0.01, np.float32)
    # With a plain final gain, tied embeddings would predict the token that they have just read.
    weights["model.norm.weight"] = random_matrix((config.dim,), "gain") * 5
    return weights


def random_ids(config: ModelConfig, *shape: int) -> Iterator[np.ndarray]:
    """The same endless arrays of int32 ids for every contender."""
    random = np.random.default_rng(0)
    while True:
        yield random.integers(0, config.vocab, shape, np.int32)


def cached(config: ModelConfig, suffix: str, write: Callable[[Path], object]) -> Path:
    path = CACHE / f"model-{hashlib.sha256(repr(config).encode()).hexdigest()[:8]}-{suffix}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        write(path)
    return path


def vocabulary_json(size: int) -> str:
    """A small trained vocabulary, filled up to `size` ids with merges of its tokens."""
    vocabulary = json.loads((FIXTURES / "shakespeare-1000.vocab.json").read_text())
    taken = {tuple(pair) for pair in vocabulary["merges"]}
    unused = (pair for pair in product(range(500, 1000), repeat=2) if pair not in taken)
    vocabulary["merges"] += islice(unused, size - 1000)
    return json.dumps(vocabulary)


def model_file(config: ModelConfig, dtype: ops.Dtype) -> Path:
    """A safetensors file of this shape, with a vocabulary. It is written on first use."""

    def write(path: Path) -> None:
        vocabulary = parse_vocabulary(vocabulary_json(config.vocab), "the benchmark's vocabulary")
        write_safetensors(path, StoredModel(config, random_weights(config, dtype), vocabulary))

    return cached(config, f"{dtype}.safetensors", write)
