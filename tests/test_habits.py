"""What every command does at the edges: pipes, locales, paths and outputs."""

import fcntl
import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import FIXTURES, command, spawn

MOE = FIXTURES / "tiny-moe"
RUN = FIXTURES / "run-v1"
LEARN = "train-bpe", "-", "--chars"


def into_a_closed_pipe(*arguments, stdin=b""):
    reading, writing = os.pipe()
    os.close(reading)
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    with os.fdopen(writing, "wb") as pipe:
        return subprocess.run(command(*arguments), input=stdin, stdout=pipe, stderr=subprocess.PIPE, env=environment)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_ends_a_command_silently_as_it_ends_cat(flags):
    done = into_a_closed_pipe("inspect", MOE, *flags)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_closed_pipe_does_not_hide_a_failed_check():
    done = into_a_closed_pipe("eval", "-", "-m", MOE, "--max-loss", 0.01, stdin=b"Some text to score.")
    assert done.returncode == 1
    assert b"above the limit" in done.stderr


def test_closed_standard_streams_are_empty():
    done = subprocess.run(["sh", "-c", '"$@" <&- >&-', "sh", *command("decode", "-v", MOE)], stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_pipe_gets_utf_8_in_any_locale():
    shown = spawn("encode", "-v", MOE, "--show", stdin=b"a", env={"PYTHONIOENCODING": "latin-1"})
    assert shown.text == "a│\n"


@pytest.mark.parametrize(("name", "advice"), [("missing.txt", "Check the path."), (".", "Name a file.")])
def test_a_bad_path_says_what_to_do(gabctl, name, advice):
    message = gabctl("decode", name, "-v", MOE, status=2).stderr
    assert message.startswith(f"error: {name}: ") and message.endswith(f"{advice}\n")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["encode", "Hello there", "-v", MOE], "--text"),
        (["eval", MOE / "model.weights"], "gabctl eval -m"),
        (["eval", FIXTURES / "run-v1" / "run"], "gabctl eval -m"),
        (["inspect", MOE / "logits.npy"], "a shard folder or a run"),
        (["pretrain", MOE / "config.json"], "gabctl recipe show"),
        (["inspect"], "gabctl inspect PATH"),
        (["chat", MOE], "Name a model with -m"),
        (["generate", "Once", "upon", "-m", MOE], "in quotes"),
    ],
)
def test_the_wrong_kind_of_argument_is_told_the_right_kind(gabctl, arguments, advice):
    assert advice in gabctl(*arguments, status=2).stderr


@pytest.mark.parametrize("arguments", [["shard", "", "-v", MOE, "-o", "data"], ["encode", "-v", ""]])
def test_an_unset_variable_does_not_stand_for_the_current_folder(gabctl, arguments):
    Path("private.txt").write_text("Not meant for the corpus.")
    shutil.copy(MOE / "vocab.json", ".")
    assert "name is empty" in gabctl(*arguments, status=2).stderr


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no such names")
def test_shards_open_under_a_name_that_is_not_utf_8_and_a_recipe_refuses_it(gabctl):
    folder = os.fsdecode(b"caf\xe9")
    made = gabctl("shard", "-", "-v", MOE, "-o", folder, "--json", stdin="Some text to shard.").json
    assert gabctl("inspect", folder, "--json").json["tokens"] == made["tokens"]
    assert "Rename it" in spawn("pretrain", "mini", "--data", folder, status=2).stderr


def test_force_never_puts_a_file_in_the_place_of_a_pipe_or_device(gabctl):
    os.mkfifo("pipe")
    assert "ordinary file" in gabctl(*LEARN, "-o", "pipe", "--force", stdin="text", status=2).stderr
    assert Path("pipe").is_fifo()


def test_a_private_output_stays_private_when_it_is_replaced(gabctl):
    path = Path("vocab.json")
    path.touch(0o600)
    gabctl(*LEARN, "--force", stdin="text")
    assert path.stat().st_size and stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_terminated_conversion_leaves_nothing_behind(tmp_path):
    program = (
        "import signal; from gabctl.cli import app; from gabctl.formats.safetensors import tensor_file\n"
        "tensor_file.write_arrays = lambda *_: signal.raise_signal(signal.SIGTERM)\n"
        "app.main()"
    )
    done = subprocess.run([sys.executable, "-c", program, "convert", MOE, tmp_path / "model.safetensors"])
    assert done.returncode == 130
    assert not list(tmp_path.iterdir())


def halted_conversion(*output):
    """A conversion that has started to write, and waits there."""
    program = (
        "import sys; from gabctl.cli import app; from gabctl.formats.safetensors import tensor_file as file\n"
        "file.write_arrays = lambda *given, real=file.write_arrays: (print(flush=True), input(), real(*given))\n"
        "app.main()"
    )
    arguments = [sys.executable, "-c", program, "convert", MOE, *output]
    process = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


@pytest.mark.parametrize("flags", [[], ["--to", "transformers"]])
def test_the_next_conversion_removes_what_a_killed_one_left_and_spares_a_live_ones(gabctl, tmp_path, flags):
    with halted_conversion("live.safetensors", *flags) as live:
        with halted_conversion("killed.safetensors", *flags) as killed:
            killed.kill()
        assert len(list(tmp_path.glob(".*"))) == 2
        gabctl("convert", MOE, "next.weights")
        assert [path.name.split(".")[1] for path in tmp_path.glob(".*")] == ["live"]
        live.communicate(b"\n")
    assert live.returncode == 0 and not list(tmp_path.glob(".*"))


def test_a_writer_in_another_container_is_known_by_its_lock(gabctl):
    partial = Path(".out.safetensors.gabctl-999999999-0123abcd.partial")
    with partial.open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        gabctl("convert", MOE, "out.safetensors")
        assert partial.exists()
    gabctl("convert", MOE, "out.safetensors")
    assert not partial.exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["convert", MOE],
        *(["convert", MOE, "--to", program] for program in ("transformers", "ollama", "mlx")),
        [*LEARN, "-o"],
        ["shard", "-", "-v", MOE, "-o"],
        ["pretrain", RUN / "run/recipe.toml", "--data", RUN / "data", "-o"],
        ["pretrain", "mini", "--from", RUN / "run", "--data", RUN / "data", "-o"],
        ["demo", "-o"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_an_output_that_is_a_link_to_itself_is_refused(gabctl, arguments):
    Path("loop.safetensors").symlink_to("loop.safetensors")
    assert "loop.safetensors" in gabctl(*arguments, "loop.safetensors", stdin="Some text.", status=2).stderr
    assert Path("loop.safetensors").is_symlink()


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not enforce ulimit -v")
@pytest.mark.parametrize(
    ("arguments", "megabytes"),
    [
        (["generate", "-m", MOE], 60),
        (["shard", "-", "-v", MOE, "-o", "data"], 300),
        (["inspect", "huge.weights"], 3000),
    ],
    ids=["at the first import", "at a later one", "mapping a model"],
)
def test_running_out_of_address_space_is_said_in_one_line(tmp_path, arguments, megabytes):
    with (tmp_path / "huge.weights").open("wb") as file:
        file.truncate(4_113_908_736)
    limited = ["sh", "-c", f'ulimit -v {megabytes * 1000} && exec "$@"', "sh", *command(*arguments)]
    done = subprocess.run(limited, input="Some text.", capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 1
    assert re.fullmatch(r"error: out of memory: `ulimit -v` .*\n", done.stderr)


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not enforce ulimit -v")
def test_a_library_that_aborts_under_that_limit_is_explained():
    program = "import os; from gabctl.cli import app, inspect; inspect.choose_model = lambda _: os.abort(); app.main()"
    limited = ["sh", "-c", 'ulimit -v 8000000 && exec "$@"', "sh", sys.executable, "-c", program, "inspect", MOE]
    done = subprocess.run(limited, capture_output=True, text=True)
    assert done.returncode == 1 and "most likely out of memory: `ulimit -v`" in done.stderr
