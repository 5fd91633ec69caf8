"""Granite and Granite MoE."""

from dataclasses import replace

from gabctl.formats.families.llama import EXPERT_KEYS, LLAMA

GRANITE = replace(
    LLAMA,
    family="granite",
    architecture="GraniteForCausalLM",
    keys={
        **LLAMA.keys,
        "attention_scale": "attention_multiplier",
        "embedding_multiplier": "embedding_multiplier",
        "residual_multiplier": "residual_multiplier",
        "logits_divisor": "logits_scaling",
    },
    defaults=LLAMA.defaults | {"attention_multiplier": 1.0},
    write_rest=lambda config: (
        LLAMA.write_rest(config) | {"attention_multiplier": config.attention_scale or config.head_dim**-0.5}
    ),
)
GRANITE_MOE = replace(
    GRANITE,
    family="granitemoe",
    architecture="GraniteMoeForCausalLM",
    keys={**GRANITE.keys, **EXPERT_KEYS},
    tensors={
        "block_sparse_moe.router.layer.weight": "mlp.router.weight",
        "block_sparse_moe.input_linear.weight": ("mlp.experts.gate_proj.weight", "mlp.experts.up_proj.weight"),
        "block_sparse_moe.output_linear.weight": "mlp.experts.down_proj.weight",
    },
)
