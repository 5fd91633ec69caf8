"""LoRA's adapters in a file of their own, which names the model that they go on.

For a tensor NAME of the model, the adapters hold `NAME.expand` and `NAME.reduce`, whose product is added to it, or
`NAME` itself, which takes its place.
"""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from gabctl import ops
from gabctl.errors import InputError
from gabctl.formats.memory_maps import release, row_major
from gabctl.formats.model_file import Base, ModelFile, Pieces, StoredModel, file_name, parts
from gabctl.formats.model_record import record_text
from gabctl.formats.safetensors.model import RECORD_KEY, write_safetensors
from gabctl.formats.safetensors.tensor_file import write_tensors
from gabctl.mapped import guard
from gabctl.model import ModelConfig, tensors

type Adapters = Mapping[str, np.ndarray]


def fingerprint(model: StoredModel) -> str:
    """Equal for the same values, in any file format."""
    checksum = 0
    for _, part, _ in parts(model, None):
        checksum = zlib.crc32(row_major(ops.to_float32(part)).data, checksum)
        release(part)
    model.check()
    return f"{checksum:08x}"


def write_adapters(
    path: Path, base: StoredModel, adapters: Adapters, *, base_path: Path, base_fingerprint: str
) -> None:
    """`base` gives the config, the vocabulary and the rest of the record. Its weights are not read."""
    record = record_text(base, base=Base(str(base_path.absolute()), base_fingerprint))
    write_tensors(path, adapters, {RECORD_KEY: record})


def _merged(name: str, weight: np.ndarray, adapters: Adapters) -> np.ndarray:
    weight = adapters.get(name, weight)
    if f"{name}.expand" not in adapters:
        return weight
    merged = row_major(weight) + np.matmul(adapters[f"{name}.expand"], adapters[f"{name}.reduce"])
    release(weight)
    return merged


def write_merged(path: Path, base: StoredModel, adapters: Adapters) -> None:
    """Add the adapters to the base, a matrix at a time, in float32: a quantised base's rounding would erase them."""
    by_expert: dict[str, np.ndarray] = {}
    for name, array in adapters.items():
        by_expert |= {file_name(name, e): own for e, own in enumerate(array)} if ".experts." in name else {name: array}
    write_safetensors(path, base, "f32", adjust=lambda name, weight: _merged(name, weight, by_expert))


def adapted_weights(frozen: Mapping[str, ops.Weight], adapters: Mapping[str, ops.Weight]) -> dict[str, ops.Weight]:
    """A model's weights with the adapters on them, unmerged."""
    weights = {name: adapters.get(name, weight) for name, weight in frozen.items()}
    for name in weights:
        if f"{name}.expand" in adapters:
            weights[name] = ops.Adapted(weights[name], adapters[f"{name}.reduce"], adapters[f"{name}.expand"])
    return weights


def _check_shapes(path: Path, config: ModelConfig, adapters: Adapters) -> None:
    shapes = {}
    for name, tensor in tensors(config).items():
        shapes[name] = tensor.shape
        reduce = adapters.get(f"{name}.reduce")
        if tensor.is_matrix and reduce is not None and reduce.ndim > 1 and f"{name}.expand" in adapters:
            (*stack, outputs, inputs), rank = tensor.shape, reduce.shape[-2]
            shapes |= {f"{name}.reduce": (*stack, rank, inputs), f"{name}.expand": (*stack, outputs, rank)}
    for name, array in adapters.items():
        if array.shape != shapes.get(name) or array.dtype != np.float32:
            raise InputError(f"{path}: {name[:100]} is no adapter of its model. Copy the checkpoint again.")


def with_base(file: ModelFile, open_weights: Callable[[Path], ModelFile], above: tuple[Base, ...] = ()) -> ModelFile:
    """A file of adapters as a whole model. Its base is opened only when weights are asked for.

    `above` are the bases that led to this file: adapters that were copied over one of them make a circle.
    """
    path, base = file.files[0], file.base
    assert base is not None

    def unmerged() -> tuple[StoredModel, Adapters]:
        mapped = {name: np.asarray(array) for name, array in file.pieces().items()}
        adapters = {name: array.copy() for name, array in mapped.items()}
        guard(mapped.values())()
        _check_shapes(path, file.config, adapters)
        there = open_weights(Path(base.path)) if Path(base.path).exists() else None
        if there and base not in above:
            stored = (with_base(there, open_weights, (*above, base)) if there.base else there).stored()
            if tensors(stored.config) == tensors(file.config) and fingerprint(stored) == base.fingerprint:
                return stored, adapters
        raise InputError(
            f"{path} holds adapters for {base.path}, which {'has changed' if there else 'is gone'}. "
            "Put that model back. A finished run's model stands alone."
        )

    def merged() -> Pieces:
        stored, adapters = unmerged()
        pieces: Pieces = {}
        for name, weight in stored.weights.items():
            pieces[name] = _merged(name, ops.to_float32(weight), adapters)
            release(weight)
        stored.check()
        return pieces

    return replace(file, files=(*file.files, Path(base.path)), pieces=merged, unmerged=unmerged)
