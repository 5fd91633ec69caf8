"""The wheel, and what a user meets before any command runs."""

import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.build import build_wheel

from gabctl import __version__, installing
from gabctl.cli.app import COMMANDS

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def unpacked_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        wheel = folder / build_wheel(str(folder))
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder / "site"


def files_under(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts and not path.name.startswith(".")}


def test_the_wheel_holds_every_file_of_the_package_the_recipes_and_the_licence(unpacked_wheel):
    recipes = {"recipes" / path for path in files_under(ROOT / "recipes")}
    assert files_under(unpacked_wheel / "gabctl") == files_under(ROOT / "gabctl") | recipes
    assert list(unpacked_wheel.glob("*.dist-info/licenses/LICENSE"))


def test_the_wheel_finds_its_own_recipes(unpacked_wheel):
    script = "from gabctl.train.recipe import find_recipe; print(find_recipe('recipes/gab1b.toml'))"
    found = subprocess.check_output([sys.executable, "-c", script], cwd=unpacked_wheel, text=True)
    assert Path(found.strip()) == unpacked_wheel / "gabctl" / "recipes" / "gab1b.toml"


def test_the_version_is_shown(gabctl):
    assert gabctl("--version").text == f"gabctl {__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_ends_with_an_example(gabctl, command):
    assert f"gabctl {command}" in gabctl(command, "--help").text.rpartition("Example:")[2]


def test_help_imports_nothing_heavy():
    script = "import sys; from gabctl.cli import app; app.run(['--help']); print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split())
    assert not imported & {"mlx", "numba", "numpy", "pyarrow", "rich", "huggingface_hub", "torch"}


@pytest.mark.parametrize("has_pip", [True, False])
def test_a_missing_extra_is_installed_by_its_packages_into_this_environment(monkeypatch, has_pip):
    monkeypatch.setattr(installing, "find_spec", lambda name: has_pip)
    words = shlex.split(installing.extra_command("serve"))
    assert words[0] == (sys.executable if has_pip else "uv")
    assert sys.executable in words
    assert [re.split("[<>]", word)[0] for word in words[-2:]] == ["fastapi", "uvicorn"]


def test_help_lists_each_command_once_under_its_job(gabctl):
    text = gabctl("--help").text.partition("Example:")[0]
    assert re.findall(r"^  ([a-z-]+)  +[A-Z]", text.partition("Start:")[2], re.MULTILINE) == list(COMMANDS)
    assert "  pretrain " in text.partition("\nTrain:\n")[2].partition("\n\n")[0]
