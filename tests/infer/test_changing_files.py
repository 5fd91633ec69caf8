"""A model file that is written over while a command runs on it."""

import json
import os
import shutil
import subprocess

import pytest

from tests.conftest import command
from tests.infer import models
from tests.infer.test_eval import prose


def overwrite(path):
    """As `cp` does: in place."""
    shutil.copyfile(models.chaotic(path.with_name("other.safetensors"), 256), path)


def truncate(path):
    os.truncate(path, 0)


every_change = pytest.mark.parametrize("change", [overwrite, truncate])


def started(*arguments):
    return subprocess.Popen(command(*arguments), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def stopped_with_an_error(process, stdin=b""):
    out, err = process.communicate(stdin)
    assert process.returncode == 1 and b"m.safetensors" in err and b"Traceback" not in err, err
    return out


@every_change
def test_chat_gives_no_other_answer(tmp_path, change):
    with started("chat", "-m", path := models.polite(tmp_path / "m.safetensors"), "--json") as process:
        process.stdin.write(b"Hi\n")
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["text"] == models.ANSWER_TEXT
        change(path)
        assert not stopped_with_an_error(process, b"Hi\n")


def test_chat_goes_on_with_its_model_when_another_is_renamed_over_it(tmp_path):
    with started("chat", "-m", path := models.polite(tmp_path / "m.safetensors"), "--json") as process:
        process.stdin.write(b"Hi\n")
        process.stdin.flush()
        first = process.stdout.readline()
        models.chaotic(path, 256)
        assert (process.communicate(b"Hi\n")[0], process.returncode) == (first, 0)


@every_change
def test_generate_writes_nothing_of_the_other_model(tmp_path, change):
    path = models.endless(tmp_path / "m.safetensors")
    with started("generate", "<|assistant|>", "-m", path, "--max-tokens", 10**9) as process:
        first = os.read(process.stdout.fileno(), 3)
        change(path)
        assert set((first + stopped_with_an_error(process)).split()) <= {b"on", b"and"}


@every_change
def test_eval_gives_no_score(tmp_path, change):
    os.mkfifo(text := tmp_path / "text")
    with started("eval", text, "-m", path := models.polite(tmp_path / "m.safetensors")) as process:
        with text.open("w") as pipe:  # it opens once the model is loaded
            change(path)
            pipe.write(prose(100))
        assert not stopped_with_an_error(process)
