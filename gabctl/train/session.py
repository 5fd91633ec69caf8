"""One sitting of a run: deciding whether it starts, resumes or is done, and bringing every worker to the same state."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gabctl import checkup, ops
from gabctl.errors import InputError
from gabctl.train import budget, launch
from gabctl.train.checkpoints import Checkpoints, Progress
from gabctl.train.job import Job, Request, prepare
from gabctl.train.loop import Loop, Outcome, outcome
from gabctl.train.recipe import differences, parse_tables, to_recipe, to_toml
from gabctl.train.run import Identity, Metrics, Run
from gabctl.train.settings import Recipe
from gabctl.train.step import Trainer
from gabctl.train.workers import Team

log = logging.getLogger(__name__)

# Data and starting weights are compared by content, so their paths are free too.
_FREE_KEYS = {"train.checkpoint_minutes", "train.keep_checkpoints", "train.stall_seconds", "train.from", "data.path"}
_MEASURING_KEYS = {"train.eval_every", "train.eval_tokens"}


@dataclass(frozen=True)
class Sitting:
    folder: Path
    restart: bool = False
    extend: bool = False
    stop_after: int | None = None
    workers: int = 1
    worker_arguments: Sequence[str] = ()  # the command line of the other workers on this machine


@dataclass(frozen=True)
class Session:
    """`train(on_step)` runs the steps after `first_step` up to `last_step`."""

    job: Job
    leads: bool
    first_step: int
    last_step: int
    train: Callable[[Callable[[Metrics], None]], Outcome]


class _Orders(msgspec.Struct):
    """What the leader tells the other workers."""

    recipe: str
    identity: Identity
    progress: Progress | None  # None if the run is finished
    last_step: int


def _changes(recipe: Recipe, identity: Identity, job: Job) -> dict[str, str]:
    """How a job differs from a record, in all that can alter the result."""
    free = _FREE_KEYS if recipe.train.keep_best else _FREE_KEYS | _MEASURING_KEYS
    if list(recipe.data.mix.values()) == list(job.recipe.data.mix.values()):
        free = free | {"data.mix"}
    changes = {}
    if identity.kind != job.identity.kind:
        changes["kind"] = f"the command was {identity.kind} and is now {job.identity.kind}"
    if identity.data != job.identity.data:
        then, now = (", ".join(side.data.mix) or side.data.path for side in (recipe, job.recipe))
        changes["data"] = f"the data in {now} is not what {then} held"
    if identity.start != job.identity.start:
        then, now = (side.train.start or "no model" for side in (recipe, job.recipe))
        changes["start"] = f"the weights from {now} are not those that came from {then}"
    found = {key: phrase for key, phrase in differences(recipe, job.recipe).items() if key not in free}
    return changes | found


def _check_resumable(record: tuple[Recipe, Identity], job: Job, sitting: Sitting) -> None:
    changes = _changes(*record, job)
    longer = job.recipe.train.steps > record[0].train.steps
    if longer and sitting.extend:
        del changes["train.steps"]
    if changes:
        advice = (
            "Pass --extend to go on to the new length" if longer and list(changes) == ["train.steps"] else "Undo that"
        )
        raise InputError(
            f"{sitting.folder} was started differently: {'; '.join(changes.values())}.\n"
            f"{advice}, choose another -o, or pass --restart to move the old run aside."
        )


def _trainer(job: Job, team: Team, weights: ops.Tree, state: dict[str, ops.Tree] | None = None) -> Trainer:
    team.stall_seconds = job.recipe.train.stall_seconds
    return Trainer(job.config, weights, job.recipe, state=state, assemble=job.assemble(), team=team)


def _session(job: Job, trainer: Trainer, orders: _Orders, team: Team, run: Run | None) -> Session:
    progress = orders.progress
    assert progress
    if progress.step:
        for tree in trainer.weights, *(trainer.state[name] for name in sorted(trainer.state)):
            team.spread_tree(tree)
    trainer.updates = progress.updates

    def train(on_step: Callable[[Metrics], None]) -> Outcome:
        with launch.stop_on_signals() as stop, launch.kept_awake():
            return Loop(job, trainer, progress, team, run, stop.is_set).train(orders.last_step, on_step)

    return Session(job, team.leads, progress.step, orders.last_step, train)


def _finished(job: Job, progress: Progress, team: Team) -> Session:
    return Session(job, team.leads, progress.step, progress.step, lambda _: outcome(progress, 0, finished=True))


def _follow(request: Request, team: Team) -> Session:
    orders = msgspec.json.decode(team.spread(b""), type=_Orders)
    recipe = to_recipe(parse_tables(orders.recipe, "the recipe of worker 0"))
    job = prepare(request, recipe, team.size)
    if changes := _changes(recipe, orders.identity, job):
        raise InputError(
            f"worker {team.rank} differs from worker 0: {'; '.join(changes.values())}. Give both the same."
        )
    if orders.progress is None:
        return _finished(job, Progress(), team)
    budget.require(budget.memory_shortfall(job, 1))
    checkup.require_right_numbers(job.recipe.train.precision)
    return _session(job, _trainer(job, team, job.weights(blank=orders.progress.step > 0)), orders, team, None)


def _announce(job: Job, workers: int) -> None:
    job.tell_notes()
    micro_tokens = job.recipe.train.micro_tokens
    fewest = min(-(-stage.rows // max(1, micro_tokens // stage.context)) for stage in job.stages)
    if fewest < workers:
        log.warning(
            f"a step has {fewest} micro-batch{'es' * (fewest > 1)} for {workers} workers, so some have nothing to do."
            " In a new run, lower train.micro_tokens or raise train.tokens_per_step."
        )


def _lead(request: Request, sitting: Sitting, team: Team, stack: ExitStack) -> Session:
    run = Run(sitting.folder)
    existed = run.folder.exists()
    if existed:
        stack.enter_context(run.locked())
    record = None if sitting.restart and run.identity.exists() else run.record()
    job = prepare(request, record and record[0], team.size * sitting.workers)
    if job.recipe.train.start and Path(job.recipe.train.start).is_relative_to(run.folder.resolve()):
        raise InputError(f"the starting model lies in {run.folder}, which this run would write to. Choose another -o.")
    if record:
        _check_resumable(record, job, sitting)
    orders = _Orders(to_toml(job.recipe), job.identity, None, job.recipe.train.steps)
    checkpoints = Checkpoints(run, job)
    if record and run.model.exists() and record[0].train.steps == orders.last_step:
        log.info(
            f"{run.folder} is finished, so there is nothing to train. To go on, raise its length and pass --extend."
        )
        team.spread(msgspec.json.encode(orders))
        return _finished(job, checkpoints.final_progress(), team)

    if record:
        run.remove_partial_files()
    held = run.bytes_held() if record else 0
    budget.require(budget.memory_shortfall(job, sitting.workers), budget.disk_shortfall(job, run.folder, held))
    if not existed:
        stack.enter_context(run.locked())
    _announce(job, team.size * sitting.workers)
    checkup.require_right_numbers(job.recipe.train.precision)
    if sitting.workers > 1:
        team = stack.enter_context(launch.local_team(sitting.workers, sitting.worker_arguments))
    resumed = record is not None and checkpoints.expected()
    log.info(f"{'Loading' if resumed else 'Setting up'} {job.trained_parameters:,} parameters to train.")
    weights, state, progress = checkpoints.restore() if resumed else (job.weights(), None, Progress())
    trainer, orders.progress = _trainer(job, team, weights, state), progress

    if sitting.restart and (aside := run.move_aside()):
        log.info(f"Moved the old run to {aside}.")
    if run.model.exists():
        log.info(f"The model of the shorter run is now {run.reopen(progress.step)}.")
    run.write_record(job.recipe, job.identity)
    run.cut_metrics(progress.step)
    verb = f"Resuming {run.folder} after step {progress.step:,} of" if resumed else f"Training {run.folder} for"
    where = f"the {ops.current_device().upper()}" + f" with {team.size} workers" * (team.size > 1)
    log.info(f"{verb} {orders.last_step:,}{'' if resumed else ' steps'} on {where}.")
    if sitting.stop_after:
        orders.last_step = min(orders.last_step, progress.step + sitting.stop_after)
    team.spread(msgspec.json.encode(orders))
    return _session(job, trainer, orders, team, run)


@contextmanager
def open_session(request: Request, sitting: Sitting) -> Iterator[Session]:
    """Check everything, take the run's lock, connect the workers and load the state."""
    backend = launch.launcher_backend()
    if backend and sitting.workers > 1:
        raise InputError("a launcher has started the workers already. Leave out --workers.")
    team = launch.join(backend) if backend else Team()
    with ExitStack() as stack:
        yield _lead(request, sitting, team, stack) if team.leads else _follow(request, team)
