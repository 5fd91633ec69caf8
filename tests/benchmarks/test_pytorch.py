import pytest

from gabctl.model import ModelConfig

torch = pytest.importorskip("torch", reason="needs the parity extra: pip install '.[parity]'")
pytest.importorskip("transformers", reason="needs the parity extra: pip install '.[parity]'")

from benchmarks.models import random_weights  # noqa: E402
from benchmarks.pytorch import BatchedMixture, build  # noqa: E402


def test_the_batched_mixture_trains_as_the_exported_one_does_when_experts_overflow():
    config = ModelConfig(vocab=50, dim=24, layers=1, heads=3, hidden=40, experts=5, context=32)
    exported = build(config, random_weights(config)).train().model.layers[0].mlp
    x = torch.randn(32, config.dim, generator=torch.Generator().manual_seed(0)) + 1
    logits = exported.route(x) + torch.tensor([9, 0, 0, 0, 0])  # every token's first choice is the same
    torch.testing.assert_close(BatchedMixture(exported)(x, logits, True), exported(x, logits, True))
