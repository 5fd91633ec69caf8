"""The manual's commands and code are run as they are written, and its generated pages are current."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from gabctl.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# Installing, and commands that need the Hub or never end. The flags of gabctl's own are still checked.
NOT_RUN = re.compile(
    r"^(git|pipx?|uv|cd gabctl(\s|$)|make (?!demo)|source|gabctl serve|ollama)"
    r"|gszauer/|Ma7ee7/|ibm-granite/|runs/tickets"
)


def blocks(page, language=r"\w*"):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for tag, text in found if re.fullmatch(language, tag)]


def lines_of(texts):
    return "".join(texts).replace("\\\n", "").replace(".venv/bin/gabctl", "gabctl").splitlines()


def run_shell_blocks(page, folder):
    """Run a page's `sh` blocks as one script, with every training run cut to a few steps."""
    lines = [line for line in lines_of(blocks(page, "sh")) if not NOT_RUN.search(line)]
    prelude = f"""
        gabctl() {{
            case "$1 $*" in
                *--stop-after* | *--dry-run*) ;;
                pretrain* | finetune*) set -- "$@" --set train.steps=4 --set train.eval_tokens=2048 ;;
            esac
            {shlex.quote(sys.executable)} -m gabctl "$@"
        }}
        make() {{ gabctl "$@"; }}
    """
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", "\n".join([prelude, *lines])],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env={name: value for name, value in os.environ.items() if name != "GABCTL_MODEL"},
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def readers_folder(demo_folder, tmp_path):
    """What the pages take their reader to have: some text, some conversations, and the demo behind them."""
    (tmp_path / "my-text").mkdir()
    for name, count in ("my-text/stories.jsonl", 2000), ("chats.jsonl", 500):
        lines = (demo_folder / Path(name).name).read_text().splitlines(keepends=True)
        (tmp_path / name).write_text("".join(lines[:count]))
    shutil.copy(ROOT / "LICENSE", tmp_path / "my-text" / "licence.txt")
    return tmp_path


def test_the_readmes_commands_run(readers_folder):
    assert "unseen questions right" in run_shell_blocks(ROOT / "README.md", readers_folder)


def test_the_tutorial_ends_with_a_model_to_take_away(readers_folder):
    page = ROOT / "docs" / "tutorial.md"
    with (readers_folder / "chats.jsonl").open("a") as chats:
        chats.writelines(blocks(page, "json"))
    run_shell_blocks(page, readers_folder)
    assert (readers_folder / "my-model.safetensors").exists()
    assert (readers_folder / "my-model" / "Modelfile").exists()


def test_the_checks_for_ci_pass_on_the_demos_model(readers_folder):
    assert '"steps_run": 20' in run_shell_blocks(ROOT / "docs" / "ci.md", readers_folder)


def test_the_python_examples_run(gabctl, demo_folder, monkeypatch):
    monkeypatch.chdir(demo_folder)
    exec("".join(blocks(ROOT / "docs" / "python.md", "python")), {})
    assert gabctl("inspect", "mine.safetensors", "--json").json["parameters"] > 0


@every_page
def test_every_command_line_in_the_manual_has_only_real_commands_and_flags(page):
    program = typer.main.get_command(app.build())
    for line in lines_of(blocks(page)):
        if found := re.search(r"(?:^|[|$] |run: )gabctl ([a-z][^|>#&]*)", line):
            command, words = program, shlex.split(found[1])
            while hasattr(command, "commands"):
                assert words[0] in command.commands, line
                command = command.commands[words.pop(0)]
            flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
            assert {word.partition("=")[0] for word in words if re.match("--?[a-z]", word)} <= flags | {"--help"}, line


@every_page
def test_every_link_in_the_manual_leads_to_a_file(page):
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_the_reference_pages_are_current():
    for name, make in runpy.run_path(str(ROOT / "docs" / "generate.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text("utf-8") == make(), "run `make docs`"
