"""Mixtral."""

from dataclasses import replace

from gabctl.formats.families.llama import EXPERT_KEYS, LLAMA

MIXTRAL = replace(
    LLAMA,
    family="mixtral",
    architecture="MixtralForCausalLM",
    keys={**LLAMA.keys, **EXPERT_KEYS},
    tensors={
        "block_sparse_moe.gate.weight": "mlp.router.weight",
        "block_sparse_moe.experts.N.w1.weight": "mlp.experts.gate_proj.weight",
        "block_sparse_moe.experts.N.w2.weight": "mlp.experts.down_proj.weight",
        "block_sparse_moe.experts.N.w3.weight": "mlp.experts.up_proj.weight",
    },
    defaults=LLAMA.defaults | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
)
