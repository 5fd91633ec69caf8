import io
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import mlx.core as mx
import pytest
from hypothesis import settings

from gabctl import ops
from gabctl.cli import app

FIXTURES = Path(__file__).parent / "fixtures"

# No test may reach the Hub, or find a model in the developer's own cache of it.
# The settings from before are kept for `real_model`, in a variable since pytest's workers inherit the changed ones.
_HUB_SETTINGS = "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE"
_OWN_SETTINGS = json.dumps({name: os.environ[name] for name in _HUB_SETTINGS if name in os.environ})
_OUTER_ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in _HUB_SETTINGS}
_OUTER_ENVIRONMENT |= json.loads(os.environ.setdefault("GABCTL_TEST_HUB_SETTINGS", _OWN_SETTINGS))
_HUB_HOME = tempfile.TemporaryDirectory(prefix="gabctl-hub-")
os.environ |= {"HF_HOME": _HUB_HOME.name, "HF_HUB_CACHE": _HUB_HOME.name, "HF_HUB_OFFLINE": "1"}

# Tests and the commands that they start run on the CPU unless they ask for `backend`.
os.environ["GABCTL_DEVICE"] = "cpu"
ops.use_device("cpu")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@dataclass
class Result:
    status: int
    stdout: bytes
    stderr: str

    @property
    def text(self):
        return self.stdout.decode()

    @property
    def json(self):
        return json.loads(self.stdout)


def check(result, status):
    assert status is None or result.status == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


@pytest.fixture
def gabctl(tmp_path, monkeypatch, capfdbinary):
    """Run a command line in this process, in an empty folder, and check its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GABCTL_MODEL", raising=False)

    def run(*arguments, stdin=b"", status=0):
        data = stdin.encode() if isinstance(stdin, str) else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data)), encoding="utf-8"))
        capfdbinary.readouterr()
        code = app.run([str(argument) for argument in arguments])
        out, err = capfdbinary.readouterr()
        return check(Result(code, out, err.decode()), status)

    return run


def command(*arguments):
    return [sys.executable, "-m", "gabctl", *map(str, arguments)]


def spawn(*arguments, stdin=b"", status=0, env=None, cwd=None):
    """Run a command line as a process of its own, for what a test cannot see from inside."""
    done = subprocess.run(command(*arguments), input=stdin, capture_output=True, env=os.environ | (env or {}), cwd=cwd)
    return check(Result(done.returncode, done.stdout, done.stderr.decode()), status)


@pytest.fixture(scope="session")
def real_model():
    """Give the folder of a model from the Hub. The tests that use it run only with GABCTL_TEST_HUB=1."""
    if os.environ.get("GABCTL_TEST_HUB") != "1":
        pytest.skip("downloads a model: set GABCTL_TEST_HUB=1")
    script = "import sys; from gabctl.formats import find_model; print(find_model(sys.argv[1]).parent)"

    @cache
    def fetch(name):
        program = [sys.executable, "-c", script, name]
        return Path(subprocess.check_output(program, env=_OUTER_ENVIRONMENT, text=True).strip())

    return fetch


@pytest.fixture
def uncompiled():
    """On a CPU, `mx.compile` calls a C++ compiler for every kernel, which takes a second or two each."""
    if ops.current_device() == "cpu":
        mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture(autouse=True)
def _on_the_cpu():
    ops.use_device("cpu")


@pytest.fixture(params=["kernels", "definitions", *(["gpu"] if ops.gpu_available() else [])])
def backend(request, monkeypatch, _on_the_cpu):
    """Run a test through the CPU kernels, again through the MLX definitions, and on a GPU if there is one."""
    if request.param == "gpu":
        monkeypatch.setenv("GABCTL_DEVICE", "gpu")
        ops.use_device("gpu")
    with ops.use_definitions(request.param == "definitions"):
        yield request.param
