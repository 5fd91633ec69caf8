"""Timing training, a prompt and decoding, on a model that is the same on every machine."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from gabctl import ops
from gabctl.checkup.numbers import training_loss
from gabctl.model import GAB_1B, Transformer, count_parameters, initial_weights, tensors

CONFIG = replace(GAB_1B, layers=2, experts=8)
SECONDS = 2.0  # for each job
_ROW, _REPLY = 512, 32
_ROWS = {"cpu": 1, "gpu": 8}  # in a training step: a GPU is not busy with less
_GREEDY = ops.Draw(0.0, 1, 1.0, 0.0, 0.0)


class Speed(NamedTuple):
    device: str
    job: str
    tokens_per_second: float


def timed_model() -> str:
    return f"{CONFIG.layers} of Gab 1B's blocks with {CONFIG.experts} experts, {count_parameters(CONFIG):,} parameters"


def _rate(work: Callable[[], int]) -> float:
    """`work` gives its number of tokens. The fastest round counts, so compiling and other programs do not."""
    work()
    rates, end = list[float](), time.perf_counter() + SECONDS
    while len(rates) < 2 or time.perf_counter() < end:
        began = time.perf_counter()
        rates.append(work() / (time.perf_counter() - began))
    return max(rates)


def _ids(*shape: int) -> mx.array:
    return mx.array(np.random.default_rng(0).integers(CONFIG.vocab, size=shape, dtype=np.int32))


def _training() -> float:
    weights, ids = initial_weights(CONFIG, 0), _ids(_ROWS[ops.current_device()], _ROW)
    trees = weights, *({name: ops.zeros(weight.shape) for name, weight in weights.items()} for _ in range(3))
    add = ops.accumulator(partial(training_loss, CONFIG, "bf16"))

    def step() -> int:
        nonlocal trees
        _, gradients = add(trees[0], trees[1], ids, ids)
        update = ops.AdamWStep(1, 1e-6, gradient_scale=ops.clipping(gradients, 0.0, 1.0)[1])
        trees = ops.adamw(trees[0], gradients, trees[2], trees[3], update)
        mx.eval(trees)
        return ids.size

    return _rate(step)


def _inference(dtype: ops.Dtype) -> tuple[float, float]:
    table, prompt = tensors(CONFIG), _ids(_ROW)
    weights = {name: np.array(weight) for name, weight in initial_weights(CONFIG, 0).items()}
    stored = {name: ops.cast(values, dtype) if table[name].is_matrix else values for name, values in weights.items()}
    model = Transformer.from_stored(CONFIG, stored)
    cache = model.new_cache()

    def read() -> int:
        cache.length = 0
        mx.eval(model.extend([cache], prompt, [_ROW]))
        return _ROW

    def decode() -> int:
        cache.length, ids = _ROW, prompt[:1]
        for _ in range(_REPLY):
            ids = ops.sample(model.extend([cache], ids, [1]), CONFIG.vocab, [_GREEDY])
            mx.async_eval(ids)
        mx.eval(ids)
        return _REPLY

    return _rate(read), _rate(decode)


def speeds() -> Iterator[Speed]:
    """On the current device."""
    device = ops.current_device()
    yield Speed(device, "training in bf16", _training())
    dtype: ops.Dtype
    for dtype in "bf16", "q4":
        prompt, decoding = _inference(dtype)
        yield Speed(device, f"a prompt in {dtype}", prompt)
        yield Speed(device, f"decoding in {dtype}", decoding)
