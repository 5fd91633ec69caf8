"""Low-rank adapters on attention and on every expert, over a frozen model."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gabctl import ops
from gabctl.formats import StoredModel, write_safetensors
from gabctl.formats.memory_maps import release, row_major
from gabctl.formats.model_file import cast_releasing, expert_part, file_name
from gabctl.model import ModelConfig, Tensor, tensors
from gabctl.train.optimizers import Shapes
from gabctl.train.settings import LoraSettings
from gabctl.train.start import trainable
from gabctl.train.step import Assemble


def _adapted(config: ModelConfig) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors(config).items() if tensor.role in ("attention", "feed_forward")}


def adapter_shapes(config: ModelConfig, settings: LoraSettings) -> Shapes:
    """All that is trained. A tensor under its own name takes the frozen one's place."""
    rank, whole = settings.rank, ("embedding", "output") if settings.embedding else ()
    shapes = {name: tensor.shape for name, tensor in tensors(config).items() if tensor.role in whole}
    for name, tensor in _adapted(config).items():
        *stack, outputs, inputs = tensor.shape
        shapes |= {f"{name}.reduce": (*stack, rank, inputs), f"{name}.expand": (*stack, outputs, rank)}
    return shapes


def initial_adapters(base: StoredModel, shapes: Shapes, seed: int) -> ops.Tree:
    """`expand` starts at zero, so the first model is the frozen one."""
    random, adapters = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        bound = shape[-1] ** -0.5 if name.endswith(".reduce") else 0
        adapters[name] = trainable(base.weights[name] if name in base.weights else random.uniform(-bound, bound, shape))
    return adapters


def _narrowed(weight: ops.Stored, tensor: Tensor) -> ops.Stored:
    """In bf16, to which every product would round it anyway."""
    if isinstance(weight, tuple) or tensor.stacked:
        return tuple(cast_releasing(expert_part(weight, expert), "bf16") for expert in range(tensor.shape[0]))
    return cast_releasing(weight, "bf16")


def adapting(base: StoredModel, precision: ops.Precision) -> Assemble:
    """Place the frozen weights, and return what puts adapters on them."""
    adapted, frozen = _adapted(base.config), {}
    for name, weight in base.weights.items():
        narrow = name in adapted and precision == "bf16" and ops.dtype_of(weight) == "f32"
        frozen[name] = ops.place(_narrowed(weight, adapted[name]) if narrow else weight)

    def assemble(adapters: ops.Tree) -> dict[str, ops.Weight]:
        weights = {name: adapters.get(name, weight) for name, weight in frozen.items()}
        return weights | {
            name: ops.Adapted(frozen[name], adapters[f"{name}.reduce"], adapters[f"{name}.expand"]) for name in adapted
        }

    return assemble


def write_merged(path: Path, base: StoredModel, adapters: Mapping[str, np.ndarray]) -> None:
    """Add the adapters to the base, a matrix at a time, in float32: a quantised base's rounding would erase them."""
    pairs: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for name, tensor in _adapted(base.config).items():
        expand, reduce = adapters[f"{name}.expand"], adapters[f"{name}.reduce"]
        if tensor.stacked:
            pairs |= {file_name(name, expert): pair for expert, pair in enumerate(zip(expand, reduce, strict=True))}
        else:
            pairs[name] = expand, reduce

    def merge(name: str, weight: np.ndarray) -> np.ndarray:
        if name not in pairs:
            return adapters.get(name, weight)
        merged = row_major(weight) + np.matmul(*pairs[name])
        release(weight)
        return merged

    write_safetensors(path, base, "f32", adjust=merge)
