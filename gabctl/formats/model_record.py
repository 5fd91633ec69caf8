"""gabctl's own description of a model: in a safetensors file's metadata, or beside a flat file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from gabctl.errors import check_version
from gabctl.formats.families import config_fields, parse_config
from gabctl.formats.json_files import checked
from gabctl.formats.model_file import Provenance, RouterPlace, StoredModel
from gabctl.model import ModelConfig
from gabctl.tokenizer import Vocabulary, parse_vocabulary

VERSION = 1


class _Version(msgspec.Struct):
    version: int


class _Fields(msgspec.Struct, omit_defaults=True):
    version: int
    config: dict[str, Any]
    router: RouterPlace | None = None
    provenance: Provenance | None = None
    vocabulary: dict[str, Any] | None = None


@dataclass(frozen=True)
class Record:
    """The default one stands for a file that gabctl did not write."""

    config: ModelConfig | None = None
    vocabulary: Vocabulary | None = None
    provenance: Provenance = field(default_factory=Provenance)
    router: RouterPlace | None = None


def record_text(stored: StoredModel, router: RouterPlace | None = None) -> str:
    vocabulary = None if stored.vocabulary is None else json.loads(stored.vocabulary.to_json())
    provenance = None if stored.provenance == Provenance() else stored.provenance
    fields = _Fields(VERSION, config_fields(stored.config), router, provenance, vocabulary)
    return json.dumps(msgspec.to_builtins(fields), separators=(",", ":"))


def parse_record(fields: dict[str, Any], source: Path) -> Record:
    check_version(source, checked(fields, _Version, source).version, VERSION)
    record = checked(fields, _Fields, source)
    vocabulary = None if record.vocabulary is None else parse_vocabulary(json.dumps(record.vocabulary), str(source))
    return Record(parse_config(record.config, source), vocabulary, record.provenance or Provenance(), record.router)
