"""`config.json` in its published dialects, to and from `ModelConfig`."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from gabctl.errors import InputError
from gabctl.formats.memory_maps import refuse_stand_in
from gabctl.model import ModelConfig, family_of, preset

MODEL_TYPE = "gift_of_gab"
_MAX_JSON_BYTES = 100_000_000
_Parsed = TypeVar("_Parsed")
_Size = Annotated[int, msgspec.Meta(gt=0, le=2**24)]
_Layers = Annotated[int, msgspec.Meta(gt=0, le=512)]
_Experts = Annotated[int, msgspec.Meta(ge=0, le=1024)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


class ForeignModelError(InputError):
    """The config is not Gab's or WikiGPT's."""


class NoConfigError(InputError):
    """Neither the weights nor their folder tell the model's shape."""


class _Rope(msgspec.Struct):
    rope_theta: _Positive | None = None
    rope_type: Literal["default"] = "default"


class _Gab(msgspec.Struct):
    vocab_size: _Size
    max_position_embeddings: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Layers
    num_attention_heads: _Size
    head_dim: _Size | None = None
    rope_theta: _Positive = 10000.0
    rope_parameters: _Rope | None = None  # where Transformers moves `rope_theta` when it saves a config
    rms_norm_eps: _Positive = 1e-5
    num_experts: _Experts | None = None
    num_local_experts: _Experts | None = None
    num_experts_per_tok: _Experts | None = None
    family: Literal["gab", "wikigpt"] = "gab"
    dropout: float = 0.0


class _WikiGPT(msgspec.Struct):
    vocab_size: _Size
    n_layer: _Layers
    n_head: _Size
    n_embd: _Size
    block_size: _Size
    dropout: float = 0.0


class _Checkpoint(msgspec.Struct):
    vocab_size: _Size
    feature_dim: _Size
    num_heads: _Size
    num_blocks: _Layers
    context: _Size
    rope_base: _Positive = 10000.0


def parse_json(text: str | bytes, source: str | Path) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON ({error}). Correct it, or copy it again.") from None
    if not isinstance(fields, dict):
        raise InputError(f"{source} must hold a JSON object. Check that it is the right file.")
    return fields


def read_json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        text = file.read(_MAX_JSON_BYTES + 1)
    refuse_stand_in(path, text[:64])
    if len(text) > _MAX_JSON_BYTES:
        raise InputError(f"{path} is over {_MAX_JSON_BYTES:,} bytes, too large to describe a model.")
    return parse_json(text, path)


def checked(fields: object, kind: type[_Parsed], source: str | Path) -> _Parsed:
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{source}: {str(error).replace('`$.', '`')}. Correct it, or copy it again.") from None


def _config(source: str | Path, **fields: Any) -> ModelConfig:
    try:
        return preset(**{"family": "gab"} | fields)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _gab_config(fields: dict[str, Any], source: str | Path) -> ModelConfig:
    if not fields.get("mlp_bias", True) or fields.get("rope_style", "interleaved") != "interleaved":
        raise InputError(
            f"{source} describes the earlier Gab 100M (mlp_bias false, or a rope_style other than interleaved), "
            "which is another architecture. Use the current gszauer/Gab100M."
        )
    gab = checked(fields, _Gab, source)
    return _config(
        source,
        family=gab.family,
        vocab=gab.vocab_size,
        dim=gab.hidden_size,
        layers=gab.num_hidden_layers,
        heads=gab.num_attention_heads,
        hidden=gab.intermediate_size,
        context=gab.max_position_embeddings,
        experts=gab.num_experts or gab.num_local_experts or 0,
        experts_per_token=gab.num_experts_per_tok or 2,
        head_dim=gab.head_dim or 0,
        dropout=gab.dropout,
        rope_theta=(gab.rope_parameters and gab.rope_parameters.rope_theta) or gab.rope_theta,
        norm_epsilon=gab.rms_norm_eps,
    )


def parse_config(fields: dict[str, Any], source: str | Path) -> ModelConfig:
    kind = fields.get("model_type")
    if kind == MODEL_TYPE:
        return _gab_config(fields, source)
    # GPT-2 shares WikiGPT's key names, but names its type.
    if "n_embd" in fields and (kind is None or "wikigpt" in str(kind).lower()):
        wiki = checked(fields, _WikiGPT, source)
        return _config(
            source,
            family="wikigpt",
            vocab=wiki.vocab_size,
            dim=wiki.n_embd,
            layers=wiki.n_layer,
            heads=wiki.n_head,
            hidden=8 * wiki.n_embd // 3,
            context=wiki.block_size,
            dropout=wiki.dropout,
        )
    found = "has no model_type" if kind is None else f'describes a "{str(kind)[:40]}" model'
    raise ForeignModelError(f'{source} {found}. gabctl runs only Gab (model_type "{MODEL_TYPE}") and WikiGPT.')


def read_config(path: Path) -> ModelConfig:
    return parse_config(read_json(path), path)


def config_beside(weights: Path) -> ModelConfig:
    path = weights.with_name("config.json")
    if not path.exists():
        raise NoConfigError(f"{weights} does not say what shape it has. Put the model's config.json beside it.")
    return read_config(path)


def checkpoint_config(text: str, hidden: int, source: Path) -> ModelConfig:
    """The config in the metadata of the author's `.checkpoint`, which leaves the hidden size to the tensors."""
    place = f"the config in {source}"
    given = checked(parse_json(text, place), _Checkpoint, place)
    return _config(
        place,
        vocab=given.vocab_size,
        dim=given.feature_dim,
        layers=given.num_blocks,
        heads=given.num_heads,
        hidden=hidden,
        context=given.context,
        rope_theta=given.rope_base,
    )


def config_fields(config: ModelConfig) -> dict[str, Any]:
    """Gab's published keys, plus the two that WikiGPT needs."""
    mixture = {"num_experts": config.experts, "num_experts_per_tok": config.experts_per_token}
    return {
        "model_type": MODEL_TYPE,
        "family": family_of(config),
        "vocab_size": config.vocab,
        "max_position_embeddings": config.context,
        "hidden_size": config.dim,
        "intermediate_size": config.hidden,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "head_dim": config.head_dim,
        "rope_theta": config.rope_theta,
        "rms_norm_eps": config.norm_epsilon,
        "dropout": config.dropout,
        **(mixture if config.experts else {}),
    }
