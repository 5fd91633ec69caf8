"""The `gabctl` program: its commands, and how errors become messages and exit statuses."""

import os
import signal
import sys
from importlib import import_module
from typing import Annotated

import typer

from gabctl import __version__
from gabctl.cli import output
from gabctl.errors import GabError, InputError

# A command's module in gabctl.cli, and its function (or its Typer, for a command with subcommands) there.
COMMANDS = {
    "demo": "demo:demo",
    "train-bpe": "train_bpe:train_bpe",
    "encode": "encode:encode",
    "decode": "decode:decode",
    "shard": "shard:shard",
    "pretrain": "train:pretrain",
    "finetune": "train:finetune",
    "eval": "evaluate:evaluate",
    "convert": "convert:convert",
    "chat": "chat:chat",
    "generate": "generate:generate",
    "serve": "serve:serve",
    "inspect": "inspect:inspect",
    "plot": "plot:plot",
    "recipe": "recipe:recipe",
    "doctor": "doctor:doctor",
}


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
            app.command(name, epilog=epilog)(command)
    return app


def run(arguments: list[str]) -> int:
    """Run one command line and return its exit status."""
    output.start()
    try:
        try:
            build(arguments[0] if arguments else None)(arguments, prog_name="gabctl")
        finally:
            sys.stdout.flush()
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except GabError as error:
        output.error(str(error))
        return error.exit_status
    except BrokenPipeError:
        return 0
    except OSError as error:
        output.error(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        bad_path = FileNotFoundError | FileExistsError | IsADirectoryError | NotADirectoryError | PermissionError
        return (InputError if isinstance(error, bad_path) else GabError).exit_status
    return 0


def main() -> None:
    # No command calls BLAS, whose idle threads would only compete with the kernels'.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # The Hub client's own warnings would ignore --quiet; a download that fails is reported like any other error.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    status = run(sys.argv[1:])
    # After a closed pipe, Python's last flush would complain again.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
