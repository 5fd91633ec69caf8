"""`config.json` to and from `ModelConfig`. Each family's keys and tensor names are in a file of their own."""

from pathlib import Path

from gabctl.errors import InputError
from gabctl.formats.families.gab import CHECKPOINT, GAB, MODEL_TYPE
from gabctl.formats.families.spelling import Fields
from gabctl.formats.families.wikigpt import WIKIGPT
from gabctl.formats.json_files import read_json
from gabctl.model import ModelConfig, family_of

SPELLINGS = GAB, CHECKPOINT, WIKIGPT


class ForeignModelError(InputError):
    """The config is of an architecture that gabctl does not run."""


class NoConfigError(InputError):
    """Neither the weights nor their folder tell the model's shape."""


def parse_config(fields: Fields, source: str | Path) -> ModelConfig:
    kind = fields.get("model_type")
    if kind == MODEL_TYPE:
        return GAB.read(fields, source)
    # GPT-2 shares WikiGPT's key names, but names its type.
    if "n_embd" in fields and (kind is None or "wikigpt" in str(kind).lower()):
        return WIKIGPT.read(fields, source)
    found = "has no model_type" if kind is None else f'describes a "{str(kind)[:40]}" model'
    raise ForeignModelError(f'{source} {found}. gabctl runs only Gab (model_type "{MODEL_TYPE}") and WikiGPT.')


def read_config(path: Path) -> ModelConfig:
    return parse_config(read_json(path), path)


def config_beside(weights: Path) -> ModelConfig:
    path = weights.with_name("config.json")
    if not path.exists():
        raise NoConfigError(f"{weights} does not say what shape it has. Put the model's config.json beside it.")
    return read_config(path)


def config_fields(config: ModelConfig) -> Fields:
    return {"model_type": MODEL_TYPE, "family": family_of(config), **GAB.write(config)}
