"""Reading a prompt, decoding and scoring."""

from functools import partial

import mlx.core as mx
import numpy as np

from benchmarks import peers
from benchmarks.harness import Contender, Figure, Measure, Row, seconds
from benchmarks.llama import twin_file
from benchmarks.models import NARROW, WARM_UP_TOKENS, WIDE, model_file, random_ids
from gabctl import ops
from gabctl.model import GAB_1B, Batch, ModelConfig, Transformer, count_parameters


def _load(config: ModelConfig, dtype: ops.Dtype) -> Transformer:
    from gabctl.formats import load_model

    ops.use_device("cpu")
    path = model_file(config, dtype)
    return load_model(str(path)).transformer


def running(config: ModelConfig, dtype: ops.Dtype, depth: int, pieces: int, piece: int) -> Measure:
    """As `llama.running`. Both are fed random ids, so neither can keep a repeated token's experts in the cache."""
    model = _load(config, dtype)
    cache = model.new_cache()

    def feed(ids: np.ndarray) -> None:
        mx.eval(model.extend([cache], mx.array(ids), [len(ids)]))

    feed(next(random_ids(config, max(depth, WARM_UP_TOKENS))))
    texts = random_ids(config, pieces, piece)
    weight_bytes = count_parameters(config, active=True) * 4

    def measure() -> tuple[float, float]:
        cache.length = depth
        text = next(texts)
        rate = text.size / seconds(lambda: [feed(ids) for ids in text])
        return rate, rate * weight_bytes / 1e9

    measure()
    return measure


def scoring(config: ModelConfig) -> Measure:
    model = _load(config, "bf16")
    windows = random_ids(config, 1, config.context + 1)

    def measure() -> float:
        ids = next(windows)
        batch = Batch(mx.array(ids[:, :-1]), mx.array(ids[:, 1:]))
        return config.context / seconds(lambda: mx.eval(model.token_losses(batch)))

    measure()
    return measure


def _write_files(config: ModelConfig, dtype: ops.Dtype) -> None:
    model_file(config, dtype)
    twin_file(config, dtype)


def _beside_llama(
    name: str,
    job: str,
    ratio: float,
    config: ModelConfig,
    dtype: ops.Dtype,
    *,
    depth: int = 0,
    pieces: int,
    piece: int = 1,
) -> Row:
    work = config, dtype, depth, pieces, piece
    figures, rivals = [Figure(job, "tokens/s", ratio)], peers.llama_cpp(*work)
    if dtype == "f32":
        figures.append(Figure(f"{job}: weights read", "GB/s", 0.85))
        rivals = [*rivals, peers.MEMORY]
    ours = Contender("gabctl", partial(running, *work))
    return Row(name, figures, ours, rivals, partial(_write_files, config, dtype))


def rows() -> list[Row]:
    return [
        _beside_llama("prompt-q8", "Gab 1B, 512-token prompt, 8-bit", 2, GAB_1B, "q8", pieces=1, piece=512),
        Row(
            "eval-bf16",
            [Figure("Gab 1B, `eval` in bf16", "tokens/s", 1.5)],
            Contender("gabctl", partial(scoring, GAB_1B)),
            peers.pytorch_both_ways("bf16", "scoring", GAB_1B),
            partial(model_file, GAB_1B, "bf16"),
            rounds=3,
        ),
        _beside_llama("decode-q8", "Decode Gab 1B, 8-bit", 1.5, GAB_1B, "q8", pieces=64),
        _beside_llama("decode-q8-deep", "Decode Gab 1B, 8-bit, at depth 1,900", 2, GAB_1B, "q8", depth=1900, pieces=32),
        _beside_llama("decode-f32", "Decode Gab 1B, float32", 1, GAB_1B, "f32", pieces=32),
        _beside_llama("decode-q4", "Decode Gab 1B, 4-bit", 1, GAB_1B, "q4", pieces=96),
        _beside_llama("decode-narrow", "Decode width 320, 6 experts of 700, 8-bit", 1, NARROW, "q8", pieces=256),
        _beside_llama("decode-wide", "Decode width 1,024, 64 experts of 256, 8-bit", 1, WIDE, "q8", pieces=128),
    ]
