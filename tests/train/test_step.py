from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from gabctl import ops
from gabctl.data import open_shards
from gabctl.data.batches.feed import micro_batches
from gabctl.data.batches.packing import ChatBlocks
from gabctl.model import Batch, ModelConfig, Transformer, initial_weights
from gabctl.train.recipe import load_recipe
from gabctl.train.schedule import learning_rate
from gabctl.train.step import Trainer

MIXTURE = ModelConfig(vocab=1000, dim=32, layers=2, heads=2, hidden=48, experts=4, context=64)
DENSE = replace(MIXTURE, experts=0)


def trainer(config, *changes):
    return Trainer(config, initial_weights(config, 0), load_recipe("mini", ["train.precision=f32", *changes]))


def batch(ids, targets=None):
    return Batch(mx.array(ids[:, :-1]), mx.array(ids[:, 1:] if targets is None else targets))


def random_ids(rows, seed=0):
    return np.random.default_rng(seed).integers(0, 50, (rows, 17), np.int32)


def snapshot(tree):
    return {name: np.array(array) for name, array in tree.items()}


def test_micro_batches_with_unequal_scored_tokens_equal_one_batch(backend):
    ids = random_ids(4)
    targets = np.where(np.arange(16) < np.array([[1], [2], [16], [9]]), ids[:, 1:], -1)
    whole, split = trainer(DENSE), trainer(DENSE)
    together = whole.step([batch(ids, targets)], 1e-2)
    apart = split.step([batch(ids[rows], targets[rows]) for rows in (slice(0, 2), slice(2, 4))], 1e-2)
    assert apart[:2] == pytest.approx(together[:2], rel=1e-5)
    for name, moment in snapshot(whole.state["first"]).items():
        np.testing.assert_allclose(split.state["first"][name], moment, atol=1e-7)


def test_a_step_that_is_not_finite_leaves_no_trace(backend):
    clean, hit = trainer(MIXTURE), trainer(MIXTURE)
    gain = hit.weights["model.norm.weight"]
    hit.weights["model.norm.weight"] = mx.full(gain.shape, mx.nan)
    assert not hit.step([batch(random_ids(2))], 1e-2).applied
    hit.weights["model.norm.weight"] = gain
    assert hit.step([batch(random_ids(2, 1))], 1e-2) == clean.step([batch(random_ids(2, 1))], 1e-2)
    np.testing.assert_equal(snapshot(hit.weights), snapshot(clean.weights))


def test_an_abandoned_step_leaves_no_trace():
    clean, stopped, batches = trainer(MIXTURE), trainer(MIXTURE), [batch(random_ids(2, seed)) for seed in range(2)]
    assert stopped.step(batches, 1e-2, stop=iter([False, True]).__next__) is None
    assert stopped.step(batches, 1e-2) == clean.step(batches, 1e-2)


def test_dropout_differs_between_steps_and_between_micro_batches():
    frozen, same = trainer(replace(DENSE, dropout=0.5)), batch(random_ids(2))
    losses = [frozen.step([same] * count, 0.0, seed=seed).loss for seed, count in [(1, 1), (1, 1), (2, 1), (1, 2)]]
    assert losses[0] == losses[1] and len(set(losses)) == 3


def test_the_dropped_share_counts_what_does_not_fit():
    # One token throughout goes to the same two experts, which hold 20 of their 32 assignments each.
    same = batch(np.ones((2, 17), np.int32))
    metrics = trainer(MIXTURE).step([same], 1e-2).metrics
    assert metrics["expert_load"] == [0.5, 0.5, 0, 0] and metrics["dropped"] == 12 / 32
    assert trainer(MIXTURE, "routing.capacity_factor=0").step([same], 1e-2).metrics["dropped"] == 0


def test_packed_conversations_score_as_they_do_alone(chats):
    split, packed = open_shards(chats).val, trainer(MIXTURE, "routing.capacity_factor=0")
    batches = micro_batches(ChatBlocks(split, 64, seed=0).sample(64, 10**6), 128)
    for _ in range(5):
        packed.step(batches, 1e-2)
    model = Transformer(MIXTURE, packed.weights)
    alone = [model.token_losses(batch(ids[None], np.where(scored, ids, -1)[None, 1:])) for ids, scored in split]
    expected = sum(ops.view(losses).sum() for losses in alone) / split.scored_tokens
    score = packed.score(batches)
    assert score.value == pytest.approx(expected, rel=1e-5)
    assert sorted(score.amounts) == pytest.approx(sorted(ops.view(losses).sum() for losses in alone), rel=1e-4)
    assert packed.step(batches, 1e-2).loss == pytest.approx(expected, rel=1e-5)


def test_twenty_steps_follow_pytorch(text):
    torch = pytest.importorskip("torch", reason="the parity extra is not installed")
    pytest.importorskip("transformers", reason="the parity extra is not installed")
    from benchmarks.pytorch import build

    ours, split = trainer(MIXTURE, "optimizer.lr=5e-3", "optimizer.warmup=0.1"), open_shards(text).train
    theirs = build(MIXTURE, snapshot(ours.weights)).train()
    optimizer = torch.optim.AdamW(theirs.parameters(), betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01)
    results = []
    for step, halves in enumerate(split.read(0, 20 * 2 * 3 * 33).reshape(20, 2, 3, 33), 1):
        optimizer.param_groups[0]["lr"] = lr = learning_rate(ours.recipe.optimizer, step, 20)
        results.append(ours.step([batch(ids) for ids in halves], lr))
        loss = 0.0
        for ids in torch.tensor(halves, dtype=torch.long):
            out = theirs(ids[:, :-1], labels=ids[:, :-1], shift_labels=ids[:, 1:].contiguous(), use_cache=False)
            (out.loss / 2).backward()
            loss += (out.loss - out.aux_loss).item() / 2
        for parameter in theirs.parameters():  # an expert without tokens still decays
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        assert results[-1][:2] == pytest.approx((loss, norm), abs=1e-3)
    for name, expected in build(MIXTURE, snapshot(ours.weights)).named_parameters():
        torch.testing.assert_close(theirs.get_parameter(name), expected, atol=1e-3, rtol=0)
    assert any(result.gradient_norm > 1 for result in results) and any(result.metrics["dropped"] for result in results)
