from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from gabctl import ops
from gabctl.errors import InputError
from gabctl.model import (
    FAMILIES,
    GAB_1B,
    GAB_100M,
    WIKIGPT_25M,
    Batch,
    ModelConfig,
    Transformer,
    count_parameters,
    tensors,
)
from tests.ops.compare import assert_close

MIXTURE = ModelConfig(vocab=97, dim=72, layers=2, heads=3, hidden=70, experts=4, context=300)
DENSE = replace(MIXTURE, experts=0)
WIKI = replace(DENSE, **FAMILIES["wikigpt"].features, dropout=0.1)
_GRANITE = {"attention_scale": 0.1, "embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_divisor": 6.0}
GRANITE = replace(MIXTURE, **FAMILIES["granitemoe"].features | _GRANITE, kv_heads=1, experts_per_token=3)
IDS = np.random.default_rng(0).integers(97, size=290).astype(np.int32)


def stored_weights(config):
    random = np.random.default_rng(1)
    return {
        name: (t.role == "gain") + random.standard_normal(t.shape, np.float32) * t.shape[-1] ** -0.5
        for name, t in tensors(config).items()
    }


def build(config, change=lambda weight: weight):
    table = tensors(config)
    weights = {name: change(w) if table[name].is_matrix else w for name, w in stored_weights(config).items()}
    return Transformer.from_stored(config, weights)


def test_the_published_models_have_their_published_sizes():
    assert [count_parameters(config) for config in (GAB_1B, GAB_100M, WIKIGPT_25M)] == [1028477184, 99753216, 25473024]
    assert count_parameters(GAB_1B, active=True) == 107_752_704


@pytest.mark.parametrize("config", [MIXTURE, WIKI])
def test_sequences_that_share_steps_get_the_logits_that_each_gets_alone(backend, config):
    model = build(config)
    first, second = np.array(model.logits(IDS)), np.array(model.logits(IDS[100:]))
    a, b = model.new_cache(), model.new_cache()
    assert_close(model.extend([a], mx.array(IDS[:2]), [2], every_place=True), first[:2], 2e-5)
    assert_close(
        model.extend([a, b], mx.array(np.r_[IDS[2:270], IDS[100:105]]), [268, 5]), [first[269], second[4]], 2e-5
    )
    for step in range(3):
        logits = model.extend([b, a], mx.array(IDS[[105 + step, 270 + step]]), [1, 1])
        assert_close(logits, [second[5 + step], first[270 + step]], 2e-5)


def test_a_cache_can_be_cut_back_and_copied(backend):
    model = build(MIXTURE)
    expected, cache = np.array(model.logits(IDS[:21])), model.new_cache()
    model.extend([cache], mx.array(IDS[:20]), [20])
    copied = ops.copy_cache(cache, 10)
    model.extend([copied], mx.array(IDS[50:55]), [5])
    assert_close(model.extend([cache], mx.array(IDS[20:21]), [1])[0], expected[20], 2e-5)
    copied.length = 10
    assert_close(model.extend([copied], mx.array(IDS[10:11]), [1])[0], expected[10], 2e-5)


def test_text_past_the_context_is_refused():
    model = build(replace(DENSE, context=8))
    with pytest.raises(InputError, match="context of 8"):
        model.extend([model.new_cache()], mx.array(IDS[:9]), [9])


@pytest.mark.parametrize("dtype", ["f16", "bf16", "q8", "q4"])
@pytest.mark.parametrize("sequences", [1, 5])
def test_a_stored_precision_gives_the_logits_of_its_values(backend, dtype, sequences):
    def cast(weight):
        return weight.astype(np.float16) if dtype == "f16" else ops.cast(weight, dtype)

    config = replace(MIXTURE, experts=2)  # every expert is chosen, so rounding cannot change the routing
    expected = np.array(build(config, lambda weight: ops.to_float32(cast(weight))).logits(IDS[:41]))
    model = build(config, lambda weight: tuple(map(cast, weight)) if weight.ndim == 3 else cast(weight))
    caches = [model.new_cache() for _ in range(sequences)]
    for cache in caches:
        assert_close(model.extend([cache], mx.array(IDS[:40]), [40], every_place=True), expected[:40], 3e-2)
    assert_close(model.extend(caches, mx.array(IDS[[40] * sequences]), [1] * sequences)[-1], expected[40], 3e-2)


def test_transposed_experts_are_read_where_they_lie(backend):
    expected = np.array(build(MIXTURE).logits(IDS[:31]))
    model = build(MIXTURE, lambda w: tuple(part.T.copy().T for part in w) if w.ndim == 3 else w)
    cache = model.new_cache()
    assert_close(model.extend([cache], mx.array(IDS[:30]), [30])[0], expected[29], 2e-5)
    assert_close(model.extend([cache], mx.array(IDS[30:31]), [1])[0], expected[30], 2e-5)


def test_packed_conversations_do_not_see_each_other(backend):
    model, ids, targets = build(MIXTURE), mx.array(IDS[None, :150]), mx.array(IDS[None, 1:151])
    starts = mx.array(np.where(np.arange(150) < 83, 0, 83).astype(np.int32)[None])
    alone = model.token_losses(Batch(ids[:, 83:], targets[:, 83:]))
    assert_close(model.token_losses(Batch(ids, targets, starts))[:, 83:], alone, 2e-5)


@pytest.mark.parametrize("config", [DENSE, GRANITE])
def test_a_shared_opening_gives_the_loss_and_gradients_of_whole_conversations(backend, uncompiled, config):
    texts = [IDS[:30], np.r_[IDS[:12], IDS[40:55]], np.r_[IDS[:7], IDS[60:80]]]

    def trained(skipped, most_scored):
        lengths = [len(text) - 1 - skip for text, skip in zip(texts, skipped, strict=True)]
        ids = np.concatenate([text[skip:-1] for text, skip in zip(texts, skipped, strict=True)])
        replies = [np.where(np.arange(len(text)) > 15, text, -1)[1:] for text in texts]
        targets = np.concatenate([reply[skip:] for reply, skip in zip(replies, skipped, strict=True)])
        starts, shared = (np.repeat(values, lengths) for values in (np.cumsum(lengths) - lengths, skipped))
        ids, targets, starts, shared = (mx.array(row[None], mx.int32) for row in (ids, targets, starts, shared))
        batch = Batch(ids, targets, starts, None, shared if any(skipped) else None, most_scored)

        def objective(weights):
            loss, _ = Transformer(config, weights).training_losses(batch, mx.array(0.1), 0, mx.array(0, mx.uint32))
            return loss, {"loss": loss}

        weights = {name: ops.own(weight.astype(np.float32)) for name, weight in stored_weights(config).items()}
        report, gradients = ops.accumulator(objective)(weights, {k: ops.zeros(w.shape) for k, w in weights.items()})
        return report | gradients

    found, expected = trained([0, 12, 7], 40), trained([0, 0, 0], 0)
    for name in expected:
        assert_close(found[name], expected[name], 2e-5, name)


def test_padding_takes_no_capacity_and_no_part_in_the_routing_losses(backend):
    model, ids, targets = build(MIXTURE), mx.array(IDS[None, :60]), mx.array(IDS[None, 1:61])
    real = mx.arange(60)[None] < 25
    padded, plain = (
        model.training_losses(batch, mx.array(1.0), 0.7, mx.array(0, mx.uint32))
        for batch in (Batch(ids, mx.where(real, targets, -1), None, real), Batch(ids[:, :25], targets[:, :25]))
    )
    for actual, expected in zip([padded[0], *padded.routing], [plain[0], *plain.routing], strict=True):
        assert_close(actual, expected, 2e-5)


def test_an_id_outside_the_vocabulary_never_reaches_a_kernel():
    with ops.use_definitions(False):
        model, good, bad = build(DENSE), mx.array([[5]]), mx.array([[97]])
        model.extend([model.new_cache()], good[0], [1])
        for call in (
            lambda: model.token_losses(Batch(bad, good)),
            lambda: model.token_losses(Batch(good, bad)),
            lambda: model.extend([model.new_cache()], bad[0], [1]),
        ):
            with pytest.raises(InputError, match="id 97 is outside"):
                call()


@pytest.mark.parametrize("config", [MIXTURE, GRANITE])
def test_decoding_stays_right_while_sequences_join_leave_and_change_places(backend, config):
    model, random = build(config), np.random.default_rng(2)
    texts = [IDS[start : start + 70] for start in range(0, 110, 10)]
    expected, caches = [np.array(model.logits(text)) for text in texts], [model.new_cache() for _ in texts]
    for count in [*range(1, 12), 11, 1, 6]:
        chosen = random.permutation(len(texts))[:count]
        for first_takes in 1, 1, 2, 1:  # the second step replays the first, and the third reads a prompt beside it
            counts = [first_takes] + [1] * (count - 1)
            ids = np.concatenate([texts[i][caches[i].length :][:n] for i, n in zip(chosen, counts, strict=True)])
            logits = model.extend([caches[i] for i in chosen], mx.array(ids), counts)
            assert_close(logits, [expected[i][caches[i].length - 1] for i in chosen], 2e-5)


def test_decoding_goes_on_across_the_growth_of_a_cache(backend):
    model = build(MIXTURE)
    expected, caches = np.array(model.logits(IDS[:260])), [model.new_cache(), model.new_cache()]
    model.extend(caches, mx.array(np.r_[IDS[:253], IDS[:3]]), [253, 3])
    for step in range(6):
        positions = [253 + step, 3 + step]
        assert_close(model.extend(caches, mx.array(IDS[positions]), [1, 1]), expected[positions], 2e-5)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "q8", "q4"])
@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_a_damaged_weight_stays_visible_in_every_precision(backend, dtype, damage):
    def cast(weight):
        weight[0, 0] = damage if weight.shape == (70, 72) else weight[0, 0]
        return weight.astype(np.float16) if dtype == "f16" else ops.cast(weight, dtype)

    assert not np.isfinite(build(DENSE, cast).logits(IDS[:9])).all()
