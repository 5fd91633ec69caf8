"""Gab 1B, which no other engine runs as it is: reading a prompt, decoding and scoring, with random weights."""

from functools import partial

import mlx.core as mx
import numpy as np

from benchmarks import peers
from benchmarks.harness import Contender, Figure, Measure, Row, Sample, seconds, warmed
from benchmarks.models import model_file, random_ids
from benchmarks.workloads import PROMPT
from gabctl import ops
from gabctl.model import GAB_1B, Batch, ModelConfig, Transformer, count_parameters
lazy from gabctl.formats import load_model

_WARM_UP = 256  # tokens: enough to reach every expert, so that no round waits for a page of the file


def _load(config: ModelConfig, dtype: ops.Dtype) -> Transformer:
    ops.use_device("cpu")
    return load_model(model_file(config, dtype)).transformer


def running(config: ModelConfig, dtype: ops.Dtype, pieces: int, piece: int) -> Measure:
    """`pieces` steps of `piece` random ids each, so no repeated token keeps its experts in the processor's cache."""
    model = _load(config, dtype)
    cache = model.new_cache()

    def feed(ids: np.ndarray) -> None:
        mx.eval(model.extend([cache], mx.array(ids), [len(ids)]))

    feed(next(random_ids(config, _WARM_UP)))
    texts = random_ids(config, pieces, piece)
    gigabytes = count_parameters(config, active=True) * 4 / 1e9

    def measure() -> Sample:
        cache.length = 0
        text = next(texts)
        rate = text.size / seconds(lambda: [feed(ids) for ids in text])
        return {"value": rate} | ({"bandwidth": rate * gigabytes} if dtype == "f32" else {})

    return warmed(measure)


def scoring(config: ModelConfig) -> Measure:
    model = _load(config, "bf16")
    windows = random_ids(config, 1, config.context + 1)

    def measure() -> float:
        ids = next(windows)
        batch = Batch(mx.array(ids[:, :-1]), mx.array(ids[:, 1:]))
        return config.context / seconds(lambda: mx.eval(model.token_losses(batch)))

    return warmed(measure)


def _row(name: str, figure: Figure, dtype: ops.Dtype, pieces: int, piece: int, *rivals: Contender) -> Row:
    ours = Contender("gabctl", partial(running, GAB_1B, dtype, pieces, piece))
    return Row(name, [figure], ours, rivals, partial(model_file, GAB_1B, dtype))


def rows() -> list[Row]:
    bandwidth = Figure("Gab 1B, float32: weights read in decoding", "GB/s", share=0.85, quantity="bandwidth")
    precision = peers.best_precision()
    return [
        _row("prompt-q8", Figure(f"Gab 1B, 8 bits: {PROMPT}-token prompt", "tokens/s"), "q8", 1, PROMPT),
        _row("decode-q8", Figure("Gab 1B, 8 bits: decode", "tokens/s"), "q8", 64, 1),
        _row("decode-f32", bandwidth, "f32", 32, 1, peers.MEMORY),
        Row(
            "eval-bf16",
            [Figure("Gab 1B, `eval` in bf16", "tokens/s", 1.5)],
            Contender("gabctl", partial(scoring, GAB_1B)),
            peers.pytorch_both_ways(precision, "scoring", GAB_1B, precision),
            partial(model_file, GAB_1B, "bf16"),
            rounds=3,
        ),
    ]
