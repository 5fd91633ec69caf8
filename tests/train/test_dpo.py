"""`gabctl dpo` and `eval --pairs`"""

import json
import math
import random

import mlx.core as mx
import numpy as np
import pytest

from gabctl.data import Reading, read_pairs
from gabctl.data.batches.pairs import JoinedPairs, PairBlocks, reply_logprobs
from gabctl.formats import load_model, read_model
from gabctl.model import Batch
from gabctl.train import reference
from tests.conftest import spawn
from tests.train.conftest import (
    SUBJECTS,
    THINGS,
    column,
    exchanges,
    metrics,
    run_quietly,
    sets,
    steps_logged,
    tensor_bytes,
    wait_for,
    write_records,
)


def preferences(seed, count):
    pick = random.Random(seed).choice
    return [
        {"prompt": asked["question"], "chosen": f"my {pick(THINGS)}", "rejected": f"the {pick(SUBJECTS)} was more"}
        for asked in exchanges(seed, count)
    ]


def said(role, text):
    return {"role": role, "content": text}


@pytest.fixture(scope="module")
def pairs(shelf):
    return write_records(shelf / "pairs.jsonl", preferences(0, 150))


@pytest.fixture(scope="module")
def dpo(base, pairs):
    changes = sets(train_steps=8, train_tokens_per_step=256, train_context_schedule="[[0, 64]]", train_micro_tokens=128)
    return "dpo", "--from", base, "--data", pairs, *changes, *sets(optimizer_lr=1e-2, data_val_fraction=0.1)


@pytest.fixture(scope="module")
def whole(shelf, dpo):
    run_quietly(*dpo, "-o", shelf / "dpo")
    return shelf / "dpo"


@pytest.fixture(scope="module")
def model(base):
    return load_model(base)


def read(tmp_path, model, *records):
    return read_pairs([write_records(tmp_path / "read.jsonl", records)], model.vocabulary, Reading())


def scored_texts(model, pair):
    """The prompt, and what is scored of each side."""
    ids, scored = pair.chosen
    parts = ids[: scored.argmax()], *(ids[scored] for ids, scored in (pair.chosen, pair.rejected))
    return [model.vocabulary.decode(part).decode() for part in parts]


ASKED, GOOD, BAD = said("user", "Who?"), said("assistant", "I."), said("assistant", "You.")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Who?", "chosen": "I.", "rejected": "You."},
        {"Question": "Who?", "Chosen": "I.", "Rejected": "You.", "id": 1},
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"chosen": json.dumps([ASKED, GOOD]), "rejected": json.dumps([ASKED, BAD])},
        {"prompt": "Who?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
        {"conversations": [{"from": "human", "value": "Who?"}], "chosen": GOOD, "rejected": BAD},
        {"input": {"messages": [ASKED]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"prompt": "<|user|>Who?<|end|><|assistant|>", "chosen": "I.<|end|>", "rejected": "You."},
    ],
)
def test_every_form_of_a_pair_gives_the_same_tokens(tmp_path, model, record):
    [pair] = read(tmp_path, model, record)
    assert scored_texts(model, pair) == ["<|user|>Who?<|end|><|assistant|>", "I.<|end|>", "You.<|end|>"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "the king was", "chosen": " good", "rejected": " more"},
        {"chosen": "the king was good", "rejected": "the king was more"},
    ],
)
def test_continuations_are_read_as_running_text(tmp_path, model, record):
    end = model.vocabulary.decode([model.vocabulary.separator]).decode()
    assert scored_texts(model, *read(tmp_path, model, record)) == ["the king was", f" good{end}", f" more{end}"]


def test_among_conversations_a_leading_space_makes_no_running_text(tmp_path, model):
    spaced = {"prompt": "Say who.", "chosen": " I.", "rejected": " You."}
    assert not any(pair.plain for pair in read(tmp_path, model, *preferences(0, 2), spaced))
    assert not read(tmp_path, model, spaced | {"prompt": "Who?"})[0].plain


@pytest.mark.parametrize("reply", ['[{"from": "Paris", "to": "Rome"}] is the route', '[{"role": "admin"}]'])
def test_a_reply_that_is_other_json_stays_text(tmp_path, model, reply):
    [pair] = read(tmp_path, model, {"prompt": "Who?", "chosen": reply, "rejected": "You."})
    assert scored_texts(model, pair)[1] == f"{reply}<|end|>"


def test_running_text_makes_no_chat_model(gabctl, tmp_path, base):
    write_records(tmp_path / "text.jsonl", [{"prompt": "the king was", "chosen": " good", "rejected": " more"}])
    gabctl("dpo", "--from", base, "--data", "text.jsonl", *sets(train_steps=1), "-o", "run")
    assert read_model("run").provenance.tuned_to_chat is False


def test_only_the_turns_from_the_first_difference_on_are_scored(tmp_path, model):
    earlier = [ASKED, said("assistant", "Guess."), ASKED]
    [pair] = read(tmp_path, model, {"chosen": [*earlier, GOOD, ASKED, GOOD], "rejected": [*earlier, BAD]})
    assert scored_texts(model, pair)[1:] == ["I.<|end|>I.<|end|>", "You.<|end|>"]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"question": "Who?", "answer": "I."}, 'Name them "chosen" and "rejected"'),
        ({"prompt": "Who?", "chosen": "", "rejected": "You."}, "a reply is empty"),
        ({"chosen": [ASKED, GOOD], "rejected": [said("user", "Why?"), BAD]}, "different prompts"),
        ({"chosen": "I.", "rejected": "You."}, "do not begin with a prompt"),
    ],
)
def test_a_bad_pair_is_refused_with_its_line(gabctl, tmp_path, base, record, cause):
    write_records(tmp_path / "bad.jsonl", [*preferences(0, 1), record])
    message = gabctl("dpo", "--from", base, "--data", "bad.jsonl", status=2).stderr
    assert "bad.jsonl, line 2" in message and cause in message and not (tmp_path / "runs").exists()


def test_equal_and_overlong_pairs_are_counted(gabctl, tmp_path, base):
    long = "the king " * 30
    odd = [("Who?", "I.", "I."), ("Who?", long + "was", long + "is"), (long, "I.", "You."), ("Who?", "I.", long)]
    records = [dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)) for texts in odd]
    write_records(tmp_path / "odd.jsonl", [*preferences(0, 5), *records])
    result = gabctl("dpo", "--from", base, "--data", "odd.jsonl", *sets(data_val_fraction=0), "--dry-run", "--json")
    assert "whose replies are the same" in result.stderr and "1 cut, and 2 left out" in result.stderr
    assert result.json["pairs"] == 6


@pytest.mark.parametrize("longest_row", [0, 40])
def test_packed_replies_score_as_they_do_alone(tmp_path, base, backend, uncompiled, longest_row):
    model = load_model(base)
    records = [record | {"system": "the lord is good"} for record in preferences(1, 9)]
    read_back = read(tmp_path, model, *records, records[0] | {"rejected": "more " * 40})
    joined = JoinedPairs(read_back, 128, longest_row)
    blocks = PairBlocks(joined, longest_row or 96, 0, [tuple(read_back[0].chosen[0][:4].tolist())])
    rows = [blocks.block(index) for index in range(blocks.count)]
    assert all(row.shared is not None for row in rows) and (longest_row or len(rows) < len(joined) / 2)
    assert bool(joined.shortfall) == bool(longest_row) and max(len(row.ids) for row in rows) <= (longest_row or 257)
    for numbers, found in (reply_logprobs(model.transformer, [row]) for row in rows):
        for number, logprobs in zip(numbers, found, strict=True):
            if number < 9 or not longest_row:
                for (ids, scored), logprob in zip(read_back[number][1:3], logprobs, strict=True):
                    alone = Batch(mx.array(ids[None, :-1]), mx.array(np.where(scored, ids, -1)[None, 1:]))
                    assert logprob == pytest.approx(-model.transformer.token_losses(alone).sum().item(), abs=1e-4)


def test_the_preference_is_learnt_from_a_loss_of_ln_2(gabctl, tmp_path, whole, base):
    first, last = metrics(whole)[1], metrics(whole)[-1]
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5) and first["margin"] == pytest.approx(0, abs=1e-5)
    assert last["val_loss"] < 0.4 and last["val_accuracy"] == last["val_preferred"] == 1
    write_records(tmp_path / "new.jsonl", preferences(1, 30))
    lines = gabctl("eval", "--pairs", "new.jsonl", "-m", base, "-m", whole, "--json").text.splitlines()
    before, after = map(json.loads, lines)
    assert after["preferred"] == 1 > before["preferred"] and after["pairs"] == 30 and "loss" not in after
    assert after["preferred_difference"] == pytest.approx(1 - before["preferred"])
    assert "preferred" in gabctl("eval", "--pairs", "new.jsonl", "-m", whole).text
    assert "held-out" in gabctl("plot", whole).text
    gabctl("inspect", whole)


def test_adapters_learn_on_both_back_ends(gabctl, tmp_path, dpo, backend, uncompiled):
    result = gabctl(*dpo, *sets(lora_rank=2, train_steps=2, train_precision="f32"), "-o", "run", "--json").json
    assert column(tmp_path / "run", "loss")[1] == pytest.approx(math.log(2), abs=1e-5) and result["val_margin"] > 0.05


def test_the_reference_is_computed_once_and_again_if_it_is_damaged(gabctl, tmp_path, monkeypatch, dpo, whole):
    gabctl(*dpo, "-o", "run", "--stop-after", 2)
    with monkeypatch.context() as patch:
        patch.setattr(reference, "reply_logprobs", None)
        gabctl(*dpo, "-o", "run", "--stop-after", 2)
    stored = tmp_path / "run" / "reference.safetensors"
    stored.write_bytes(stored.read_bytes()[:-4] + b"oops")
    gabctl("dpo", "run/recipe.toml")
    assert tensor_bytes(tmp_path / "run") == tensor_bytes(whole)
    assert stored.read_bytes() == (whole / stored.name).read_bytes()
    assert math.isfinite(gabctl(*dpo, "-o", "run", *sets(train_steps=20), "--extend", "--json").json["loss"])


@pytest.mark.parametrize("family", ["wikigpt", "qwen3_moe", "granite"])
def test_other_families_start_at_ln_2_whatever_their_dropout(gabctl, tmp_path, pretrain, dpo, family):
    shape = sets(model_family=family, model_experts=4 * (family == "qwen3_moe"), train_steps=2)
    gabctl(*pretrain, *shape, *sets(model_dropout=0.1) * (family == "wikigpt"), "-o", "start")
    result = gabctl(*dpo, "--from", "start", *sets(train_steps=2), "-o", "run", "--json").json
    assert column(tmp_path / "run", "loss")[1] == pytest.approx(math.log(2), abs=1e-5) and result["val_margin"] > 0


def test_two_workers_learn_what_one_does(gabctl, tmp_path, dpo, whole):
    spawn(*dpo, "-o", "run", "--workers", 2)
    assert column(tmp_path / "run", "loss")[1:] == pytest.approx(column(whole, "loss")[1:], abs=1e-3)


@pytest.mark.parametrize("taught", [False, True], ids=["dpo", "teacher"])
def test_a_run_that_is_killed_resumes_to_the_same_bytes(gabctl, start, tmp_path, dpo, whole, pretrain, base, taught):
    line = (*pretrain, "--teacher", base) if taught else dpo
    if taught:
        gabctl(*line, "-o", whole := tmp_path / "whole")
    line = *line, "-o", "run", *sets(train_checkpoint_minutes=0)
    process, step = start(*line), random.randrange(1, 8)
    wait_for(lambda: steps_logged(tmp_path / "run") >= step, process)
    process.kill()
    process.wait()
    gabctl(*line)
    assert tensor_bytes(tmp_path / "run") == tensor_bytes(whole), f"killed after {step} lines"


def test_keys_of_another_command_are_refused(gabctl, dpo, pretrain, base):
    assert "`gabctl dpo`" in gabctl(*pretrain, *sets(dpo_beta=0.2), status=2).stderr
    assert "takes no teacher" in gabctl(*dpo, *sets(train_teacher=base), status=2).stderr
