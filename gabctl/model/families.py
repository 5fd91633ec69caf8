"""Architectures as presets of the config's features. The transformer never asks which one it is."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from gabctl.errors import InputError
from gabctl.model.config import ModelConfig

# What every family leaves to the model. All other fields of the config are features.
SHAPE = (
    *("vocab", "dim", "layers", "heads", "hidden", "context", "experts", "experts_per_token"),
    *("head_dim", "dropout", "rope_theta", "norm_epsilon"),
)


@dataclass(frozen=True)
class Family:
    title: str
    features: dict[str, Any] = field(default_factory=dict)  # where it differs from the config's defaults
    options: tuple[str, ...] = ()  # features that each model of the family chooses for itself
    mixture: bool | None = False  # None if there are both dense models and mixtures

    def objection(self, config: ModelConfig) -> str | None:
        """Why this family cannot express the config, if it cannot."""
        if self.mixture not in (None, bool(config.experts)):
            kind, way_out = ("a mixture", "above 0") if self.mixture else ("dense", "to 0")
            return f"{self.title} is {kind}. Set the model's experts {way_out}."
        fixed = {feature.name: feature.default for feature in fields(config)} | {"kv_heads": config.heads}
        for name, value in (fixed | self.features).items():
            if name not in (*SHAPE, *self.options) and getattr(config, name) != value:
                return f"{self.title}'s {name} is always {value}. Leave it out, or choose another family."
        return None


_LLAMA = Family(
    "Llama",
    {"activation": "swiglu", "up_bias": False, "rope_interleaved": False},
    ("kv_heads", "tied_embeddings", "rope_scaling"),
)
_QWEN3 = replace(_LLAMA, title="Qwen3", features=_LLAMA.features | {"qk_norm": True})
_MULTIPLIERS = "attention_scale", "embedding_multiplier", "residual_multiplier", "logits_divisor"
_GRANITE = replace(_LLAMA, title="Granite", options=(*_LLAMA.options, *_MULTIPLIERS))
_WIKIGPT = {
    "norm": "layer",
    "activation": "swiglu",
    "up_bias": False,
    "attention_output_bias": True,
    "tied_embeddings": False,
}

# The open families go by their `model_type` in Transformers.
FAMILIES = {
    "gab": Family("Gab", mixture=None),
    "wikigpt": Family("WikiGPT", _WIKIGPT),
    "llama": _LLAMA,
    "mixtral": replace(_LLAMA, title="Mixtral", mixture=True),
    "qwen2": replace(_LLAMA, title="Qwen2", features=_LLAMA.features | {"qkv_bias": True}),
    "qwen3": _QWEN3,
    "qwen3_moe": replace(_QWEN3, title="Qwen3-MoE", options=(*_QWEN3.options, "normalize_top_k"), mixture=True),
    "granite": _GRANITE,
    "granitemoe": replace(_GRANITE, title="Granite MoE", mixture=True),
}


def preset(family: str, **values: Any) -> ModelConfig:
    """A config of this family, from its shape and any of the family's options."""
    config = ModelConfig(**FAMILIES[family].features | values)
    if objection := FAMILIES[family].objection(config):
        raise InputError(objection)
    return config


def family_of(config: ModelConfig) -> str:
    """The first family that can express a config. A Granite whose multipliers do nothing is a Llama."""
    for name, family in FAMILIES.items():
        if not family.objection(config):
            return name
    raise InputError(f"no family ({', '.join(FAMILIES)}) has this model's features, so no file can describe it.")


GAB_1B = preset("gab", vocab=20_000, dim=768, layers=13, heads=12, hidden=1536, experts=32, context=2048)
GAB_100M = preset("gab", vocab=10_000, dim=768, layers=13, heads=12, hidden=3072, context=2048)
WIKIGPT_25M = preset("wikigpt", vocab=283, dim=512, layers=8, heads=8, hidden=1365, context=512, dropout=0.1)
