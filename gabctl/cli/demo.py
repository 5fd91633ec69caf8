"""`gabctl demo`"""

import json
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from gabctl.cli import output
from gabctl.cli.options import DeviceOption, JsonFlag, QuietFlag, ThreadsOption
from gabctl.errors import GabError
lazy from gabctl import ops
lazy from gabctl.demo import examples, write_inputs

EXAMPLES = {"demo": "gabctl demo"}


class _Step(NamedTuple):
    title: str
    command: str
    makes: str  # what is there once the step is done
    again: str  # the flag that does it afresh


_STEPS = (
    _Step(
        "Learn a vocabulary from the text",
        "train-bpe stories.jsonl chats.jsonl -o vocab.json --vocab-size 1024",
        "vocab.json",
        "--force",
    ),
    _Step("Turn the text into tokens", "shard stories.jsonl -v vocab.json -o data/stories", "data/stories", "--force"),
    _Step(
        "Do the same for the conversations",
        "shard chats.jsonl --chat -v vocab.json -o data/chat",
        "data/chat",
        "--force",
    ),
    _Step(
        "Pre-train a mixture of experts from nothing", "pretrain base.toml", "runs/base/model.safetensors", "--restart"
    ),
    _Step(
        "Teach it to think and to answer",
        "finetune chat.toml --from runs/base",
        "runs/chat/model.safetensors",
        "--restart",
    ),
    _Step("Shrink it to 8 bits", "convert runs/chat model.safetensors --dtype q8", "model.safetensors", "--force"),
)
_RUN_MODELS = "pretrain", "finetune", "chat", "eval"


class _Shell:
    """Runs gabctl's public commands in the demo's folder, as a user would, and shows each command line."""

    def __init__(self, folder: Path, device: str, threads: int | None, quiet: bool) -> None:
        self._folder, self._quiet = folder, quiet
        self._model_flags = [] if device == "auto" else ["--device", device]
        self._model_flags += ["--threads", str(threads)] if threads else []

    def announce(self, number: int, title: str) -> None:
        output.say(f"\n[{number}/{len(_STEPS) + 2}] {title}", "bold")

    def run(self, command: str, *, turns: list[str] | None = None) -> str:
        """What it prints is returned if it is JSON, and is otherwise shown in brief."""
        words = command.split()
        words += self._model_flags if words[0] in _RUN_MODELS else []
        output.say(f"$ gabctl {shlex.join(words)}", "cyan")
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gabctl", *words, *["--quiet"] * self._quiet],
            cwd=self._folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        try:
            printed, _ = process.communicate("\n".join(turns or []))
        finally:
            process.wait()  # after Ctrl-C, which the terminal sends to both, a training run saves its place
        if process.returncode == 128 + signal.SIGINT:
            raise KeyboardInterrupt
        if process.returncode:
            raise GabError(f"`gabctl {words[0]}` failed. Run the demo again to go on, or add --force to start afresh.")
        if printed and "--json" not in words:
            summary = " · ".join(" ".join(line.split()) for line in printed.splitlines())
            output.say(textwrap.fill(summary, shutil.get_terminal_size().columns), "dim")
        return printed


def _program() -> str:
    """How the user can start this gabctl again. `make demo` runs one that is not on the PATH."""
    script = Path(sys.executable).with_name("gabctl")
    if (found := shutil.which("gabctl")) and Path(found).resolve() == script.resolve():
        return "gabctl"
    if not script.exists():
        return shlex.join([sys.executable, "-m", "gabctl"])
    return shlex.quote(
        str(script.relative_to(Path.cwd()) if script.parent.parent.is_relative_to(Path.cwd()) else script)
    )


def demo(
    folder: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where to work.")] = Path("gabctl-demo"),
    force: Annotated[
        bool, typer.Option("--force", help="Start again, in place of going on from the last time.")
    ] = False,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Train a small chat model on built-in data, in a few minutes.

    It runs the same commands that you would run on your own text, shows each one, and needs no network.
    """
    if device == "gpu":  # the first three steps would otherwise run before a missing GPU shows
        ops.use_device(device)
    began = time.monotonic()
    write_inputs(folder, force=force)
    output.say("From raw text to a chat model that answers questions on short stories and works out sums.", "bold")
    output.say(f"$ cd {shlex.quote(str(folder))}", "cyan")
    shell = _Shell(folder, device, threads, quiet)

    for number, step in enumerate(_STEPS, 1):
        shell.announce(number, step.title)
        if (folder / step.makes).exists() and not force:
            output.say(f"{step.makes} is already there.", "dim")
        else:
            shell.run(f"{step.command} {step.again}" if force else step.command)

    shell.announce(len(_STEPS) + 1, "Talk to it")
    questions = examples()
    replies = shell.run("chat -m model.safetensors --think --temperature 0 --json", turns=questions).splitlines()
    exchanges = [
        {"question": question, **json.loads(reply)} for question, reply in zip(questions, replies, strict=True)
    ]
    for exchange in [] if as_json else exchanges:
        console = output.console()
        console.print(f"you> {exchange['question']}", style="bold")
        console.print(f"     {output.inert(exchange['thinking'] or '')}", style="dim italic")
        console.print(f"gab> {output.inert(exchange['text'])}", style="green")

    shell.announce(len(_STEPS) + 2, "Score it on questions that it never saw")
    score = json.loads(shell.run("eval --answers questions.jsonl -m model.safetensors --json"))
    seconds = time.monotonic() - began
    if as_json:
        output.print_json(
            score | {"model": str(folder / "model.safetensors"), "seconds": seconds, "exchanges": exchanges}
        )
        return
    result = f"{score['correct']} of {score['questions']} unseen questions right ({score['exact_match']:.1%})"
    output.console().print(f"{result}, after {output.duration(seconds)}.", style="bold green")
    print(f"\nKeep chatting:\n  {_program()} chat -m {shlex.quote(str(folder))} --think")
