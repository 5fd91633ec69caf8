"""Files that change under a running command."""

import os
import shutil
import signal

import pytest

from gabctl.train.parameters.full import AllWeights
from gabctl.train.step import Trainer
from tests.train.conftest import saved_steps, sets, steps_logged, tensor_bytes, wait_for


@pytest.fixture
def after_three_steps(monkeypatch):
    """Do something once, in the middle of the next run."""

    def arrange(action):
        step, pending = Trainer.step, [action]

        def step_after_it(trainer, *arguments, **options):
            if trainer.updates == 3 and pending:
                pending.pop()()
            return step(trainer, *arguments, **options)

        monkeypatch.setattr(Trainer, "step", step_after_it)

    return arrange


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_suspended_run_leaves_the_new_run_in_its_folder_alone(gabctl, start, pretrain, tmp_path):
    run = tmp_path / "runs/tiny"
    process = start(*pretrain, *sets(train_steps=300, train_checkpoint_minutes=0, train_seed=1))
    wait_for(lambda: steps_logged(run) > 2, process)
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    shutil.rmtree(run)
    gabctl(*pretrain)
    new = contents(run)
    process.send_signal(signal.SIGCONT)
    assert "was deleted, moved or replaced" in process.communicate(timeout=60)[1] and process.returncode == 1
    assert contents(run) == new


@pytest.mark.parametrize("writing", ["write_checkpoint", "write_model"])
def test_a_folder_that_is_replaced_during_a_save_is_left_alone(gabctl, pretrain, base, writing, monkeypatch, tmp_path):
    write, run = getattr(AllWeights, writing), tmp_path / "run"

    def write_too_late(*arguments):
        shutil.rmtree(run)
        shutil.copytree(base, run)
        write(*arguments)

    monkeypatch.setattr(AllWeights, writing, write_too_late)
    gabctl(*pretrain, *sets(train_steps=2), "-o", run, status=1)
    assert contents(run) == contents(base)


@pytest.mark.parametrize("truncated", [False, True], ids=["overwritten", "truncated"])
def test_a_base_that_changes_under_lora_never_enters_the_result(
    gabctl, base, chats, after_three_steps, truncated, tmp_path
):
    frozen = tmp_path / "base.safetensors"
    original = (base / "model.safetensors").read_bytes()
    frozen.write_bytes(original)
    line = "finetune", "lora", "--from", frozen, "--data", chats, *sets(train_steps=6, train_precision="f32")
    gabctl(*line, "-o", "whole")
    after_three_steps(lambda: frozen.write_bytes(b"" if truncated else original[:-20_000] + bytes(20_000)))
    assert str(frozen) in gabctl(*line, "-o", "run", status=1).stderr
    assert saved_steps(tmp_path / "run") == [3] and not (tmp_path / "run/model.safetensors").exists()
    gabctl(*line, "-o", "run", status=2)
    frozen.write_bytes(original)
    gabctl(*line, "-o", "run")
    assert tensor_bytes(tmp_path / "run") == tensor_bytes(tmp_path / "whole")


def test_a_start_that_changes_after_it_was_copied_does_no_harm(gabctl, pretrain, base, after_three_steps, tmp_path):
    copy = shutil.copytree(base, tmp_path / "copy")
    gabctl(*pretrain, "--from", copy, "-o", "whole")
    after_three_steps(lambda: (copy / "model.safetensors").write_bytes(b""))
    gabctl(*pretrain, "--from", copy, "-o", "run")
    assert tensor_bytes(tmp_path / "run") == tensor_bytes(tmp_path / "whole")


@pytest.mark.parametrize("truncated", [False, True], ids=["zeroed", "truncated"])
def test_a_shard_that_goes_bad_saves_and_stops(gabctl, tiny, text, base, after_three_steps, truncated, tmp_path):
    shard = shutil.copytree(text, tmp_path / "data") / "train-00000.arrow"
    original, line = shard.read_bytes(), ("pretrain", tiny, "--data", "data", "-o", "run")
    after_three_steps(lambda: shard.write_bytes(original[:100] if truncated else bytes(len(original))))
    result = gabctl(*line, status=None)
    assert result.status and shard.name in result.stderr and saved_steps(tmp_path / "run") == [4]
    shard.write_bytes(original)
    gabctl(*line)
    assert tensor_bytes(tmp_path / "run") == tensor_bytes(base)
