"""How a family's files spell a config and name its tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gabctl.errors import InputError
from gabctl.formats.json_files import checked
from gabctl.model import ModelConfig, preset

type Fields = dict[str, Any]  # a `config.json`
type Sizes = Mapping[str, int]  # fields of `ModelConfig` that a file's tensors show
# One tensor's name in `model.tensors`, or those of several that a file fuses along their rows.
type Names = str | tuple[str, ...]

_TYPES: dict[str, Any] = ModelConfig.__annotations__
_REQUIRED = "vocab", "dim", "layers", "heads", "hidden", "context"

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


class MisfitError(InputError):
    """A model's files are whole, but gabctl cannot match their config and tensors to a model that it runs."""


@dataclass(frozen=True)
class Spelling:
    family: str  # in `model.FAMILIES`
    keys: Mapping[str, str]  # a field of `ModelConfig`, and its keys with spaces between. The first is written
    # A tensor's name in a file, and in `model.tensors`. Both leave out the block; N is an expert's or head's number.
    tensors: Mapping[str, Names] = field(default_factory=dict)
    patterns: Mapping[str, Names] = field(default_factory=dict)  # the same for names that are only read, as regexes
    architecture: str = ""  # its class in Transformers, if it has one there
    defaults: Fields = field(default_factory=dict)  # of keys that a file leaves out
    # What is more than one key for one field. Reading raises for what gabctl cannot run.
    read_rest: Callable[[Fields, str | Path, Sizes], dict[str, Any]] = lambda fields, source, measured: {}
    write_rest: Callable[[ModelConfig], Fields] = lambda config: {}

    def read(self, fields: Fields, source: str | Path, measured: Sizes) -> ModelConfig:
        """A size that the config does not state is taken as it was `measured`."""
        fields = self.defaults | fields
        values = self.read_rest(fields, source, measured)
        for name, keys in self.keys.items():
            key = next((key for key in keys.split() if fields.get(key) is not None), None)
            if key and name not in values:
                values[name] = checked(fields[key], _TYPES[name], f"{source}, {key}")
            elif name in _REQUIRED and name not in values and name not in measured:
                raise InputError(f"{source} has no {keys.split()[0]} that gabctl can find. Add that key to it.")
        try:
            return preset(values.pop("family", self.family), **{**measured, **values})
        except InputError as error:
            raise InputError(f"{source}: {error}") from None

    def write(self, config: ModelConfig) -> Fields:
        unused = () if config.experts else ("experts", "experts_per_token")
        fields = {keys.split()[0]: getattr(config, name) for name, keys in self.keys.items() if name not in unused}
        return fields | self.write_rest(config)
