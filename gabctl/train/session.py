"""Opening a run: deciding whether it starts, resumes or is done, and bringing every worker to the same state."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from gabctl import checkup, ops
from gabctl.errors import InputError
from gabctl.progress import ShowProgress, no_progress
from gabctl.runs.folder import Identity
from gabctl.runs.metrics import Metrics
from gabctl.runs.tensorboard import require_tensorboard
from gabctl.runs.writer import RunWriter
from gabctl.train import budget
from gabctl.train.checkpoints import Checkpoints, Progress
from gabctl.train.distributed import launch
from gabctl.train.distributed.team import Team
from gabctl.train.fit_to_memory import Workers
from gabctl.train.job import Job, Request, resolve
from gabctl.train.loop import Loop, Outcome, finished_outcome
from gabctl.train.parameters import zeros
from gabctl.train.recipe import parse_tables, to_recipe
from gabctl.train.resuming import RunSpec
from gabctl.train.step import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sitting:
    """What this one command is to do with a run's folder."""

    folder: Path
    restart: bool = False
    extend: bool = False
    stop_after: int | None = None
    workers: int = 1
    worker_arguments: Sequence[str] = ()  # the command line of the other workers on this machine
    restart_if_changed: bool = False
    progress: ShowProgress = no_progress  # shows the sharding of data that comes as files


@dataclass(frozen=True)
class Session:
    """An open run. `train(on_step)` takes the steps after `first_step` up to `last_step`."""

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


@contextmanager
def open_session(request: Request, sitting: Sitting) -> Iterator[Session]:
    """Check everything, take the run's lock, connect the workers and load the state."""
    backend = launch.launcher_backend()
    if backend and sitting.workers > 1:
        raise InputError("a launcher has started the workers already. Leave out --workers.")
    team = launch.join(backend, launch.JOIN_SECONDS) if backend else Team()
    with ExitStack() as stack:
        yield _lead(request, sitting, team, stack) if team.leads else _follow(request, team)


def _lead(request: Request, sitting: Sitting, team: Team, stack: ExitStack) -> Session:
    run = RunWriter(sitting.folder)
    stack.enter_context(run.locked())
    job, earlier = _resolve_for(run, request, sitting, Workers(team.size * sitting.workers, sitting.workers))
    steps = job.recipe.train.steps
    if earlier and run.model.exists() and earlier.recipe.train.steps == steps:
        log.info(
            f"{run.folder} is finished, so there is nothing to train. To go on, raise its length and pass --extend."
        )
        _give_orders(team, job, None, steps)
        return Session(job, True, steps, steps, lambda _: finished_outcome(run, steps, 0))

    if job.recipe.train.tensorboard:
        require_tensorboard()
    if earlier:
        run.remove_partial_files()
    budget.require(
        budget.memory_shortfall(job.parameters, sitting.workers),
        budget.disk_shortfall(job.parameters, run.folder, run.bytes_held() if earlier else 0),
    )
    _announce(job, team.size * sitting.workers)
    checkup.require_right_numbers(job.recipe.train.precision)
    if sitting.workers > 1:
        team = stack.enter_context(launch.local_team(sitting.workers, sitting.worker_arguments))
    resumed = earlier is not None and bool(run.checkpoints() or run.model.exists())
    log.info(f"{'Loading' if resumed else 'Setting up'} {job.parameters.count:,} parameters to train.")
    checkpoints = Checkpoints(run, job.parameters)
    weights, state, progress = checkpoints.restore() if resumed else (job.parameters.initial(), None, Progress())
    trainer = _trainer(job, team, weights, state)

    # All that can be refused has been, so only now does the folder change.
    if not earlier and run.has_trained():
        log.info(f"Moved the old run to {run.move_aside()}.")
    if run.model.exists():
        log.info(f"The model of the shorter run is now {run.reopen(progress.step)}.")
    run.begin(job.recipe_text, job.identity, progress.step)
    where = f"on the {ops.current_device().upper()}" + f" with {team.size} workers" * (team.size > 1)
    if resumed:
        log.info(f"Resuming {run.folder} after step {progress.step:,} of {steps:,} {where}.")
    else:
        log.info(f"Training {run.folder} for {steps:,} steps {where}.")
    last_step = min(steps, progress.step + (sitting.stop_after or steps))
    _give_orders(team, job, progress, last_step)
    return Session(job, True, progress.step, last_step, Loop(job, trainer, progress, last_step, checkpoints).train)


def _resolve_for(run: RunWriter, request: Request, sitting: Sitting, workers: Workers) -> tuple[Job, RunSpec | None]:
    """The job, and the earlier run in the folder if the job goes on from it."""
    earlier = RunSpec.of(run) if run.has_trained() and not sitting.restart else None
    resolved = partial(resolve, request, workers=workers, run=run, progress=sitting.progress)
    try:
        job = resolved(earlier)
    except InputError:
        if not earlier:
            raise
        job = resolved()  # the fault may lie in the old run's defaults, which suit another recipe or other data
    if earlier and not run.model.exists():
        earlier = earlier.with_mended_reward(job.spec)
    if earlier and (refusal := earlier.refusal(job.spec, extend=sitting.extend)):
        cause, advice = f"{run.folder} was started differently: {refusal[0]}.", refusal[1]
        if not sitting.restart_if_changed:
            raise InputError(f"{cause}\n{advice}, choose another -o, or pass --restart to move the old run aside.")
        log.info(cause)
        job, earlier = resolved(), None
    for role, model in ("starting model", job.recipe.train.start), ("teacher", job.recipe.train.teacher):
        if model and Path(model).is_relative_to(run.folder.resolve()):
            raise InputError(f"the {role} lies in {run.folder}, which this run would write to. Choose another -o.")
    return job, earlier


def _follow(request: Request, team: Team) -> Session:
    orders = msgspec.json.decode(team.broadcast(b""), type=_Orders)
    leader = RunSpec(to_recipe(parse_tables(orders.recipe, "the recipe of worker 0")), orders.identity)
    job, progress, last_step = resolve(request, leader, Workers(team.size)), orders.progress, orders.last_step
    if changes := leader.changes(job.spec):
        raise InputError(
            f"worker {team.rank} differs from worker 0: {'; '.join(changes.values())}. Give both the same."
        )
    if progress is None:
        return Session(job, False, last_step, last_step, lambda _: Outcome(last_step, last_step, finished=True))
    budget.require(budget.memory_shortfall(job.parameters, 1))
    checkup.require_right_numbers(job.recipe.train.precision)
    trainer = _trainer(job, team, zeros(job.parameters.shapes) if progress.step else job.parameters.initial())
    return Session(job, False, progress.step, last_step, Loop(job, trainer, progress, last_step, None).train)


def _give_orders(team: Team, job: Job, progress: Progress | None, last_step: int) -> None:
    team.broadcast(msgspec.json.encode(_Orders(job.recipe_text, job.identity, progress, last_step)))


def _announce(job: Job, workers: int) -> None:
    for level, text in job.notes:
        log.log(level, text)
    micro_tokens = job.recipe.train.micro_tokens
    fewest = min(-(-stage.rows // max(1, micro_tokens // stage.context)) for stage in job.stages)
    if fewest < workers:
        log.warning(
            f"a step has {fewest} micro-batch{'es' * (fewest > 1)} for {workers} workers, so some have nothing to do."
            " In a new run, lower train.micro_tokens or raise train.tokens_per_step."
        )


def _trainer(job: Job, team: Team, weights: ops.Tree, state: dict[str, ops.Tree] | None = None) -> Trainer:
    team.stall_seconds = job.recipe.train.stall_seconds
    objective = job.method.objective(job.recipe)
    return Trainer(
        job.config, weights, job.recipe, state=state, parameters=job.parameters, objective=objective, team=team
    )
