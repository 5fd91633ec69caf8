"""Qwen2 (and 2.5), Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from gabctl.formats.families.llama import EXPERT_KEYS, LLAMA

QWEN2 = replace(
    LLAMA,
    family="qwen2",
    architecture="Qwen2ForCausalLM",
    defaults=LLAMA.defaults | {"num_key_value_heads": 32, "use_sliding_window": False, "sliding_window": 4096},
)
QWEN3 = replace(QWEN2, family="qwen3", architecture="Qwen3ForCausalLM", defaults=QWEN2.defaults | {"head_dim": 128})
QWEN3_MOE = replace(
    QWEN2,
    family="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    keys={
        **LLAMA.keys,
        **EXPERT_KEYS,
        "experts": "num_experts num_local_experts",
        "hidden": "moe_intermediate_size",
        "normalize_top_k": "norm_topk_prob",
    },
    tensors={"mlp.gate.weight": "mlp.router.weight"},
    defaults=QWEN2.defaults | {"num_key_value_heads": 4, "num_experts_per_tok": 8, "norm_topk_prob": False},
)
