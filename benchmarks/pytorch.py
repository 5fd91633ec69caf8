"""The PyTorch peer: the model that `convert --to transformers` exports, holding gabctl's weights."""

from collections.abc import Mapping

import numpy as np
import torch

from gabctl.formats.transformers.configuration_gab import GabConfig
from gabctl.formats.transformers.modeling_gab import GabForCausalLM
from gabctl.model import ModelConfig


def build(config: ModelConfig, weights: Mapping[str, np.ndarray] | None = None) -> GabForCausalLM:
    """A float32 model with these weights, named as in `gabctl.model.tensors`, or with the published start."""
    model = GabForCausalLM(
        GabConfig(
            family=config.family,
            vocab_size=config.vocab,
            max_position_embeddings=config.context,
            hidden_size=config.dim,
            intermediate_size=config.hidden,
            num_hidden_layers=config.layers,
            num_attention_heads=config.heads,
            head_dim=config.head_dim,
            num_experts=config.experts,
            num_experts_per_tok=config.experts_per_token,
            dropout=config.dropout,
        )
    )
    for name, values in (weights or {}).items():
        parts = {name: values}
        if ".experts." in name:
            parts = {name.replace(".experts.", f".experts.{number}."): part for number, part in enumerate(values)}
        for part_name, part in parts.items():
            model.get_parameter(part_name).data.copy_(torch.from_numpy(part))
    return model
