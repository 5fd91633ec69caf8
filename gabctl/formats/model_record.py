"""gabctl's own description of a model: in a safetensors file's metadata, or beside a flat file."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from gabctl.errors import InputError, check_version
from gabctl.formats.families import OPEN_FAMILIES, config_fields, parse_config
from gabctl.formats.model_file import Base, ModelFile, Origin, Provenance, RouterPlace, Sampling, StoredModel
from gabctl.model import ModelConfig
from gabctl.tokenizer import BytePairs, Characters, parse_vocabulary

# Version 2 added the open families, their tokenizers and sampling defaults, adapters and calibration. A model that
# needs none of these is still written as version 1, which every release reads.
VERSION = 2


class _Version(msgspec.Struct):
    version: int


class _Fields(msgspec.Struct, omit_defaults=True):
    version: int
    config: dict[str, Any]
    router: RouterPlace | None = None
    provenance: Provenance = Provenance()
    origin: Origin | None = None
    sampling: Sampling = Sampling()
    base: Base | None = None
    calibration: str = ""
    vocabulary: msgspec.Raw = msgspec.Raw(b"null")  # megabytes, which only the tokenizer parses


@dataclass(frozen=True)
class Record:
    source: Path
    config: ModelConfig
    fields: _Fields

    def describe(self, file: ModelFile) -> ModelFile:
        """The file with all that the record says of it, apart from its shape."""
        fields, text = self.fields, bytes(self.fields.vocabulary)
        return replace(
            file,
            has_record=True,
            vocabulary=None if text == b"null" else parse_vocabulary(text, self.source),
            provenance=fields.provenance,
            origin=fields.origin,
            sampling=msgspec.to_builtins(fields.sampling),
            base=fields.base,
            calibration=fields.calibration if file.dtype == "q4" else "",
        )


def record_text(stored: StoredModel, router: RouterPlace | None = None, base: Base | None = None) -> str:
    config, vocabulary = config_fields(stored.config), stored.vocabulary
    pretrained = not isinstance(vocabulary, BytePairs | Characters | None)
    newer = {"sampling": dict(stored.sampling), "base": base, "calibration": stored.calibration}
    version = 2 if config["model_type"] in OPEN_FAMILIES or pretrained or any(newer.values()) else 1
    optional = {"router": router, "provenance": msgspec.to_builtins(stored.provenance), "origin": stored.origin}
    optional |= newer
    fields = msgspec.to_builtins({"version": version, "config": config} | {k: v for k, v in optional.items() if v})
    if vocabulary is not None:
        fields["vocabulary"] = json.loads(vocabulary.to_json())
    return json.dumps(fields, separators=(",", ":"))


def parse_record(text: str, source: Path) -> Record:
    try:
        check_version(source, msgspec.json.decode(text, type=_Version).version, VERSION)
        fields = msgspec.json.decode(text, type=_Fields)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise InputError(f"gabctl's record in {source} is damaged ({error}). Copy it again.") from None
    return Record(source, parse_config(fields.config, source), fields)
