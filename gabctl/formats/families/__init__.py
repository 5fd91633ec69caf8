"""`config.json` to and from `ModelConfig`. Each family's keys and tensor names are in a file of their own."""

import re
from pathlib import Path

from gabctl.formats.families import gab, granite, llama, mixtral, qwen, wikigpt
from gabctl.formats.families.spelling import Fields, MisfitError, Sizes, Spelling
from gabctl.formats.json_files import read_json
from gabctl.model import FAMILIES, GAB_1B, GAB_100M, WIKIGPT_25M, ModelConfig, family_of

SPELLINGS = [
    gab.GAB,
    gab.CHECKPOINT,
    wikigpt.WIKIGPT,
    llama.LLAMA,
    mixtral.MIXTRAL,
    qwen.QWEN2,
    qwen.QWEN3,
    qwen.QWEN3_MOE,
    granite.GRANITE,
    granite.GRANITE_MOE,
]
# The families that Transformers has too, by their `model_type`.
OPEN_FAMILIES = {spelling.family: spelling for spelling in SPELLINGS if spelling.architecture}


class NoConfigError(MisfitError):
    """Neither the weights nor their folder tell the model's shape."""


def _spelling_of(fields: Fields, source: str | Path, *, tensors_decide: bool) -> Spelling:
    kind = str(fields.get("model_type") or "")
    if spelling := OPEN_FAMILIES.get(kind):
        classes = fields.get("architectures") or []
        if classes and "ForCausalLM" not in str(classes):
            raise MisfitError(f"{source} describes {str(classes)[:80]}. Choose a {spelling.architecture} model.")
        return spelling
    if "gab" in re.split("[^a-z]", kind.lower()):
        return gab.GAB
    # WikiGPT's type is unconfirmed. GPT-2 shares most of its keys, but none of its tensor names.
    if "n_embd" in fields and (not kind or "wiki" in kind.lower() or (tensors_decide and "block_size" in fields)):
        return wikigpt.WIKIGPT
    found = f'describes a "{kind[:40]}" model' if kind else "has no model_type"
    raise MisfitError(f"{source} {found}. gabctl runs {', '.join(family.title for family in FAMILIES.values())}.")


def screen_config(fields: Fields, source: str | Path) -> Spelling:
    """Refuse a model that gabctl cannot run, whatever its tensors turn out to be."""
    spelling = _spelling_of(fields, source, tensors_decide=True)
    (spelling.read if spelling.architecture else spelling.read_rest)(fields, source, {})
    return spelling


def parse_config(fields: Fields, source: str | Path, measured: Sizes | None = None) -> ModelConfig:
    measured = measured or {}
    spelling = _spelling_of(fields, source, tensors_decide=bool(measured))
    for published in GAB_1B, GAB_100M, WIKIGPT_25M:
        if "vocab" in measured and all(getattr(published, name) == size for name, size in measured.items()):
            measured = {**measured, "heads": published.heads, "context": published.context}  # no tensor shows these
    return spelling.read(fields, source, measured)


def read_config(path: Path) -> ModelConfig:
    return parse_config(read_json(path), path)


def config_fields(config: ModelConfig, family: str | None = None) -> Fields:
    """`family` chooses among those that can express the config."""
    family = family or family_of(config)
    if family in OPEN_FAMILIES:
        return {"model_type": family, **OPEN_FAMILIES[family].write(config)}
    return {"model_type": gab.MODEL_TYPE, "family": family, **gab.GAB.write(config)}
