"""Whole training steps: forward, backward, clipping and AdamW, with the published routing."""

import resource
from collections.abc import Mapping, Sequence
from functools import partial

import mlx.core as mx

from benchmarks import peers
from benchmarks.harness import Contender, Figure, Measure, Row, Sample, peak_bytes, seconds
from benchmarks.models import MINI, NARROW, WIDE, random_ids, random_weights
from gabctl import ops
from gabctl.model import GAB_1B, GAB_100M, WIKIGPT_25M, Batch, ModelConfig
lazy from gabctl.train.recipe import load_recipe
lazy from gabctl.train.step import Trainer

_TOKENS_PER_STEP = 2048


def training(config: ModelConfig, rows: int, length: int, steps: int, device: ops.Device, precision: str) -> Measure:
    """Tokens a second over `steps` steps, and the peak memory in GB."""
    ops.use_device(device)
    weights = {name: ops.own(ops.to_float32(weight)) for name, weight in random_weights(config).items()}
    trainer = Trainer(config, weights, load_recipe("gab1b", [f"train.precision={precision}"]))
    batches = random_ids(config, rows, length + 1)

    def step() -> None:
        ids = next(batches)
        result = trainer.step([Batch(mx.array(ids[:, :-1]), mx.array(ids[:, 1:]))], lr=1e-5)
        if not (result and result.applied) or result.metrics.get("dropped", 0) > 0.05:
            raise RuntimeError(f"this step skipped work, so its time means nothing: {result}")

    def measure() -> Sample:
        rate = steps * rows * length / seconds(lambda: [step() for _ in range(steps)])
        return {"value": rate, "memory": peak_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) / 1e9}

    step()
    return measure


def _row(
    name: str,
    figures: Sequence[Figure],
    config: ModelConfig,
    precision: str,
    peer_precision: str,
    *,
    steps: int = 1,
    environment: Mapping[str, str] | None = None,
) -> Row:
    length = min(config.context, 512)
    work = config, _TOKENS_PER_STEP // length, length, steps, "cpu"
    rivals = peers.pytorch_both_ways(peer_precision, "training", *work, peer_precision, environment=environment)
    ours = Contender("gabctl", partial(training, *work, precision), environment or {})
    return Row(name, figures, ours, rivals, in_turn=config == GAB_1B)


def rows() -> list[Row]:
    def rate(job: str, ratio: float) -> list[Figure]:
        return [Figure(f"Train {job}", "tokens/s", ratio)]

    best = peers.best_precision()
    gab_1b = [*rate("Gab 1B", 2), Figure("Train Gab 1B: peak memory", "GB", limit=22, quantity="memory")]
    table = [
        _row("train-mini", rate("`mini`", 2.5), MINI, "bf16", best, steps=3),
        _row("train-mini-f32", rate("`mini` in float32", 1), MINI, "f32", "f32", steps=2),
        _row("train-100m", rate("Gab 100M", 1.4), GAB_100M, "bf16", best),
        _row("train-wikigpt", rate("WikiGPT-25M", 1.4), WIKIGPT_25M, "bf16", best),
        _row("train-1b", gab_1b, GAB_1B, "bf16", best),
        _row("train-narrow", rate("hidden size 320, 6 experts of 700", 1), NARROW, "bf16", best),
        _row("train-wide", rate("hidden size 1,024, 64 experts of 256", 1), WIDE, "bf16", best),
    ]
    if peers.has_more_than_avx2():
        figures = rate("`mini` in float32, both held to AVX2", 1)
        table.append(_row("train-avx2", figures, MINI, "f32", "f32", steps=2, environment=peers.AVX2))
    return table
