"""`experts prune`."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gabctl import formats, ops
from gabctl.data import Document
from gabctl.experts.prune import hold_out
from tests.exports.models import CASES, PROSE, random_model
from tests.formats.helpers import DENSE, MOE, fake_run
from tests.train.conftest import exchanges, write_records

PRUNE = "experts", "prune"


@pytest.fixture(autouse=True)
def prose(tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE)


def test_an_expert_that_adds_nothing_goes_first_however_often_it_is_chosen(gabctl, tmp_path, backend, uncompiled):
    options = {"experts": 4, "experts_per_token": 3, "normalize_top_k": False}
    stored = formats.read_model(random_model(tmp_path, "qwen3_moe", options))
    formats.write_safetensors(tmp_path / "whole.safetensors", stored)
    busiest = np.argmax(gabctl("experts", "show", "whole.safetensors", "prose.txt", "--json").json["load"][0])
    down = ops.to_float32(stored.weights[name := "model.layers.0.mlp.experts.down_proj.weight"])
    down[busiest] = 0
    formats.write_safetensors(tmp_path / "whole.safetensors", replace(stored, weights=stored.weights | {name: down}))
    result = gabctl(
        *PRUNE, "whole.safetensors", "out.safetensors", "--experts", 3, "--data", "prose.txt", "--json"
    ).json
    assert result["kept"][0] == [expert for expert in range(4) if expert != busiest]


@pytest.mark.parametrize("dtype", ["f32", "q8"])
def test_the_kept_experts_keep_their_bits_and_their_rows_of_the_router(gabctl, tmp_path, dtype):
    gabctl("convert", random_model(tmp_path, *CASES["granitemoe"]), "whole.safetensors", "--dtype", dtype)
    arguments = *PRUNE, "whole.safetensors", "out.safetensors", "--experts", 4, "--data", "prose.txt", "--json"
    kept = gabctl(*arguments).json["kept"]
    whole, pruned = map(formats.read_model, ("whole.safetensors", "out.safetensors"))
    assert (pruned.config, pruned.dtype) == (replace(whole.config, experts=4), dtype)
    assert (pruned.vocabulary.to_json(), pruned.origin) == (whole.vocabulary.to_json(), whole.origin)
    for name, weight in whole.weights.items():
        rows = kept[int(name.split(".")[2])] if ".mlp." in name else ...
        np.testing.assert_array_equal(ops.to_float32(pruned.weights[name]), ops.to_float32(weight)[rows])
    assert not gabctl(*arguments).json["written"]


def test_the_cost_is_evals_on_conversations_that_did_not_rank(gabctl, tmp_path):
    whole, chats = random_model(tmp_path, *CASES["gab mixture"]), exchanges(0, 20)
    write_records(tmp_path / "chats.jsonl", chats)
    write_records(tmp_path / "fifth.jsonl", chats[1::5])
    result = gabctl(*PRUNE, whole, "out.safetensors", "--experts", 2, "--data", "chats.jsonl", "--chat", "--json")
    scores = gabctl("eval", "fifth.jsonl", "--chat", "-m", whole, "-m", "out.safetensors", "--json").text
    before, after = map(json.loads, scores.splitlines())
    assert (
        result.json["loss_before"] == pytest.approx(before["loss"]) and result.json["tokens_scored"] == after["tokens"]
    )
    for key in "loss", "loss_difference", "kl", "top_agreement":
        assert result.json[key] == pytest.approx(after[key])
    assert "gabctl finetune --from out.safetensors --teacher" in result.stderr


@pytest.mark.parametrize("lengths", [[10], [300, 7], [20] * 11])
def test_every_token_either_ranks_or_is_held_out(lengths):
    passages = [Document(ids, None) for ids in np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])]
    ranking, held_out = (np.concatenate([ids for ids, _ in part]) for part in hold_out(passages))
    assert sorted([*ranking, *held_out]) == list(range(sum(lengths))) and len(ranking) > 2 * len(held_out) > 0


def test_a_runs_recipe_and_scores_do_not_describe_the_pruned_model(gabctl, tmp_path):
    gabctl(*PRUNE, fake_run(tmp_path / "run", final=MOE), "out.safetensors", "--experts", 2, "--data", "prose.txt")
    gabctl("convert", "run", "copy.safetensors")
    gabctl(*PRUNE, "copy.safetensors", "second.safetensors", "--experts", 2, "--data", "prose.txt")
    recipes = [formats.read_model(f"{name}.safetensors").provenance.recipe for name in ("copy", "out", "second")]
    assert list(map(bool, recipes)) == [True, False, False]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([DENSE, "out.safetensors", "--experts", 2, "--data", "prose.txt"], "is dense"),
        ([MOE, "out.safetensors", "--experts", 1, "--data", "prose.txt"], "Set --experts from 2"),
        ([MOE, "out.safetensors", "--experts", 99, "--data", "prose.txt"], "Set --experts from 2"),
        ([MOE, "out.safetensors", "--experts", 2, "--data", "a.txt"], "Give more text"),
        (["in.safetensors", "in.safetensors", "--experts", 2, "--data", "prose.txt", "--force"], "also an input"),
    ],
)
def test_prune_refuses(gabctl, arguments, advice):
    Path("a.txt").write_text("a")
    gabctl("convert", MOE, "in.safetensors")
    assert advice in gabctl(*PRUNE, *arguments, status=2).stderr
    assert not list(Path().glob("*out*"))
