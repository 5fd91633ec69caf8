"""A model that is ready to run."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gabctl import ops
from gabctl.formats.adapters import adapted_weights
from gabctl.formats.memory_maps import release
from gabctl.formats.model_file import StoredModel, cast_releasing
from gabctl.formats.provenance import tuned_to_chat
from gabctl.formats.reader import open_model_file, own_vocabulary
from gabctl.formats.sources.model_name import find_model
from gabctl.model import ModelConfig, Transformer, tensors
from gabctl.tokenizer import Vocabulary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    transformer: Transformer
    vocabulary: Vocabulary
    path: Path
    sampling: Mapping[str, float] = field(default_factory=dict)  # its own defaults, by their names in `Settings`
    tuned_to_chat: bool | None = None  # None if that is not known

    @property
    def config(self) -> ModelConfig:
        return self.transformer.config


def _aligned(part: ops.Part, dtype: ops.Dtype | None) -> ops.Part:
    part = cast_releasing(part, dtype)
    if isinstance(part, np.ndarray) and not part.flags.aligned:  # after a safetensors header that was not padded
        aligned = part.copy("K")
        release(part)
        return aligned
    return part


def placed_weights(stored: StoredModel, dtype: ops.Dtype | None) -> dict[str, ops.Weight]:
    weights = dict(stored.weights)
    for name, tensor in tensors(stored.config).items():
        weight, wanted = weights[name], stored.cast_to(dtype) if tensor.is_matrix else None
        if tensor.stacked and (wanted or isinstance(weight, tuple)):
            weights[name] = tuple(_aligned(weight[e], wanted) for e in range(stored.config.experts))
        elif not isinstance(weight, tuple):
            weights[name] = _aligned(weight, wanted)
    return {name: ops.place(weight) for name, weight in weights.items()}


def runnable(
    stored: StoredModel, dtype: ops.Dtype | None = None, adapters: Mapping[str, np.ndarray] | None = None
) -> Transformer:
    """On the current device. It computes in float32 only if its matrices are float32."""
    owned = {name: ops.own(array) for name, array in (adapters or {}).items()}
    placed = adapted_weights(placed_weights(stored, dtype), owned)
    stored.check()  # of what was just cast, or copied to a GPU
    return Transformer(stored.config, placed, "f32" if (dtype or stored.dtype) == "f32" else "bf16", stored.check)


def load_model(name: str | Path | None, dtype: ops.Dtype | None = None) -> LoadedModel:
    """A model ready to run on the current device, with its matrices in `dtype` or as they are stored."""
    path = find_model(name)
    file = open_model_file(path)
    vocabulary = own_vocabulary(file)
    stored, adapters = file.unmerged() if file.unmerged else (file.stored(), {})
    if dtype == "q4" != stored.dtype:
        log.warning(
            "--dtype q4 on loading rounds without calibration, which loses several times more. "
            "Use --dtype q8, or make a calibrated file once with `gabctl convert MODEL q4.safetensors --dtype q4`."
        )
    return LoadedModel(runnable(stored, dtype, adapters), vocabulary, path, file.sampling, tuned_to_chat(file))
