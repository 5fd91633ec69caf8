"""What rounding costs on trained models: a file's size, and how far its predictions lie from float32's.

The reference is Transformers in float32. Each engine reads the text as it reads a prompt, so whatever it does to the
activations and the cache counts too.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
lazy import torch
lazy from transformers import AutoModelForCausalLM

from benchmarks import llama
from benchmarks.harness import Contender, Figure, Measure, Row
from benchmarks.open_models import TRAINED, OpenModel
from benchmarks.workloads import PROMPT
from gabctl import ops
from gabctl.files import write_whole
lazy from gabctl.formats import load_model

_WINDOWS = 4


def _windows(model: OpenModel) -> np.ndarray:
    """Spread over the text."""
    ids = model.text_ids()
    return np.stack([part[:PROMPT] for part in np.array_split(ids, _WINDOWS)])


def _logprobs(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def divergence(reference: np.ndarray, logits: np.ndarray) -> float:
    """The mean over positions of KL(reference ‖ other), in nats, from both sides' logits."""
    p, q = _logprobs(reference), _logprobs(logits)
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())


def _reference(model: OpenModel) -> np.ndarray:
    if not (path := model.path("logits.npy")).exists():
        network = AutoModelForCausalLM.from_pretrained(model.folder(), dtype=torch.float32)
        with torch.inference_mode(), write_whole(path, sync=False) as file:
            np.save(file, network(torch.tensor(_windows(model)), use_cache=False).logits.numpy())
    return np.load(path, mmap_mode="r")


def _cost(model: OpenModel, path: Path, logits: Callable[[np.ndarray], np.ndarray]) -> Measure:
    pairs = list(zip(_reference(model), _windows(model), strict=True))
    size = {"size": path.stat().st_size / 1e6}
    return lambda: {"value": sum(divergence(wanted, logits(ids)) for wanted, ids in pairs) / len(pairs)} | size


def _in_gabctl(model: OpenModel, dtype: str) -> Measure:
    ops.use_device("cpu")
    transformer = load_model(path := model.rounded(dtype)).transformer

    def logits(ids: np.ndarray) -> np.ndarray:
        return np.array(transformer.extend([transformer.new_cache()], mx.array(ids), [len(ids)], every_place=True))

    return _cost(model, path, logits)


def _in_llama(model: OpenModel, kind: str) -> Measure:
    context = llama.Context(path := model.gguf(kind), llama.Flags(), PROMPT)

    def logits(ids: np.ndarray) -> np.ndarray:
        context.keep(0)
        return context.logits((token, 0, position) for position, token in enumerate(ids.tolist()))

    return _cost(model, path, logits)


def _write_files(model: OpenModel, dtype: str, kind: str) -> None:
    _reference(model)
    model.rounded(dtype)
    model.gguf(kind)


def _row(model: OpenModel, dtype: str, kind: str, share: float) -> Row:
    figures = [Figure(f"{model.title}, `{dtype}`: KL divergence", "nats", share=share)]
    if dtype == "q4":
        figures.append(Figure(f"{model.title}, `{dtype}`: the file", "MB", share=1, quantity="size"))
    ours, peer = Contender("gabctl", partial(_in_gabctl, model, dtype)), partial(_in_llama, model, kind)
    setup = partial(_write_files, model, dtype, kind)
    return Row(f"kl-{dtype}-{model.name}", figures, ours, [Contender(kind, peer)], setup, rounds=1)


def rows() -> list[Row]:
    return [_row(model, *beside) for model in TRAINED for beside in (("q8", "Q8_0", 1.5), ("q4", "Q4_K_M", 0.7))]
