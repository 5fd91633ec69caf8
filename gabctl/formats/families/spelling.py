"""How a family's files spell a config and name its tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from gabctl.errors import InputError
from gabctl.formats.json_files import checked
from gabctl.model import ModelConfig, preset

Fields: TypeAlias = dict[str, Any]  # a `config.json`

_FIELDS = ModelConfig.__dataclass_fields__
_SIZES = "vocab", "dim", "layers", "heads", "hidden", "context"

# The keys that Transformers' decoders share, and Gab with them.
SHARED_KEYS = {
    "vocab": "vocab_size",
    "context": "max_position_embeddings",
    "dim": "hidden_size",
    "hidden": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "head_dim": "head_dim",
    "rope_theta": "rope_theta",
    "norm_epsilon": "rms_norm_eps",
    "dropout": "dropout",
}


@dataclass(frozen=True)
class Spelling:
    family: str  # in `model.FAMILIES`
    keys: Mapping[str, str]  # a field of `ModelConfig`, and its keys with spaces between. The first is written
    # A tensor's name in a file, and in `model.tensors`. Both leave out the block; N is an expert's or head's number.
    tensors: Mapping[str, str] = field(default_factory=dict)
    patterns: Mapping[str, str] = field(default_factory=dict)  # the same for names that are only read, as expressions
    # Reads what is more than one key for one field, and raises for what gabctl cannot run.
    read_rest: Callable[[Fields, str | Path], dict[str, Any]] = lambda fields, source: {}

    def read(self, fields: Fields, source: str | Path, sizes: Mapping[str, int] | None = None) -> ModelConfig:
        """`sizes` are known from the tensors."""
        values = self.read_rest(fields, source) | dict(sizes or {})
        for name, keys in self.keys.items():
            key = next((key for key in keys.split() if fields.get(key) is not None), None)
            if key and name not in values:
                values[name] = checked(fields[key], _FIELDS[name].type, f"{source}, {key}")  # type: ignore[arg-type]
            elif name in _SIZES and name not in values:
                raise InputError(f"{source} has no {keys.split()[0]}. Correct it, or copy it again.")
        try:
            return preset(values.pop("family", self.family), **values)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None

    def write(self, config: ModelConfig) -> Fields:
        unused = () if config.experts else ("experts", "experts_per_token")
        return {keys.split()[0]: getattr(config, name) for name, keys in self.keys.items() if name not in unused}
