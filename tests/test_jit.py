"""The disk cache of compiled code can cost time, but never a result."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gabctl

PROGRAM = """
import logging
logging.basicConfig(level=logging.INFO)
from gabctl.outer import outer
print(outer(5), outer(0.5))
"""


@pytest.fixture
def project(tmp_path):
    """A copy of the compiler's modules, with a compiled function that calls one in another file."""
    package = tmp_path / "gabctl"
    package.mkdir()
    for name in "__init__.py", "jit.py", "files.py", "errors.py":
        shutil.copy(Path(gabctl.__file__).with_name(name), package)
    header = "from gabctl import jit\n"
    (package / "inner.py").write_text(f"{header}@jit.compiled\ndef inner(x): return x * 2\n")
    (package / "outer.py").write_text(
        f"{header}from gabctl.inner import inner\n@jit.compiled\ndef outer(x): return inner(x) + 1\n"
    )
    return tmp_path


def start(project, program=PROGRAM):
    environment = os.environ | {"GABCTL_CACHE": str(project / "cache"), "PYTHONPATH": str(project)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-B", "-c", program], cwd=project, env=environment, text=True, **pipes)


def finish(process):
    """What it printed, and whether it compiled."""
    out, err = process.communicate()
    assert process.returncode == 0, err
    return out.strip(), "Compiling" in err


def test_first_runs_at_once_agree_and_the_next_compiles_nothing(project):
    assert [finish(process)[0] for process in [start(project), start(project)]] == ["11 2.0"] * 2
    assert finish(start(project)) == ("11 2.0", False)


def test_an_edit_in_another_file_is_noticed(project):
    finish(start(project))
    inner = project / "gabctl" / "inner.py"
    inner.write_text(inner.read_text().replace("* 2", "* 4"))
    assert finish(start(project)) == ("21 3.0", True)


def test_damaged_entries_are_compiled_again(project):
    finish(start(project))
    for index, entry in enumerate(sorted((project / "cache" / "kernels").iterdir())):
        data = bytearray(entry.read_bytes())
        data[len(data) // 3] ^= 1
        entry.write_bytes(data if index % 2 else data[: index * 40])
    assert finish(start(project)) == ("11 2.0", True)
    assert finish(start(project)) == ("11 2.0", False)


def test_a_cache_that_cannot_be_written_only_costs_time(project):
    (project / "cache").write_text("a file in the folder's place stops root too")
    assert finish(start(project)) == ("11 2.0", True)


def test_an_edit_during_a_run_does_not_leave_the_old_code_under_the_new_name(project):
    edit = "p = __import__('pathlib').Path('gabctl/inner.py'); p.write_text(p.read_text().replace('* 2', '* 4'))"
    assert finish(start(project, PROGRAM.replace("print(", f"{edit}\nprint(")))[0] == "11 2.0"
    assert finish(start(project))[0] == "21 3.0"
