"""A model's shape."""

from dataclasses import dataclass
from typing import Literal

from gabctl.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: Literal["gab", "wikigpt"] = "gab"
    vocab: int
    dim: int
    layers: int
    heads: int
    hidden: int
    context: int
    experts: int = 0  # 0 is dense
    experts_per_token: int = 2
    head_dim: int = 0  # 0 becomes dim / heads
    dropout: float = 0.0
    rope_theta: float = 10000.0
    norm_epsilon: float = 1e-5

    def __post_init__(self) -> None:
        for name in "vocab", "dim", "layers", "heads", "hidden", "context", "experts_per_token", "rope_theta":
            if not getattr(self, name) > 0:
                raise InputError(f"the model's {name} must be above 0, not {getattr(self, name)}.")
        if not self.head_dim:
            if self.dim % self.heads:
                raise InputError(f"the model's dim ({self.dim}) must be a multiple of its heads ({self.heads}).")
            object.__setattr__(self, "head_dim", self.dim // self.heads)
        if self.head_dim % 2 or self.head_dim < 0:
            raise InputError(f"RoPE turns pairs of channels, so the head size must be even, not {self.head_dim}.")
        if self.experts and self.experts < self.experts_per_token:
            raise InputError(f"experts must be 0 (dense) or at least experts_per_token ({self.experts_per_token}).")
        if self.experts and self.family == "wikigpt":
            raise InputError("WikiGPT is dense. Set the model's experts to 0.")
        if not 0 <= self.dropout < 1:
            raise InputError(f"the model's dropout must be at least 0 and below 1, not {self.dropout}.")
        if self.dropout and self.experts:
            raise InputError("a mixture of experts has no dropout. Set the model's dropout to 0.")


GAB_1B = ModelConfig(vocab=20_000, dim=768, layers=13, heads=12, hidden=1536, experts=32, context=2048)
GAB_100M = ModelConfig(vocab=10_000, dim=768, layers=13, heads=12, hidden=3072, context=2048)
WIKIGPT_25M = ModelConfig(
    family="wikigpt", vocab=283, dim=512, layers=8, heads=8, hidden=1365, context=512, dropout=0.1
)
