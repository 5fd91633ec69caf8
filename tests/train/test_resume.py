import json
import random
import resource
import shutil
import signal
import time
from itertools import pairwise

import pytest

from gabctl.formats import read_model
from gabctl.train.job import Request
from gabctl.train.session import Sitting, open_session
from gabctl.train.step import Trainer
from tests.conftest import FIXTURES
from tests.train.conftest import (
    WIKIGPT,
    column,
    metrics,
    saved_steps,
    sets,
    steps_logged,
    tensor_bytes,
    wait_for,
)

KILLS = 3  # for each model; every one costs the start of a process


@pytest.fixture
def run(tmp_path):
    return tmp_path / "runs/tiny"


def assert_same_run(run, other):
    assert tensor_bytes(run) == tensor_bytes(other)
    for key in "step", "tokens", "loss", "lr", "val_loss", "gradient_norm":
        assert column(run, key) == column(other, key)


def test_a_stopped_run_resumes_to_the_same_bytes(gabctl, pretrain, base, run):
    first = gabctl(*pretrain, "--stop-after", 4, "--json").json
    assert (first["step"], first["finished"]) == (4, False) and not (run / "model.safetensors").exists()
    assert gabctl(*pretrain, "--stop-after", 3, "--json").json["step"] == 7
    assert gabctl(*pretrain, "--json").json["steps_run"] == 5
    assert_same_run(run, base)
    assert saved_steps(run) == [7, 12]


@pytest.mark.parametrize("model", [[], WIKIGPT], ids=["mixture", "wikigpt with dropout"])
def test_a_killed_run_ends_with_the_same_bytes(gabctl, start, pretrain, model, run, tmp_path):
    line = *pretrain, *model, *sets(train_steps=60, train_context_schedule="[[0, 16], [0.1, 32]]")
    chance = random.Random(0)
    for kill in range(KILLS):
        goal = steps_logged(run) + chance.randint(2, 5)
        process = start(*line, *sets(train_checkpoint_minutes=0))
        wait_for(lambda goal=goal: steps_logged(run) >= goal, process)
        if kill % 2:
            time.sleep(chance.random() / 100)
        else:
            wait_for(lambda: any(run.glob("checkpoints/.*.partial")), process)
        process.kill()
        process.wait()
    assert gabctl(*line, "--json").json["steps_run"] < 60
    gabctl(*line, "-o", "whole")
    assert_same_run(run, tmp_path / "whole")
    assert not list(run.rglob("*.partial"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits_and_a_second_process_is_refused(gabctl, start, pretrain, run, number):
    line = *pretrain, *sets(train_steps=100_000)
    process = start(*line, "--json", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_for(lambda: steps_logged(run) > 2, process)
    for flags in [], ["--restart"]:
        assert "another process" in gabctl(*line, *flags, status=2).stderr
    process.send_signal(number)
    stdout, stderr = process.communicate()
    assert process.returncode == 130 and "resume" in stderr
    assert saved_steps(run) == [json.loads(stdout)["step"]] == [steps_logged(run)]


def test_a_signal_saves_even_if_it_also_ended_the_reader_of_the_messages(start, pretrain, run):
    process = start(*pretrain, *sets(train_steps=100_000))  # as Ctrl-C does to `2>&1 | tee log`
    wait_for(lambda: steps_logged(run) > 2, process)
    process.stderr.close()
    process.terminate()
    process.wait(60)
    assert saved_steps(run) == [steps_logged(run)]


def test_a_run_that_can_no_longer_show_its_progress_saves_before_it_ends(pretrain, tiny, text, base, run, gabctl):
    def show(metrics):
        if metrics["step"] == 5:
            raise BrokenPipeError

    request = Request("pretrain", str(tiny), [f"data.path={text}"])
    with open_session(request, Sitting(run)) as session, pytest.raises(BrokenPipeError):
        session.train(show)
    assert gabctl(*pretrain, "--json").json["steps_run"] == 7
    assert_same_run(run, base)


def test_a_run_stopped_during_its_last_evaluation_finishes(gabctl, pretrain, base, run, monkeypatch):
    score = Trainer.score

    def score_after_a_signal(trainer, batches, *, stop):
        if trainer.updates == 12:
            signal.raise_signal(signal.SIGTERM)
        return score(trainer, batches, stop=stop)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "score", score_after_a_signal)
        assert not gabctl(*pretrain, "--json", status=130).json["finished"]
    assert saved_steps(run) == [12]
    assert gabctl(*pretrain, "--json").json["finished"]
    assert_same_run(run, base)


def test_a_failed_save_loses_nothing_that_was_saved(gabctl, pretrain, base, run):
    gabctl(*pretrain, "--stop-after", 4)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = (run / "checkpoints/step-00000004/state.safetensors").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - 1000, before[1]))
    try:
        stderr = gabctl(*pretrain, status=1).stderr
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "step-00000004 is intact" in stderr
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-00000004"]
    gabctl(*pretrain)
    assert_same_run(run, base)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["model.safetensors", "state.safetensors", "checksums.json"])
@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:20]), lambda path: path.unlink()]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(gabctl, pretrain, base, run, name, damage):
    gabctl(*pretrain, *sets(train_checkpoint_minutes=0), "--stop-after", 9)
    damage(run / "checkpoints/step-00000009" / name)
    result = gabctl(*pretrain, "--json")
    assert "step-00000009 is damaged" in result.stderr and result.json["steps_run"] == 4
    assert_same_run(run, base)


def test_a_run_with_no_sound_checkpoint_is_left_as_it_is(gabctl, pretrain, run):
    gabctl(*pretrain, "--stop-after", 2)
    flip_a_bit(run / "checkpoints/step-00000002/state.safetensors")
    assert "--restart" in gabctl(*pretrain, status=2).stderr
    assert saved_steps(run) == [2] and steps_logged(run) == 2


def test_a_changed_recipe_or_data_is_refused_by_name(gabctl, pretrain, tiny, other_text, base):
    gabctl(*pretrain, "--stop-after", 2)
    assert "optimizer.lr was 0.01 and is now 0.5" in gabctl(*pretrain, *sets(optimizer_lr=0.5), status=2).stderr
    assert "train.micro_tokens" in gabctl(*pretrain, *sets(train_micro_tokens=128), status=2).stderr
    assert str(other_text) in gabctl("pretrain", tiny, "--data", other_text, status=2).stderr
    assert "the weights from" in gabctl(*pretrain, "--from", base, status=2).stderr


def test_what_cannot_alter_the_result_may_change(gabctl, pretrain, tiny, text, base, run, tmp_path):
    gabctl(*pretrain, "--stop-after", 2)
    moved = shutil.copytree(text, tmp_path / "moved")
    changes = sets(train_eval_every=5, train_checkpoint_minutes=0, train_keep_checkpoints=3)
    gabctl("pretrain", tiny, "--data", moved, *changes, "--threads", 1)
    assert tensor_bytes(run) == tensor_bytes(base) and saved_steps(run) == [10, 11, 12]


def test_a_run_resumes_from_its_own_recipe(gabctl, pretrain, base, run):
    gabctl(*pretrain, "--stop-after", 2)
    gabctl("pretrain", run / "recipe.toml")
    assert_same_run(run, base)


def test_a_finished_run_says_so_even_without_checkpoints(gabctl, pretrain, run):
    first = gabctl(*pretrain, "--json").json
    shutil.rmtree(run / "checkpoints")
    again = gabctl(*pretrain, "--json")
    assert "finished" in again.stderr and again.json == first | {"steps_run": 0}


def test_extend_goes_on_under_the_longer_schedule(gabctl, pretrain, base, run, tmp_path):
    gabctl(*pretrain)
    assert "--extend" in gabctl(*pretrain, *sets(train_steps=20), status=2).stderr
    gabctl(*pretrain, *sets(train_steps=8), "--extend", status=2)
    assert gabctl(*pretrain, *sets(train_steps=20), "--extend", "--stop-after", 2, "--json").json["step"] == 14
    assert not (run / "model.safetensors").exists()
    assert (run / "checkpoints/final-12.safetensors").read_bytes() == (base / "model.safetensors").read_bytes()
    assert gabctl(*pretrain, *sets(train_steps=20), "--json").json["steps_run"] == 6
    gabctl(*pretrain, *sets(train_steps=20), "-o", "long")
    rates, longer = column(run, "lr"), column(tmp_path / "long", "lr")
    assert rates[:12] == column(base, "lr") and rates[-3:] == longer[-3:]


def test_extend_neither_jumps_the_learning_rate_nor_shrinks_the_context(gabctl, pretrain, run, tmp_path):
    line = *pretrain, *sets(train_context_schedule="[[0, 8], [0.6, 16], [0.85, 32]]")
    for folder, stops in ("whole", []), (run, ["--stop-after", 3]):
        gabctl(*line, "-o", folder)
        gabctl(*line, *sets(train_steps=80), "-o", folder, "--extend", *stops)
    gabctl(*line, *sets(train_steps=80))
    assert_same_run(run, tmp_path / "whole")
    rates = column(run, "lr")[11:]
    assert max(after / before for before, after in pairwise(rates)) < 1.25 and max(rates) > 5 * rates[0]
    assert set(column(run, "context")[11:]) == {32}


def test_restart_if_changed_retrains_only_for_another_recipe_data_or_start(
    gabctl, pretrain, tiny, other_text, base, run
):
    def steps_run(*line):
        return gabctl(*line, "--restart-if-changed", "--json").json["steps_run"]

    short = sets(train_steps=2)
    assert [steps_run(*pretrain, *short, *flags) for flags in (["--stop-after", 1], [], [])] == [1, 1, 0]
    assert steps_run(*pretrain, *short, *sets(train_keep_checkpoints=5)) == 0
    assert steps_run(*pretrain, *short, *sets(optimizer_clip=2)) == steps_run(*pretrain, *short) == 2
    assert steps_run("pretrain", tiny, "--data", other_text, *short) == 2
    assert [steps_run("pretrain", tiny, "--data", other_text, *short, "--from", base) for _ in "12"] == [2, 0]
    assert len(list(run.parent.glob("tiny.old-*"))) == 4


def test_defaults_that_suited_the_old_run_do_not_stand_in_the_way_of_a_restart(gabctl, pretrain):
    gabctl(*pretrain, *sets(train_steps=1))
    line = *pretrain, *sets(train_steps=1, model_context=16)
    assert "model.context was 32 and is now 16" in gabctl(*line, status=2).stderr
    assert gabctl(*line, "--restart-if-changed", "--json").json["steps_run"] == 1


def test_a_key_that_is_no_longer_given_is_a_change(gabctl, base, chats):
    line = "finetune", "finetune", "--from", base, "--data", chats, "--stop-after", 1
    gabctl(*line, *sets(optimizer_lr=0.05))
    assert "optimizer.lr was 0.05" in gabctl(*line, status=2).stderr


def test_restart_moves_the_old_run_aside(gabctl, pretrain, base, run):
    gabctl(*pretrain)
    (run / "notes.txt").write_text("mine")
    gabctl(*pretrain, *sets(model_heads=5), "--restart", status=2)
    assert gabctl(*pretrain, *sets(train_steps=3), "--restart", "--json").json["steps_run"] == 3
    assert_same_run(run.with_name("tiny.old-1"), base)
    assert len(metrics(run)) == 3 and (run / "notes.txt").exists()


def test_a_run_in_progress_can_be_scored_and_continued_as_text(gabctl, pretrain, run):
    gabctl(*pretrain, "--stop-after", 4)
    assert gabctl("eval", "-m", run, "--json").json["loss"] == pytest.approx(column(run, "val_loss")[-1], abs=0.02)
    assert gabctl("generate", "the", "-m", run, "--max-tokens", 3, "--temperature", 0, "--json").json["token_ids"]


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step-00000002/checksums.json", "recipe.toml"])
def test_a_run_from_a_newer_gabctl_is_refused(gabctl, pretrain, run, name):
    gabctl(*pretrain, "--stop-after", 2)
    path = run / name
    path.write_text(path.read_text().replace('"version":3', '"version":4').replace("version = 1", "version = 2"))
    assert "Upgrade gabctl" in gabctl(*pretrain, status=2).stderr


def test_a_stored_version_1_run_still_resumes(gabctl, tmp_path):
    sample = shutil.copytree(FIXTURES / "run-v1", tmp_path / "sample")
    result = gabctl("pretrain", sample / "run/recipe.toml", "--data", sample / "data", "--json").json
    assert (result["step"], result["steps_run"]) == (4, 2)
    assert result["val_loss"] == pytest.approx(json.loads((sample / "expected.json").read_text())["val_loss"], abs=1e-4)
    assert read_model(sample / "run").config.experts == 2
