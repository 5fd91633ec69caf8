"""A model file that is overwritten, cut short or replaced under a running command."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gabctl import formats
from gabctl.errors import FileChangedError
from tests.conftest import command
from tests.formats.helpers import MOE, expected, published, published_arrays

CHANGED = "model.safetensors was overwritten or cut short"


@pytest.fixture
def model(tmp_path):
    published(tmp_path / "other", MOE, {name: -array for name, array in published_arrays(MOE).items()})
    return published(tmp_path / "model", MOE) / "model.safetensors"


def other(model):
    return model.parent.parent / "other" / model.name


def copy_over(model):
    shutil.copyfile(other(model), model)


def copy_over_keeping_the_time(model):
    status = model.stat()
    copy_over(model)
    os.utime(model, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncate(model):
    os.truncate(model, 0)


@pytest.mark.parametrize("change", [copy_over, copy_over_keeping_the_time, truncate])
def test_chat_stops_before_it_answers_from_other_weights(model, change):
    arguments = command("chat", "-m", model, "--temperature", 0, "--max-tokens", 4, "--threads", 2, "--json")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(arguments, **pipes, encoding="utf-8") as chat:
        print("Hello", file=chat.stdin, flush=True)
        assert chat.stdout.readline()
        change(model)
        rest, error = chat.communicate("Hello again\n")
    assert (chat.returncode, rest) == (1, "")
    assert CHANGED in error and "Traceback" not in error


def run_with(hook, model, *arguments):
    """Run a command in which `hook`, a function of gabctl's, first truncates the model."""
    module, name = hook.rsplit(".", 1)
    program = (
        f"import os, importlib; from gabctl.cli import app; module = importlib.import_module({module!r})\n"
        f"def hooked(*given, real=module.{name}, **named):\n"
        f"    os.truncate({str(model)!r}, 4096); return real(*given, **named)\n"
        f"module.{name} = hooked; app.main()"
    )
    arguments = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(arguments, input="Some text.", capture_output=True, text=True, cwd=model.parent.parent)


@pytest.mark.parametrize("arguments", [["eval", "-"], ["generate", "The"]], ids=lambda arguments: arguments[0])
def test_a_truncation_in_the_middle_of_a_step_gives_no_result(model, arguments):
    done = run_with("gabctl.ops.mixture", model, *arguments, "-m", model, "--json")
    assert (done.returncode, done.stdout) == (1, "")
    assert CHANGED in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "output",
    [["out.safetensors"], ["out.safetensors", "--dtype", "q8"], ["out.weights"], ["out", "--to", "transformers"]],
)
def test_a_conversion_whose_source_changes_writes_nothing(model, tmp_path, output):
    done = run_with("os.pwrite", model, "convert", model, *output)
    assert done.returncode == 1 and CHANGED in done.stderr and "Traceback" not in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "other"]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: other(model).replace(model),
        lambda model: model.rename(model.with_name("moved")),
        lambda model: model.with_name("link").hardlink_to(model),
        lambda model: model.chmod(0o400),
        Path.unlink,
    ],
    ids=["mv over", "mv away", "ln", "chmod", "rm"],
)
def test_what_leaves_the_bytes_alone_changes_nothing(model, change):
    transformer, case = formats.load_model(model).transformer, expected(MOE)
    change(model)
    np.testing.assert_allclose(np.array(transformer.logits(case["ids"])), case["logits"], atol=1e-4)


def test_one_changed_model_does_not_stop_another(model):
    changed, untouched = formats.load_model(model), formats.load_model(other(model))
    copy_over(model)
    with pytest.raises(FileChangedError):
        changed.transformer.logits([1, 2])
    assert np.isfinite(untouched.transformer.logits([1, 2])).all()


def test_a_bus_error_from_any_other_map_still_ends_the_process(model):
    program = (
        "import mmap, os, resource, sys; from pathlib import Path; from gabctl.mapped import MappedFile\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "ours, file = MappedFile(Path(sys.argv[1])), open(sys.argv[2])\n"
        "theirs = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)\n"
        "os.truncate(sys.argv[1], 0); os.truncate(sys.argv[2], 0); theirs[-1]"
    )
    assert subprocess.run([sys.executable, "-c", program, model, other(model)], timeout=60).returncode == -signal.SIGBUS
