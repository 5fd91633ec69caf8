"""Attention's kernels against its definition: in training, over a cache, and in replayed decode steps."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np
import psutil
import pytest

from gabctl import ops
from tests.ops.compare import TOLERANCE, assert_close, assert_kernels_match, in_each_precision, random_tree, stored_as

DIM = 21
HALVES = ops.Rope(1e5, interleaved=False)


@dataclass
class Layer:
    heads: int
    kv_heads: int
    head_dim: int
    rope: ops.Rope = ops.Rope(1e4)  # noqa: RUF009 - it is frozen
    scale: float | None = None
    biases: bool = False
    norms: bool = False

    def tree(self, tokens):
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = {"q": (q, DIM), "k": (kv, DIM), "v": (kv, DIM), "o": (DIM, q)}
        if self.biases:
            shapes |= {"q bias": (q,), "k bias": (kv,), "v bias": (kv,), "o bias": (DIM,)}
        gains = random_tree(3, **dict.fromkeys(["q gain", "k gain"] * self.norms, (self.head_dim,)))
        tree = random_tree(2, x=(tokens, DIM), residual=(tokens, DIM), **shapes)
        return tree | {name: 1 + gain for name, gain in gains.items()}

    def weights(self, w):
        biases = tuple(w[f"{name} bias"] for name in "qkv") if self.biases else None
        norms = ops.HeadNorms(w["q gain"], w["k gain"], 1e-2) if self.norms else None
        matrices = (w[name] for name in "qkvo")
        return ops.AttentionWeights(*matrices, self.head_dim, self.rope, self.scale, biases, w.get("o bias"), norms)

    def cache(self, capacity, precision="f32", layers=2):
        return ops.Cache(layers, self.kv_heads, self.head_dim, capacity, precision)


LAYERS = {
    "gab": Layer(2, 2, 64),
    "llama": Layer(6, 2, 64, ops.Rope(5e5, False, ops.RopeScaling(32, 1, 4, 64))),
    "qwen2": Layer(4, 2, 10, HALVES, biases=True),
    "qwen3": Layer(2, 1, 128, HALVES, norms=True),
    "everything": Layer(6, 3, 38, HALVES, 0.05, biases=True, norms=True),
}


@in_each_precision
@pytest.mark.parametrize(
    ("layer", "rows", "length", "packed", "rate"),
    [
        (Layer(1, 1, 2), 1, 1, False, 0),
        (Layer(3, 3, 6), 3, 7, False, 0),
        (Layer(2, 2, 16, biases=True), 2, 67, False, 0.3),
        (Layer(1, 1, 64), 1, 271, False, 0),
        (Layer(2, 2, 10), 2, 301, True, 0),
        (Layer(4, 2, 82, HALVES), 1, 130, True, 0.1),
        *((layer, 2, 70, True, 0) for layer in LAYERS.values()),
    ],
)
def test_rows(precision, layer, rows, length, packed, rate):
    begins = np.random.default_rng(0).random((rows, length)) < 0.02
    starts = mx.array(np.maximum.accumulate(begins * np.arange(length), axis=1).astype(np.int32)) if packed else None
    dropout = ops.Dropout(rate, mx.array(7, mx.uint32)) if rate else None

    def compute(w, p):
        options = {"layer": 3, "precision": p, "residual": w["residual"], "dropout": dropout}
        return [ops.attention(w["x"], layer.weights(w), ops.Rows(rows, starts), **options)]

    assert_kernels_match(compute, layer.tree(rows * length), precision)


@in_each_precision
@pytest.mark.parametrize("opening", [3, 70, 210])
def test_conversations_that_share_an_opening(precision, opening):
    layer, lengths = LAYERS["qwen2"], [opening + 5, 90, 30, 21]
    starts = mx.array(np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)[None], mx.int32)
    shared = mx.array(np.repeat([0, opening, 0, opening - 2], lengths)[None], mx.int32)

    def compute(w, p):
        options = {"layer": 0, "precision": p, "residual": w["residual"]}
        return [ops.attention(w["x"], layer.weights(w), ops.Rows(1, starts, shared), **options)]

    assert_kernels_match(compute, layer.tree(sum(lengths)), precision)


def continue_twice(layer, stored, precision, prompts, steps, capacity=300, dropout=None):
    """The outputs for two prompts, and then for some decode steps on both. Token i is row i of `x`."""
    w = {name: ops.place(weight) for name, weight in stored.items()}
    caches, tokens = tuple(layer.cache(capacity, precision) for _ in prompts), len(stored["x"])

    def step(ids, sequences):
        x = ops.embed(w["x"], ids)
        options = {"layer": 1, "precision": precision, "residual": x, "dropout": dropout}
        return ops.attention(x, layer.weights(w), sequences, **options)

    decode, outputs = ops.decoder(step), []
    for index, counts in enumerate([prompts] + [(1, 1)] * steps):
        ids = (mx.arange(sum(counts)) * 7 + 5 * index) % tokens
        outputs.append(np.array((decode if index else step)(ids, ops.Continuations(caches, counts))))
        for cache, count in zip(caches, counts, strict=True):
            cache.length += count
    return outputs


def assert_continuations_match(layer, stored, precision, *arguments, **options):
    with ops.use_definitions(False):
        actual = continue_twice(layer, stored, precision, *arguments, **options)
    with ops.use_definitions():
        expected = continue_twice(layer, stored, "f32", *arguments, **options)
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_close(ours, theirs, TOLERANCE[precision], f"step {index}")


@in_each_precision
@pytest.mark.parametrize("name", LAYERS)
def test_prompts_and_replayed_steps(precision, name):
    assert_continuations_match(LAYERS[name], LAYERS[name].tree(50), precision, (62, 3), 4)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "q8", "q6", "q5", "q4"])
def test_every_option_works_with_every_stored_form(dtype):
    layer = LAYERS["everything"]
    stored = {name: stored_as(w, dtype) if name in "qkvo" else w for name, w in layer.tree(50).items()}
    assert_continuations_match(layer, stored, "f32", (9, 3), 2)


def test_over_a_cache_only_the_output_has_dropout():
    dropout = ops.Dropout(0.3, mx.array(7, mx.uint32))
    assert_continuations_match(LAYERS["gab"], LAYERS["gab"].tree(50), "f32", (9, 3), 1, dropout=dropout)


def test_a_cache_keeps_its_tokens_as_it_grows_under_a_recorded_step():
    layer = Layer(2, 1, 10, HALVES)
    assert_continuations_match(layer, layer.tree(50), "f32", (2046, 3), 5, capacity=131_072)


def test_memory_follows_the_tokens_and_not_the_context():
    layer, process = LAYERS["llama"], psutil.Process()
    weights, x = layer.weights({name: ops.place(w) for name, w in layer.tree(1).items()}), mx.ones((5, DIM))

    def address_space_with_a_cache_of(capacity):
        sequences = ops.Continuations((layer.cache(capacity, layers=24),), (5,))
        ops.attention(x, weights, sequences, layer=0, precision="f32", residual=x)
        return process.memory_info().vms

    with ops.use_definitions(False):
        short = address_space_with_a_cache_of(2048)
        assert address_space_with_a_cache_of(131_072) < short + 20e6  # all of it would be 3 GB
