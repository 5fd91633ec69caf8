"""`gabctl grpo`, mostly on a model that wavers between "yes", "no" and going on for ever."""

import json
import random
import time
from dataclasses import replace

import numpy as np
import pytest

from gabctl import ops
from gabctl.formats import StoredModel, read_model, write_safetensors
from gabctl.model import FAMILIES, initial_weights, preset
from gabctl.train.grpo.rewards import advantages
from gabctl.train.grpo.rows import Group, micro_batches
from tests.conftest import FIXTURES, spawn
from tests.infer import models
from tests.train.conftest import column, metrics, resolved, sets, steps_logged, tensor_bytes, wait_for, write_records

SMALL = sets(grpo_max_tokens=6, grpo_questions_per_step=4, grpo_group_size=4, optimizer_lr=1e-5, train_precision="f32")


@pytest.fixture(scope="module")
def wavering(shelf):
    answers = [[start, word, "<|end|>"] for start in ("<|assistant|>", "</think>") for word in (b"yes", b"no")]
    traces = [["<think>", b"hm", b"m", "</think>"], ["<think>", b"er", b"er"]]
    return models.scripted(shelf / "wavering.safetensors", [*answers, *traces, ["<|assistant|>", b"on ", b"on "]], 64)


@pytest.fixture(scope="module")
def grpo(shelf, wavering):
    records = [{"question": f"Is {n} a number?", "answer": "yes", "liked": ["no", n]} for n in range(40)]
    return "grpo", "--from", wavering, "--data", write_records(shelf / "questions.jsonl", records), *SMALL, "-o", "run"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def reward(tmp_path):
    def write(*body):
        (tmp_path / "rewards.py").write_text("def score(reply, record):\n" + "".join(f"    {line}\n" for line in body))
        return "--reward", "rewards.py:score"

    return write


def samples(run):
    return [json.loads(line) for line in (run / "samples.jsonl").read_bytes().splitlines()]


def assert_same_run(run, other):
    assert tensor_bytes(run) == tensor_bytes(other) and samples(run) == samples(other)
    for key in "step", "tokens", "loss", "reward", "val_reward", "gradient_norm":
        assert column(run, key) == column(other, key)


@pytest.mark.parametrize(("rank", "way"), [(0, "cpu"), (4, "cpu"), (4, "mlx")])
def test_right_replies_become_likelier(gabctl, grpo, run, rank, way):
    with ops.use_definitions(way == "mlx"):
        result = gabctl(*grpo, *sets(train_steps=5, train_eval_every=5, lora_rank=rank, optimizer_lr=0.2), "--json")
    first, last = metrics(run)[1], metrics(run)[-1]
    assert first["reward"] < 0.6 and first["cut_off"] > 0 and first["no_signal"] < 1 and first["reply_tokens"] > 2
    assert (last["reward"], last["no_signal"], last["reply_tokens"], last["gradient_norm"]) == (1, 1, 2, 0)
    assert result.json["val_reward"] == last["val_accuracy"] == 1 and resolved(run)["grpo"]["match"] == "exact"
    assert {(one["reply"], one["reward"]) for one in samples(run)} == {("yes", 1), ("no", 0), ("on " * 6, 0)}
    assert gabctl("generate", "--chat", "Is it?", "-m", run).text.strip() == "yes"


def test_a_function_gets_the_answer_its_trace_and_the_whole_record(gabctl, grpo, run, reward):
    flags = reward("print('noise')", "return reply == record.pop('liked')[0] and reply.thinking == 'hmm'")
    assert gabctl(*grpo, *flags, "--think", *sets(train_steps=6, optimizer_lr=0.2), "--json").json["reward"] == 1
    assert {(one["thinking"], one["reply"]) for one in samples(run) if one["reward"]} == {("hmm", "no")}
    # A trace that reaches the limit is not closed for the model, which would then learn from tokens it never drew.
    assert {one["reply"] for one in samples(run) if one["cut_off"]} == {"er" * 6}
    assert "reward" in gabctl("plot", run).text


def test_no_think_keeps_a_model_from_opening_a_trace(gabctl, grpo, run, tmp_path):
    chains = [["<|assistant|>", "<think>", b"hm", "</think>", b"yes", "<|end|>"], ["<|assistant|>", b"no", "<|end|>"]]
    line = *grpo, "--from", models.scripted(tmp_path / "m.safetensors", chains, 64), *sets(train_steps=1), "--restart"
    gabctl(*line)
    assert 0 < metrics(run)[1]["reward"] < 1
    gabctl(*line, "--no-think")
    assert metrics(run)[1]["reward"] == 0 and samples(run.with_name("run.old-1")) != samples(run)


@pytest.mark.parametrize(("value", "of_cut_off"), [("5", 0), ("-1 - (reply == 'no')", -2)])
def test_a_reply_that_is_cut_off_is_never_ahead(gabctl, grpo, run, reward, value, of_cut_off):
    gabctl(*grpo, *reward(f"return {value}"), *sets(train_steps=1, grpo_group_size=32))
    assert {one["reward"] for one in samples(run) if one["cut_off"]} == {of_cut_off}


def test_equal_rewards_change_nothing_and_the_user_is_told(gabctl, grpo, wavering, run, reward):
    said = gabctl(*grpo, *reward("return -0.1"), *sets(train_steps=2, optimizer_weight_decay=1)).stderr
    assert "8 of the last 8 groups had equal rewards" in said and column(run, "skipped") == [None] * 3
    assert tensor_bytes(run) == {name: weight.tobytes() for name, weight in read_model(wavering).weights.items()}
    said = gabctl(*grpo, *sets(train_steps=1, grpo_max_tokens=1), "--restart").stderr
    assert "raise grpo.max_tokens" in said


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("1 / 0", "ZeroDivisionError: division by zero, at line 2"), ("float('nan')", "returned nan"), ("'1'", "'1'")],
)
def test_a_faulty_reward_saves_and_names_the_example_and_goes_on_once_mended(gabctl, grpo, run, reward, fault, cause):
    line = *grpo, *sets(train_steps=10, data_val_fraction=0)
    said = gabctl(*line, *reward(f"return {fault} if record['liked'][1] == 7 else reply == 'no'"), status=2).stderr
    assert cause in said and "question 8 ('Is 7 a number?')" in said
    mended = reward("return reply == 'no'")
    assert 0 < gabctl(*line, *mended, "--json").json["steps_run"] < 10
    assert gabctl(*line, *mended, "--json").json["steps_run"] == 0
    gabctl(*line, *mended, "-o", "whole")
    assert_same_run(run, run.with_name("whole"))
    assert "grpo.reward was" in gabctl(*line, *reward("return 1"), "-o", "whole", status=2).stderr


def test_only_the_command_line_names_code_to_run(gabctl, grpo, run, reward, tmp_path):
    gabctl(*grpo, *reward("return reply == 'no'"), "--stop-after", 1)
    (tmp_path / "rewards.py").write_text("open('ran', 'w').close()")
    assert "Pass --reward" in gabctl("grpo", run / "recipe.toml", status=2).stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--reward", "rewards.py"], "write FILE.py:FUNCTION"),
        (["--reward", "missing.py:score"], "there is no file missing.py"),
        (["--reward", "rewards.py:other"], "has no function other"),
        (["--reward", "rewards.py:score", "--match", "exact"], "both --match and --reward"),
        (["--match", "number"], "question 1, 'yes', holds no number"),
        (sets(train_tokens=1000), "Give train.steps or train.epochs"),
        (sets(grpo_group_size=1), "group_size"),
        (sets(model_context=4), "no question leaves room"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run_begins(gabctl, grpo, run, reward, flags, message):
    reward("return 1")
    assert message in gabctl(*grpo, *flags, status=2).stderr and not run.exists()


def test_a_dry_run_counts_the_questions(gabctl, wavering, reward, tmp_path):
    lines = [f"Is {n % 30} a number?" for n in range(60)]
    (tmp_path / "questions.txt").write_text("\n".join([*lines, "too long " * 40]))
    line = "grpo", "--from", wavering, "--data", "questions.txt", *reward("return 1"), "--dry-run", "--json"
    result = gabctl(*line, *sets(train_epochs=2, grpo_questions_per_step=4))
    assert [result.json[key] for key in ("questions", "held_out_questions", "steps")] == [52, 8, 26]
    assert "left out: 1, from question 61" in result.stderr
    assert gabctl("grpo", "--dry-run", "--json").json["steps"]


@pytest.fixture(scope="module")
def chaotic(shelf):
    """A random mixture in bf16. A reply is rewarded for ending, which a few do."""
    (shelf / "ending.py").write_text("def score(reply, record):\n    return 1 + len(reply)\n")
    model = models.chaotic(shelf / "chaotic.safetensors", 64)
    return "--from", model, "--reward", f"{shelf}/ending.py:score", *sets(train_precision="bf16", grpo_max_tokens=24)


def test_a_killed_run_ends_with_the_same_bytes(gabctl, start, grpo, chaotic, run):
    line, chance = (*grpo, *chaotic, *sets(train_steps=14, optimizer_lr=1e-3)), random.Random(0)
    for _ in range(2):
        goal = steps_logged(run) + chance.randint(3, 5)
        process = start(*line, *sets(train_checkpoint_minutes=0))
        wait_for(lambda goal=goal: steps_logged(run) >= goal, process)
        time.sleep(chance.random() / 50)
        process.kill()
        process.wait()
    assert 0 < gabctl(*line, "--json").json["steps_run"] < 14
    gabctl(*line, "-o", "whole", "--threads", 1)
    assert_same_run(run, run.with_name("whole"))
    assert sum(map(bool, column(run, "gradient_norm"))) > 3


def test_two_workers_learn_what_one_does(gabctl, grpo, run, reward):
    line = *grpo, *reward("return reply == 'no'"), *sets(train_steps=3, train_micro_tokens=32)
    spawn(*line, "--workers", 2, cwd=run.parent)  # a process can join only one group of workers
    gabctl(*line, "-o", "alone")
    assert samples(run) == samples(run.with_name("alone"))
    np.testing.assert_allclose(*(column(one, "gradient_norm")[1:] for one in (run, run.with_name("alone"))), 1e-4)


def test_a_fault_on_another_worker_is_told_by_the_leader(grpo, run, reward):
    flags = reward("import os", "return None if 'MLX_RANK' in os.environ else 1")
    assert "returned None" in spawn(*grpo, *flags, "--workers", 2, status=2, cwd=run.parent).stderr


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_every_family_can_be_trained(gabctl, grpo, chaotic, run, family, tmp_path):
    vocabulary = read_model(FIXTURES / "tiny-moe").vocabulary
    mixture = {"experts": 4} if FAMILIES[family].mixture is not False else {}
    config = preset(family, vocab=vocabulary.size, dim=32, layers=1, heads=2, hidden=32, context=64, **mixture)
    config = replace(config, residual_multiplier=0.5, logits_divisor=2) if "granite" in family else config
    weights = {name: np.array(weight) for name, weight in initial_weights(config, 0).items()}
    write_safetensors(tmp_path / "start.safetensors", StoredModel(config, weights, vocabulary))
    gabctl(*grpo, *chaotic, "--from", "start.safetensors", *sets(train_steps=1, grpo_group_size=16, lora_rank=2))
    assert metrics(run)[1]["gradient_norm"] > 0


def test_a_row_holds_each_prompt_and_each_distinct_reply_once():
    replies = [[7, 8, 0], [7, 9, 0], [7, 8, 0], [7, 9, 0]]
    groups = [Group([1, 2, own], replies, advantages([own, 3, own, 3])) for own in (3, 4, 5)]
    (row,) = micro_batches(groups, 100)
    assert row.ids.tolist() == [[1, 2, 4, 7, 8, 7, 9, 5, 7, 8, 7, 9]]
    assert [batch.ids.size for batch in micro_batches(groups, 10)] == [10, 5]
