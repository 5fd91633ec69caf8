"""`gabctl sweep`: train a recipe for each value of some keys, and rank the runs."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from gabctl.cli import output, train
from gabctl.cli.options import DeviceOption, JsonFlag, QuietFlag, ThreadsOption
from gabctl.cli.options.corpus import CorpusFlags, corpus_flags
from gabctl.errors import GabError, InputError
lazy from gabctl import ops
lazy from gabctl.cli.evaluate.report import print_rows
lazy from gabctl.data import is_shard_folder, open_shards
lazy from gabctl.infer.estimates import Estimate
lazy from gabctl.runs.folder import Kind, Run
lazy from gabctl.train import budget
lazy from gabctl.train.job import Request, resolve
lazy from gabctl.train.loop import DivergedError
lazy from gabctl.train.recipe import Recipe, load_recipe, toml_value
lazy from gabctl.train.session import Sitting, open_session
lazy from gabctl.train.sweep import Standing, Trial, as_changes, combinations, ranking, require_held_out, run_name

EXAMPLES = {
    "sweep": "gabctl sweep mini --set optimizer.lr=5e-4,1.5e-3,5e-3 --set train.steps=300\n"
    "gabctl sweep --from HuggingFaceTB/SmolLM2-135M-Instruct --data tickets.csv --set lora.rank=4,16,64"
}


def _kind(recipe: Recipe) -> Kind:
    if not recipe.train.start:
        return "pretrain"
    shards = Path(recipe.data.path or next(iter(recipe.data.mix), ""))
    return "pretrain" if is_shard_folder(shards) and not open_shards(shards).chat else "finetune"


def _result(rank: int, standing: Standing) -> dict[str, Any]:
    result: dict[str, Any] = {"rank": rank if standing.loss else None, "values": standing.values}
    for name, estimate in ("val_loss", standing.loss), ("difference", standing.difference):
        result[name], result[f"{name}_standard_error"] = estimate or (None, None)
    runs = [trial.run for trial in standing.trials]
    faults = {fault for run in runs for fault in run.metrics.warnings()} | (set() if standing.loss else {"diverged"})
    return result | {
        "paired": standing.paired,
        "seconds": sum(run.metrics.latest().get("seconds", 0) for run in runs) / len(runs),
        "warnings": sorted(faults),
        "runs": [str(run.folder) for run in runs],
    }


def _cell(estimate: Estimate | None, sign: str = "") -> str:
    if not estimate:
        return ""
    return f"{estimate.value:{sign}.4f}" + f" ± {estimate.standard_error:.4f}" * (estimate.standard_error >= 0)


def _show(standings: list[Standing], as_json: bool) -> None:
    results, best = [_result(rank, standing) for rank, standing in enumerate(standings, 1)], standings[0]
    rows = [["rank", *best.values, "held-out loss", "behind the best", "time", ""]]
    for result, standing in zip(results, standings, strict=True):
        if as_json:
            output.print_json(result)
        figures = _cell(standing.loss), _cell(standing.difference, "+"), output.duration(result["seconds"])
        faults = ", ".join(result["warnings"]).replace("_", " ")
        rows.append([str(result["rank"] or ""), *map(toml_value, standing.values.values()), *figures, faults])
    if not as_json:
        print_rows(rows)
    if not best.loss:
        raise GabError("every setting had a run that diverged. Sweep lower values of optimizer.lr.")
    if any(standing.difference and not standing.paired for standing in standings):
        output.warn(
            "the runs differ in their held-out data or its rows, so their losses are not of the same examples."
            " `gabctl eval DATA -m RUN -m RUN` scores them on one text."
        )
    if "dpo.beta" in best.values:
        output.warn("dpo.beta scales the loss itself, so it cannot rank them. Compare with `gabctl eval --pairs`.")
    if "train.seed" not in best.trials[0].values:
        output.say("The errors leave out the luck of the seed. To count it, add --set train.seed=0,1,2.")
    output.say(f"The best is {best.trials[0].run.folder}.")


@corpus_flags
def sweep(
    recipe: train.RecipeArgument = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="TABLE.KEY=A,B,C", help="A key's values, or one for all runs. Repeat it."),
    ] = None,
    start: train.FromOption = None,
    data: train.DataOption = None,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="DIR", help="It gets a folder for each run. Default: runs/<recipe>-sweep."
        ),
    ] = None,
    command: Annotated[
        Literal["pretrain", "finetune", "dpo"] | None,
        typer.Option(help="What to run. Default: finetune with --from, unless the data is shards of text."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and list the runs, and stop.")] = False,
    stop_after: train.StopAfterOption = None,
    restart: train.RestartFlag = False,
    restart_if_changed: train.RestartIfChangedFlag = False,
    extend: train.ExtendFlag = False,
    *,
    reading: CorpusFlags,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Train a recipe with each value of some keys, and rank the runs by held-out loss. The same command resumes."""
    fixed, grid = combinations(changes or [])
    flags = train.flags_as_changes(start, data or [], reading)
    if recipe is None and start is None and "train.from" not in grid[0]:
        raise InputError("name a recipe, as in `gabctl sweep mini`, or a model to start from with --from.")
    ops.use_device(device)
    name = "auto" if recipe is None else recipe
    first = load_recipe(name, [*fixed, *flags, *as_changes(grid[0])])
    kind = command or _kind(first)
    if first.data.val_fraction is None:  # a run of a given length would hold out too little to rank by
        fixed.append("data.val_fraction=auto")
    folder = folder or Path("runs", f"{Path(recipe or kind).stem}-sweep")
    runs = [(values, Request(kind, name, [*fixed, *flags, *as_changes(values)])) for values in grid]

    vocabularies = set()
    for values, request in runs:  # so that a bad value is refused now, not hours later
        job = resolve(request, progress=output.progress, dry=True)
        require_held_out(job.recipe)
        vocabularies.add((vocabulary := job.parameters.model.vocabulary) and vocabulary.fingerprint)
        if len(vocabularies) > 1:
            raise InputError(
                "these runs differ in their vocabulary, so their losses cannot be compared. Train each on its own,"
                " and compare their bits per byte with `gabctl eval DATA -m RUN -m RUN`."
            )
        if dry_run:
            plan = {"run": str(folder / run_name(values)), "values": values, "steps": job.recipe.train.steps}
            output.print_json(plan) if as_json else print(output.inert(f"{plan['run']}: {plan['steps']:,} steps"))
        else:
            budget.require(budget.memory_shortfall(job.parameters, 1))
    if dry_run:
        return

    trials = []
    for number, (values, request) in enumerate(runs, 1):
        place, outcome = folder / run_name(values), None
        sitting = Sitting(
            place, restart, extend, stop_after, restart_if_changed=restart_if_changed, progress=output.progress
        )
        try:
            if stop_after != 0:
                output.say(f"Run {number} of {len(runs)}: {', '.join(as_changes(values))}", "bold")
                with open_session(request, sitting) as session:
                    outcome = train.train_with_progress(session)
        except DivergedError:
            output.warn(f"{place} has diverged, so it ranks last.")
            trials.append(Trial(values, Run(place), None))
            continue
        if not (outcome and outcome.finished):
            again = "Run the same command" + " without --restart" * restart
            output.say(f"Stopped in run {number} of {len(runs)}. {again} to resume.")
            raise typer.Exit(train.INTERRUPTED if outcome and outcome.interrupted else 0)
        stop_after = stop_after and stop_after - outcome.steps_run
        trials.append(Trial.finished(values, place))
    _show(ranking(trials), as_json)
