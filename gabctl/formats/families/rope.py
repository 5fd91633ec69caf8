"""RoPE in a config: `rope_theta` and `rope_scaling`, or the `rope_parameters` that hold both since Transformers 5."""

from pathlib import Path
from typing import Any

import msgspec

from gabctl.errors import InputError
from gabctl.formats.families.spelling import Fields
from gabctl.formats.json_files import checked
from gabctl.model import ModelConfig, RopeScaling
from gabctl.model.config import Positive, Size


class _Plain(msgspec.Struct, kw_only=True):
    rope_theta: Positive | None = None


class _Llama3(_Plain):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Size


def read_rope(fields: Fields, source: str | Path) -> dict[str, Any]:
    key = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    place = f"{source}, {key}"
    given = checked(fields.get(key) or {}, dict[str, Any], place)
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise InputError(
            f'{source} sets {key} to the type "{str(kind)[:40]}", which gabctl does not implement. '
            'Choose a model with plain or "llama3" RoPE.'
        )
    if given.get("partial_rotary_factor", 1) != 1 or any(isinstance(value, dict) for value in given.values()):
        raise InputError(
            f"{source} sets {key} to a partial_rotary_factor or to a RoPE for each kind of layer, which gabctl does "
            "not implement. Choose another model."
        )
    theta = checked(given, _Plain, place).rope_theta
    values: dict[str, Any] = {"rope_theta": theta} if theta else {}
    if kind == "llama3":
        original = "original_max_position_embeddings"
        length = fields.get(original) or given.get(original) or fields.get("max_position_embeddings")
        rope = checked(given | {original: length}, _Llama3, place)
        if rope.low_freq_factor >= rope.high_freq_factor:
            raise InputError(f"{place}: high_freq_factor must be above low_freq_factor. Correct it, or copy it again.")
        factors = rope.factor, rope.low_freq_factor, rope.high_freq_factor
        values["rope_scaling"] = RopeScaling(*factors, rope.original_max_position_embeddings)
    return values


def write_rope_scaling(config: ModelConfig) -> Fields:
    """In the older spelling, which every version of Transformers reads."""
    if config.rope_scaling is None:
        return {}
    scaling = {
        "rope_type": "llama3",
        "factor": config.rope_scaling.factor,
        "low_freq_factor": config.rope_scaling.low_frequency_factor,
        "high_freq_factor": config.rope_scaling.high_frequency_factor,
        "original_max_position_embeddings": config.rope_scaling.original_context,
    }
    return {"rope_scaling": scaling}
