"""The `gabctl` program: its commands, and how errors become messages and exit statuses."""

import gc
import io
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from gabctl import __version__
from gabctl.cli import output
from gabctl.cli.gpu_errors import gpu_failure
from gabctl.errors import GabError, explained, out_of_memory

# By job: a command's module in gabctl.cli, and its function (or its Typer, for a command with subcommands) there.
_JOBS = {
    "Start": {
        "demo": "demo:demo",
        "doctor": "doctor:doctor",
    },
    "Prepare text": {
        "train-bpe": "train_bpe:train_bpe",
        "encode": "encode:encode",
        "decode": "decode:decode",
        "shard": "shard:shard",
    },
    "Train": {
        "recipe": "recipe.command:recipe",
        "pretrain": "train:pretrain",
        "finetune": "train:finetune",
        "dpo": "train:dpo",
        "grpo": "grpo:grpo",
        "sweep": "sweep:sweep",
    },
    "Measure": {
        "eval": "evaluate.command:evaluate",
        "inspect": "inspect:inspect",
        "plot": "plot.command:plot",
    },
    "Change a model": {
        "convert": "convert:convert",
        "experts": "experts.command:experts",
    },
    "Use a model": {
        "chat": "chat.command:chat",
        "generate": "generate:generate",
        "serve": "serve:serve",
    },
}
COMMANDS = {name: place for commands in _JOBS.values() for name, place in commands.items()}
# What a word too many most likely means.
_STRAY_WORD_ADVICE = {
    "chat": "Name a model with -m.",
    "serve": "Name a model with -m.",
    "generate": "Put the prompt in quotes, and name a model with -m.",
    "finetune": "Name the model to start from with --from, and the shards with --data.",
    "dpo": "Name the model to start from with --from, and the pairs with --data.",
    "grpo": "Name the model to start from with --from, and the questions with --data.",
    "pretrain": "Name the shards with --data.",
    "demo": "Name a folder with -o.",
}


class _Advising(TyperCommand):
    """A command that answers a word too many with the flag that it probably needs."""

    allow_extra_args = True

    def invoke(self, ctx: Any) -> Any:
        if ctx.args:
            ctx.fail(f"{ctx.args[0]!r} is an argument too many. {_STRAY_WORD_ADVICE[ctx.info_name]}")
        return super().invoke(ctx)


class _ByJob(TyperGroup):
    """The program's help, with a section for each job."""

    def list_commands(self, ctx: Any) -> list[str]:
        return [name for name in COMMANDS if name in self.commands]

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for job, names in _JOBS.items():
            with formatter.section(job):
                formatter.write_dl([(name.ljust(width), self.commands[name].get_short_help_str(100)) for name in names])


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gabctl {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """From raw text to your own mixture-of-experts chat model."""


def _epilog(example: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in example.splitlines())


def build(only: str | None = None) -> typer.Typer:
    """The program. A run loads `only` its own command, which keeps start-up short."""
    app = typer.Typer(
        cls=_ByJob,
        no_args_is_help=True,
        rich_markup_mode=None,  # Rich's help pages take longer to import than the rest of start-up
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback(epilog=_epilog("gabctl demo"))(_root)
    for name in [only] if only in COMMANDS else COMMANDS:
        module_name, attribute = COMMANDS[name].split(":")
        module = import_module(f"gabctl.cli.{module_name}")
        command, epilog = getattr(module, attribute), _epilog(module.EXAMPLES[name])
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, epilog=epilog)
        else:
            app.command(name, epilog=epilog, cls=_Advising if name in _STRAY_WORD_ADVICE else None)(command)
    return app


def _status_of(arguments: list[str]) -> int:
    try:
        build(arguments[0] if arguments else None)(arguments, prog_name="gabctl")
    except SystemExit as stop:
        if isinstance(stop.__context__, BrokenPipeError):  # Typer makes it status 1, which means a failed check
            raise stop.__context__ from None
        return int(stop.code or 0)
    return 0


def run(arguments: list[str]) -> int:
    """Run one command line and return its exit status."""
    output.start()
    try:
        status = _status_of(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE  # never 0, because a check or a run may have been cut short
    except Exception as error:
        failure = gpu_failure(error) or out_of_memory(error) or error
        failure = explained(failure) if isinstance(failure, OSError) else failure
        if not isinstance(failure, GabError):
            raise
        with suppress(OSError):  # the results so far come before the error
            sys.stdout.flush()
        output.error(str(failure))
        return failure.exit_status
    return status


def main() -> None:
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # closed by whatever started the program
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Files and pipes get UTF-8, which is all that gabctl reads. What cannot be encoded is spelt out.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    # No command calls BLAS, whose idle threads would only compete with the kernels'.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # The Hub client's own warnings would ignore --quiet; a download that fails is reported like any other error.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if sys.argv[1:2] in (["convert"], ["experts"]):  # a cancelled job must not leave gigabytes in a hidden file
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(50_000)  # imports make many objects and little garbage
    status = run(sys.argv[1:])
    # After a closed pipe, Python's last flush would complain again.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # every file is closed by now, and a last search for garbage would be a fifth of a short command
    sys.exit(status)
