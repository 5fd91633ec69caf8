"""Gab 1B on a GPU, where there is one."""

from functools import partial

from benchmarks import peers
from benchmarks.harness import Contender, Figure, Measure, Row, seconds
from benchmarks.models import model_file, random_ids
from benchmarks.training import training
from gabctl import ops
from gabctl.model import GAB_1B, ModelConfig

_TOKENS = 128


def generating(config: ModelConfig, tokens: int, device: ops.Device) -> Measure:
    """Sampling included, as in Transformers' `generate`."""
    from gabctl.formats import load_model
    from gabctl.infer.engine import Engine
    from gabctl.infer.reply import Reply
    from gabctl.infer.settings import Settings

    ops.use_device(device)
    model = load_model(str(model_file(config, "bf16")))
    engine, prompts = Engine(model.transformer, model.vocabulary), random_ids(config, 1)

    def measure() -> float:
        reply = Reply(model.vocabulary, next(prompts).tolist(), Settings(speculate=False, top_p=1, max_tokens=tokens))
        took = seconds(lambda: list(engine.stream(reply)))
        return len(reply.tokens) / took

    measure()
    return measure


def rows() -> list[Row]:
    if not ops.gpu_available():
        return []
    step = GAB_1B, 16, 512, 3, "gpu", "bf16"
    reply = GAB_1B, _TOKENS, "gpu"
    return [
        Row(
            "gpu-train",
            [Figure("Train Gab 1B on the GPU", "tokens/s", 1)],
            Contender("gabctl", partial(training, *step)),
            [
                *peers.pytorch_both_ways("bf16", "training", *step),
                peers.pytorch("PyTorch bf16 compiled, batched experts", "training", *step, True, True),
            ],
            in_turn=True,
        ),
        Row(
            "gpu-decode",
            [Figure("Decode Gab 1B in bf16 on the GPU", "tokens/s", 2)],
            Contender("gabctl", partial(generating, *reply)),
            [peers.pytorch("Transformers", "generating", *reply)],
            partial(model_file, GAB_1B, "bf16"),
        ),
    ]
