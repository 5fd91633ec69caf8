"""The training commands, which share one loop and most of their flags."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from gabctl.cli import output
from gabctl.cli.options import DeviceOption, JsonFlag, QuietFlag, ThreadsOption
from gabctl.cli.options.corpus import CorpusFlags, corpus_flags
from gabctl.cli.options.groups import Command, flag_group
from gabctl.errors import InputError
lazy from gabctl import checkup, ops
lazy from gabctl.cli.options.model import choose_model
lazy from gabctl.data import Reading
lazy from gabctl.model import count_parameters
lazy from gabctl.runs.folder import Kind, Run, default_folder
lazy from gabctl.train import budget
lazy from gabctl.train.fit_to_memory import Workers
lazy from gabctl.train.job import Request, resolve
lazy from gabctl.train.loop import Outcome
lazy from gabctl.train.recipe import toml_value
lazy from gabctl.train.recipe.schema import READING_KEYS
lazy from gabctl.train.schedule import last_peak_step, learning_rate, warmup_steps
lazy from gabctl.train.session import Session, Sitting, open_session

EXAMPLES = {
    "pretrain": "gabctl pretrain mini --data data/pretrain --set train.steps=600\n"
    "gabctl pretrain --from HuggingFaceTB/SmolLM2-135M --data notes/ -o runs/notes",
    "finetune": "gabctl finetune --from HuggingFaceTB/SmolLM2-135M-Instruct --data tickets.csv -o runs/tickets\n"
    "gabctl finetune finetune --from runs/mini --data data/chat -o runs/chat",
    "dpo": "gabctl dpo --from HuggingFaceTB/SmolLM2-135M-Instruct --data pairs.jsonl -o runs/brief",
}
INTERRUPTED = 130

RecipeArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[RECIPE]", help="A TOML file or a built-in name; see `gabctl recipe list`. Default with --from: auto."
    ),
]
FromOption = Annotated[str | None, typer.Option("--from", metavar="MODEL", help="The model to start from.")]
DataOption = Annotated[
    list[str] | None,
    typer.Option(
        "--data",
        metavar="DATA",
        help="A shard folder or, with --from, files that `shard` reads. Repeat it for more files.",
    ),
]
RunOption = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="RUN", help="The run's folder. Default: runs/<recipe or command>."),
]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="TABLE.KEY=VALUE", help="Change a recipe key. Repeat it for more.")
]
DryRunFlag = Annotated[
    bool, typer.Option("--dry-run", help="Show the run's size, schedule, memory and disk, and stop.")
]
StopAfterOption = Annotated[
    int | None, typer.Option("--stop-after", min=1, metavar="STEPS", help="Save and stop after this many more steps.")
]
RestartFlag = Annotated[bool, typer.Option("--restart", help="Move the old run aside and start again.")]
RestartIfChangedFlag = Annotated[
    bool,
    typer.Option("--restart-if-changed", help="As --restart, but only if the recipe, data or starting model differ."),
]
ExtendFlag = Annotated[bool, typer.Option("--extend", help="Let the run go on to a larger length.")]
TensorBoardFlag = Annotated[bool, typer.Option("--tensorboard", help="Also log to RUN/tensorboard.")]
WorkersOption = Annotated[
    int, typer.Option("--workers", min=1, max=64, help="Data-parallel processes on this machine.")
]


class OwnFlags(NamedTuple):
    """What the flags that only one command has amount to."""

    keys: Mapping[str, Any] = {}  # of the recipe, as `--set` names them; None is not given
    options: Mapping[str, str] = {}  # by flag name: what no recipe may give


def flags_as_changes(
    start: str | None, data: list[str], reading: Reading, own_keys: Mapping[str, Any] = frozendict()
) -> list[str]:
    """As `--set` takes them, so that the run's recipe records them."""
    if "" in data:
        raise InputError("the data's name is empty. Name shards or files, or leave --data out.")
    keys: dict[str, Any] = {"data.path": data[0]} if len(data) == 1 else {"data.files": data}
    keys |= {f"data.{key}": getattr(reading, key) for key in READING_KEYS}
    keys["train.from"] = None if start is None else str(choose_model(start))
    keys = {key: value or None for key, value in keys.items()} | dict(own_keys)
    return [f"{key}={toml_value(value)}" for key, value in keys.items() if value is not None]


def _show_plan(request: Request, folder: Path, workers: int, as_json: bool) -> None:
    job = resolve(request, None, Workers(workers, workers), None, output.progress, dry=True)
    settings, optimizer, needs = job.recipe.train, job.recipe.optimizer, budget.estimate(job.parameters)
    plan: dict[str, Any] = {
        "parameters": count_parameters(job.config),
        "active_parameters": count_parameters(job.config, active=True),
        "trained_parameters": job.parameters.count,
        "steps": settings.steps,
        "tokens": sum(stage.tokens for stage in job.stages),
        "tokens_per_step": settings.tokens_per_step,
        "micro_tokens": settings.micro_tokens,
        **job.method.describe(job.recipe),
    }
    warmup, final = warmup_steps(optimizer, settings.steps), learning_rate(optimizer, settings.steps, settings.steps)
    if as_json:
        plan["schedule"] = [
            {"first_step": stage.steps[0], "last_step": stage.steps[-1], "context": stage.context, "rows": stage.rows}
            for stage in job.stages
        ]
        plan |= {"lr": optimizer.lr, "warmup_steps": warmup, "final_lr": final}
        plan |= {"memory_bytes": needs.memory * workers, "disk_bytes": needs.disk}
    else:
        for stage in job.stages:
            plan[f"steps {stage.steps[0]:,} to {stage.steps[-1]:,}"] = f"{stage.rows:,} rows, context {stage.context:,}"
        peak = last_peak_step(optimizer, settings.steps)
        rise = f"up to {optimizer.lr:.3g} at step {warmup:,}" + f", held to step {peak:,}" * (peak > warmup)
        plan["lr schedule"] = f"{rise}, then {optimizer.schedule} to {final:.3g}"
        plan |= {"memory": output.scaled(needs.memory * workers, "B"), "disk": output.scaled(needs.disk, "B")}
    output.show(plan, as_json)
    for level, text in job.notes:
        (output.warn if level >= logging.WARNING else output.say)(text)
    for shortfall in (
        budget.memory_shortfall(job.parameters, workers),
        budget.disk_shortfall(job.parameters, folder, Run(folder).bytes_held()),
    ):
        if shortfall:
            output.warn(shortfall)


def train_with_progress(session: Session) -> Outcome:
    if not session.leads:
        return session.train(lambda metrics: None)
    method, latest = session.job.method, dict[str, float]()
    size, unit = (session.job.recipe.train.tokens_per_step, "tokens") if method.even_steps else (1, "steps")
    names = {name: name.replace("val_loss", "held-out").replace("val_", "held-out ") for name in method.shown}
    with output.progress("Training", size * session.last_step, unit, done=size * session.first_step) as advance:

        def show_step(metrics: dict[str, Any]) -> None:
            latest.update({name: metrics[name] for name in names if metrics.get(name) is not None})
            figures = "".join(f", {names[name]} {latest[name]:.3f}" for name in names if name in latest)
            advance(size, f"step {metrics['step']:,}{figures}, {output.scaled(metrics['memory'], 'B')}")

        return session.train(show_step)


def training_command(kind: Kind, summary: str, flags: Callable[..., OwnFlags], default_recipe: str = "auto") -> Command:
    """The parameters of `flags` are the command's own flags."""

    @flag_group("own", flags)
    @corpus_flags
    def command(
        recipe: RecipeArgument = None,
        start: FromOption = None,
        data: DataOption = None,
        folder: RunOption = None,
        changes: SetOption = None,
        dry_run: DryRunFlag = False,
        stop_after: StopAfterOption = None,
        restart: RestartFlag = False,
        restart_if_changed: RestartIfChangedFlag = False,
        extend: ExtendFlag = False,
        workers: WorkersOption = 1,
        tensorboard: TensorBoardFlag = False,
        *,
        own: OwnFlags,
        reading: CorpusFlags,
        device: DeviceOption = "auto",
        threads: ThreadsOption = None,
        as_json: JsonFlag = False,
        quiet: QuietFlag = False,
    ) -> None:
        if restart and extend:
            raise InputError("--restart starts again and --extend goes on. Pass one of them.")
        ops.use_device(device)
        if device == "auto" and (advice := checkup.gpu_advice()):
            output.warn(advice)
        keys = {**own.keys, "train.tensorboard": tensorboard or None}
        changes = [*(changes or []), *flags_as_changes(start, data or [], reading, keys)]
        if recipe is None and start is None and kind == "pretrain":
            raise InputError("name a recipe, as in `gabctl pretrain mini`, or a model to go on from with --from.")
        folder = folder or default_folder(recipe or kind)
        recipe = default_recipe if recipe is None else recipe
        request = Request(kind, recipe, changes, own.options)
        if dry_run:
            _show_plan(request, folder, workers, as_json)
            return

        arguments = [kind, *(f"--set={change}" for change in changes), f"--device={device}", "--quiet"]
        arguments += [*(f"--{flag}={value}" for flag, value in own.options.items()), "--", recipe]
        sitting = Sitting(folder, restart, extend, stop_after, workers, arguments, restart_if_changed, output.progress)
        with open_session(request, sitting) as session:
            outcome, leads, steps = train_with_progress(session), session.leads, session.job.recipe.train.steps
        if leads:
            result = {key: getattr(outcome, key) for key in ("step", "model_step", "steps_run", "tokens")}
            latest = {**outcome.metrics, "val_loss": outcome.val_loss}
            result |= {name: latest.get(name) for name in session.job.method.shown}
            output.show(result | {"run": str(folder)} | ({"finished": outcome.finished} if as_json else {}), as_json)
            if not outcome.finished:
                output.say(f"Stopped after step {outcome.step:,} of {steps:,}. Run the same command to resume.")
        if outcome.interrupted:
            raise typer.Exit(INTERRUPTED)

    command.__doc__ = summary
    return command


def _teacher(
    teacher: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Also match the predictions of this model, which has the same vocabulary."),
    ] = None,
) -> OwnFlags:
    return OwnFlags({"train.teacher": None if teacher is None else str(choose_model(teacher))})


pretrain = training_command("pretrain", "Train a model on text. The same command resumes a stopped run.", _teacher)
finetune = training_command(
    "finetune", "Train a model on conversations, scoring only the assistant's replies.", _teacher
)
dpo = training_command(
    "dpo", "Train a model to prefer the chosen reply of each pair to the rejected one.", lambda: OwnFlags()
)
