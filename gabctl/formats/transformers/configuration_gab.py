"""The Transformers config of Gab's mixture of experts, dense Gab and WikiGPT."""

from typing import Any

from transformers import PreTrainedConfig


class GabConfig(PreTrainedConfig):
    """The defaults are Gab 100M's shape. `num_experts` above 0 makes a mixture; the last three apply in training."""

    model_type = "gift_of_gab"

    family: str = "gab"  # or "wikigpt"
    vocab_size: int = 10_000
    max_position_embeddings: int = 2048
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 13
    num_attention_heads: int = 12
    head_dim: int = 0  # 0 shares the hidden size among the heads
    num_experts: int = 0
    num_experts_per_tok: int = 2
    rope_theta: float = 10000.0
    rms_norm_eps: float = 1e-5  # also the epsilon of WikiGPT's LayerNorm
    dropout: float = 0.0
    use_cache: bool = True
    output_router_logits: bool = False
    pad_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    capacity_factor: float = 1.25  # 0 drops nothing
    router_aux_loss_coef: float = 0.01
    router_z_loss_coef: float = 0.001

    def __post_init__(self, **kwargs: Any) -> None:
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        super().__post_init__(**kwargs | {"tie_word_embeddings": self.family == "gab"})
