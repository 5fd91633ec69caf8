"""The three fixture models give the numbers of independent implementations."""

import json

import mlx.core as mx
import numpy as np
import pytest

from gabctl import formats
from gabctl.model import Batch
from tests.conftest import FIXTURES

TOLERANCE = {"atol": 1e-4, "rtol": 0}


@pytest.fixture(params=["tiny-moe", "tiny-dense", "tiny-wikigpt"])
def case(request, backend):
    folder = FIXTURES / request.param
    expected = json.loads((folder / "expected.json").read_text("utf-8"))
    return formats.load_model(folder), expected | {"logits": np.load(folder / "logits.npy")}


def extend(model, cache, ids, **options):
    return np.array(model.transformer.extend([cache], mx.array(ids, mx.int32), [len(ids)], **options))


def test_the_text_encodes_to_the_expected_ids(case):
    model, expected = case
    assert model.vocabulary.encode(expected["text"]).tolist() == expected["ids"]


def test_logits_match_without_the_cache(case):
    model, expected = case
    np.testing.assert_allclose(np.array(model.transformer.logits(expected["ids"])), expected["logits"], **TOLERANCE)


@pytest.mark.parametrize("chunk", [1, 7, 64])
def test_logits_match_through_the_cache(case, chunk):
    model, expected = case
    ids, cache = expected["ids"], model.transformer.new_cache()
    logits = [extend(model, cache, ids[at : at + chunk], every_place=True) for at in range(0, len(ids), chunk)]
    np.testing.assert_allclose(np.concatenate(logits), expected["logits"], **TOLERANCE)


def test_the_loss_matches(case):
    model, expected = case
    ids = mx.array([expected["ids"]], mx.int32)
    losses = model.transformer.token_losses(Batch(ids[:, :-1], ids[:, 1:]))
    assert np.array(losses).mean() == pytest.approx(expected["loss"], abs=1e-4)


def test_greedy_ids_match_without_the_cache(case):
    model, expected = case
    ids = list(expected["ids"])
    for _ in expected["greedy"]:
        ids.append(int(np.array(model.transformer.logits(ids))[-1].argmax()))
    assert ids == expected["ids"] + expected["greedy"]


def test_greedy_ids_match_through_the_cache(case):
    model, expected = case
    cache, latest, greedy = model.transformer.new_cache(), expected["ids"], []
    for _ in expected["greedy"]:
        latest = [int(extend(model, cache, latest)[-1].argmax())]
        greedy += latest
    assert greedy == expected["greedy"]
