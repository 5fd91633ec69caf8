"""`experts grow`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gabctl import formats, ops
from gabctl.experts import grow
from gabctl.experts.clustering import even_router
from gabctl.model import GAB_1B, GAB_100M, count_parameters
from tests.exports.models import CASES, PROSE, random_model
from tests.formats.helpers import DENSE, MOE, WIKIGPT, assert_gives_the_logits_of
from tests.train.conftest import sentences, write_records

ODD = "gab", {"hidden": 51, "dropout": 0.1}


def logits(path, dtype="f32"):
    model = formats.load_model(path, dtype)
    return np.array(model.transformer.logits(model.vocabulary.encode(PROSE)[:100]))


@pytest.fixture(autouse=True)
def prose(tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE)


@pytest.mark.parametrize("case", [ODD, *map(CASES.get, ("llama 3", "qwen3", "granite"))], ids=lambda case: case[0])
def test_a_grown_model_has_its_parents_logits_and_description(gabctl, tmp_path, case):
    parent = random_model(tmp_path, *case, sampling={"temperature": 0.5})
    gabctl("experts", "grow", parent, "grown.safetensors", "--experts", 6, "--data", "prose.txt")
    np.testing.assert_allclose(logits("grown.safetensors"), logits(parent), atol=1e-4, rtol=0)
    dense, grown = map(formats.read_model, (parent, "grown.safetensors"))
    assert (grown.config.experts, grown.config.experts_per_token) == (6, 2)
    assert (grown.vocabulary.to_json(), grown.sampling, grown.origin) == (
        dense.vocabulary.to_json(),
        dense.sampling,
        dense.origin,
    )


def test_without_data_a_flat_file_grows_on_its_own_samples(gabctl, backend, uncompiled, monkeypatch):
    monkeypatch.setattr(grow, "FITTING_TOKENS", 64)
    monkeypatch.setattr(grow, "_SAMPLE_LENGTH", 8)
    gabctl("experts", "grow", DENSE, "grown.safetensors", "--experts", 4)
    assert_gives_the_logits_of("grown.safetensors", DENSE)


@pytest.mark.parametrize(("dtype", "becomes"), [("bf16", "bf16"), ("q8", "f32")])
def test_growing_rounds_nothing(gabctl, tmp_path, dtype, becomes):
    gabctl("convert", random_model(tmp_path, "llama", {"hidden": 150}), "parent.safetensors", "--dtype", dtype)
    gabctl("experts", "grow", "parent.safetensors", "grown.safetensors", "--experts", 4, "--data", "prose.txt")
    assert formats.read_model("grown.safetensors").dtype == becomes
    np.testing.assert_allclose(logits("grown.safetensors"), logits("parent.safetensors"), atol=1e-4, rtol=0)


def test_gab_100m_gets_gab_1bs_blocks_and_only_the_routers_add_compute():
    grown = grow.grown_config(GAB_100M, 32)
    assert grown == replace(GAB_1B, vocab=GAB_100M.vocab)
    assert count_parameters(grown, active=True) - count_parameters(GAB_100M) == 13 * 32 * 768


def test_a_router_is_even_on_new_states_despite_their_mean_and_keeps_clusters_together():
    random = np.random.default_rng(0)
    kinds, centres = random.integers(32, size=8000), random.standard_normal((32, 48))
    states = (20 * random.standard_normal(48) + centres[kinds] + 0.5 * random.standard_normal((8000, 48))).astype("f")
    chosen = (states[4000:] @ even_router(states[:4000], 8).T).argmax(axis=1)
    assert np.bincount(chosen, minlength=8) / 500 == pytest.approx(1, abs=0.2)
    assert np.mean([np.bincount(own := chosen[kinds[4000:] == kind]).max() / len(own) for kind in range(32)]) > 0.85


def test_copies_part_in_training(gabctl, tmp_path):
    text = write_records(tmp_path / "text.jsonl", sentences(0, 100))
    gabctl("experts", "grow", DENSE, "grown.safetensors", "--experts", 4, "--data", text)
    gabctl("pretrain", "--from", "grown.safetensors", "--data", text, "-o", "run", "--set", "train.steps=3")
    before, after = (
        ops.to_float32(formats.read_model(name).weights["model.layers.0.mlp.experts.up_proj.weight"])
        for name in ("grown.safetensors", "run")
    )
    assert np.array_equal(before[0], before[2])
    assert np.linalg.norm(after[0] - after[2]) > 0.5 * np.linalg.norm(after[0] - before[0]) > 0


def test_its_own_result_is_known_and_no_other_file_is_replaced_unasked(gabctl):
    arguments = "experts", "grow", DENSE, "grown.safetensors", "--json", "--data", "prose.txt", "--experts"
    assert [gabctl(*arguments, 4).json["written"] for _ in range(2)] == [True, False]
    before = Path("grown.safetensors").read_bytes()
    Path("prose.txt").write_text("Other text, and so other routers.")
    for experts in 4, 6:
        assert "--force" in gabctl(*arguments, experts, status=2).stderr
    assert Path("grown.safetensors").read_bytes() == before
    assert gabctl(*arguments, 6, "--force").json["written"]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([MOE, "out.safetensors", "--experts", 8], "already"),
        ([WIKIGPT, "out.safetensors", "--experts", 8], "Grow a Gab"),
        ([DENSE, "out.safetensors", "--experts", 5], "--experts 6"),
        ([DENSE, "out", "--experts", 4], ".safetensors"),
        ([DENSE, "out.safetensors", "--experts", 4, "--chat"], "Add --data"),
    ],
)
def test_grow_refuses(gabctl, arguments, advice):
    assert advice in gabctl("experts", "grow", *arguments, status=2).stderr
    assert not list(Path().glob("*out*"))
