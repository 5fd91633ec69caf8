"""The PyTorch model against gabctl's own, which it must equal in inference and in training."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from gabctl import ops
from gabctl.model import FAMILIES, Batch, ModelConfig, Transformer, initial_weights

torch = pytest.importorskip("torch", reason="needs the parity extra: pip install '.[parity]'")
pytest.importorskip("transformers", reason="needs the parity extra: pip install '.[parity]'")

from benchmarks.pytorch import build, their_config  # noqa: E402
from gabctl.formats.transformers.modeling_gab import GabForCausalLM  # noqa: E402

DENSE = ModelConfig(vocab=50, dim=24, layers=2, heads=3, hidden=40, context=32)
MIXTURE = replace(DENSE, experts=5)
WIKIGPT = replace(DENSE, **FAMILIES["wikigpt"].features)
every_family = pytest.mark.parametrize("config", [MIXTURE, DENSE, WIKIGPT], ids=["mixture", "dense", "wikigpt"])


def both(config):
    random = np.random.default_rng(0)
    weights = {
        name: np.array(weight) + random.normal(0, 0.2, weight.shape).astype(np.float32)
        for name, weight in initial_weights(config, seed=0).items()
    }
    return {name: mx.array(weight) for name, weight in weights.items()}, build(config, weights).eval()


def some_ids(*shape):
    return np.random.default_rng(1).integers(0, DENSE.vocab, shape, np.int32)


@every_family
def test_logits_equal_gabctls(config):
    weights, model = both(config)
    ids = some_ids(1, 20)
    logits = model(torch.tensor(ids)).logits[0].detach()
    np.testing.assert_allclose(logits, Transformer(config, weights).logits(ids[0]), atol=1e-4)


@every_family
def test_a_padded_cached_batch_generates_what_each_prompt_does_alone(config):
    _, model = both(config)
    ids, mask = torch.tensor(some_ids(2, 9)).long(), torch.ones(2, 9, dtype=torch.long)
    mask[1, :4] = 0
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    together = torch.stack(model.generate(ids, attention_mask=mask, **options).logits, 1)
    for row, prompt in enumerate([ids[:1], ids[1:, 4:]]):
        alone = torch.stack(model.generate(prompt, use_cache=False, **options).logits, 1)
        torch.testing.assert_close(together[row], alone[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("padding", [0, 5])
def test_training_has_gabctls_capacity_routing_losses_and_gradients(padding):
    weights, model = both(MIXTURE)
    ids = some_ids(2, 16)
    real = np.ones(ids.shape, bool)
    real[1, ids.shape[1] - padding :] = False
    labels = np.where(real, ids, -100)
    targets = np.pad(np.maximum(labels[:, 1:], -1), [(0, 0), (0, 1)], constant_values=-1)
    batch = Batch(mx.array(ids), mx.array(targets), real=mx.array(real))

    def objective(weights):
        scale = mx.array(1 / (targets >= 0).sum(), mx.float32)
        losses = Transformer(MIXTURE, weights).training_losses(batch, scale, 1.25, mx.array(0, mx.uint32))
        assert losses.routing.load.max() > 1.25 / MIXTURE.experts, "no expert is over its capacity"
        return losses.cross_entropy + 0.01 * losses.routing.balance + 0.001 * losses.routing.z

    with ops.use_definitions():
        loss, gradients = mx.value_and_grad(objective)(weights)
    theirs = model.train()(torch.tensor(ids), torch.tensor(real), labels=torch.tensor(labels).long()).loss
    theirs.backward()

    assert theirs.item() == pytest.approx(loss.item(), abs=1e-5)
    for name, parameter in build(MIXTURE, {name: np.array(g) for name, g in gradients.items()}).named_parameters():
        torch.testing.assert_close(model.get_parameter(name).grad, parameter.data, atol=1e-5, rtol=1e-4)


def test_dropout_acts_only_in_training():
    _, model = both(replace(WIKIGPT, dropout=0.1))
    ids = torch.tensor(some_ids(1, 12))
    assert torch.equal(model(ids).logits, model(ids).logits)
    assert not torch.equal(model.train()(ids).logits, model(ids).logits)


def test_a_new_model_starts_as_gabctls_does():
    torch.manual_seed(0)
    model = GabForCausalLM(their_config(replace(DENSE, vocab=400)))
    for name, weight in initial_weights(replace(DENSE, vocab=400), seed=0).items():
        assert model.get_parameter(name).abs().max().item() == pytest.approx(weight.abs().max().item(), rel=0.02), name
