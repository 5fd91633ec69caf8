"""Every format of model file. A new one is a module that defines a `Format`, and a line here."""

from collections.abc import Iterator
from pathlib import Path

from gabctl.errors import InputError
from gabctl.formats import flat, pytorch
from gabctl.formats.model_file import Format, ModelFile, RouterPlace
from gabctl.formats.safetensors import model as safetensors
from gabctl.model import ModelConfig
lazy from gabctl.formats.gguf.export import GGUF
lazy from gabctl.formats.mlx.export import MLX
lazy from gabctl.formats.ollama.export import OLLAMA
lazy from gabctl.formats.transformers.export import TRANSFORMERS

READABLE = [safetensors.SAFETENSORS, safetensors.SHARDS, flat.FLAT, safetensors.AUTHORS_CHECKPOINT, pytorch.PYTORCH]
MODEL_SUFFIXES = ", ".join(format.suffixes[0] for format in READABLE)


def _formats() -> Iterator[Format]:
    """The exporters come last, so that a search which ends before them does not import them."""
    yield from READABLE
    yield from (GGUF, TRANSFORMERS, OLLAMA, MLX)


def format_of(name: str | Path) -> Format | None:
    """The format that a file's name stands for."""
    return next((format for format in _formats() if str(name).lower().endswith(format.suffixes)), None)


def refuse_export(path: Path) -> None:
    """Raise if this is a file or folder of a format that gabctl only writes."""
    owners = [own for own in _formats() if not own.suffixes and own.owns(path)] if path.is_dir() else [format_of(path)]
    if any(format and format.holds for format in owners):
        raise InputError(
            f"gabctl writes exports like {path}, but does not read them. Name the model that it came from."
        )


def open_weights(path: Path, config: ModelConfig | None = None, router: RouterPlace | None = None) -> ModelFile:
    refuse_export(path)
    format = format_of(path)
    if format is None or format.open is None:
        raise InputError(f"{path} is not a model file: its name must end in one of {MODEL_SUFFIXES}.")
    return format.open(path, config, router)


def output_format(destination: Path, to: str | None = None) -> Format:
    """The format of the folder that `--to` names, or else of the file."""
    folders = {format.name: format for format in _formats() if not format.suffixes}
    chosen = folders.get(to) if to else format_of(destination)
    if chosen is None or chosen.write is None:
        suffixes = " or ".join(format.suffixes[0] for format in _formats() if format.write and format.suffixes)
        raise InputError(
            f"{f'--to {to}' if to else destination} names no format that gabctl writes. End the output in {suffixes}, "
            f"or pass --to {'|'.join(folders)} for a folder."
        )
    return chosen
