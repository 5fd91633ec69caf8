"""A sweep: a run for each combination of some keys' values, ranked by held-out loss."""

import math
import re
import zlib
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import msgspec
import numpy as np

from gabctl.data import is_shard_folder, open_shards
from gabctl.errors import InputError
from gabctl.infer.estimates import Estimate, Ratio
from gabctl.runs.folder import Run, read_versioned
from gabctl.train.health import HeldOut
from gabctl.train.recipe import Recipe, parse_changes, toml_value

type Values = dict[str, object]  # by recipe key

_MOST_RUNS = 1000
_LONGEST_NAME = 120
_HOLD_OUT = "Raise data.val_fraction, or shard with a larger --val-fraction"
_SEED = "train.seed"
_PIECE = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", re.DOTALL)


def _split(text: str) -> list[str]:
    """At the commas that lie outside brackets and quotes."""
    parts, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += piece
    return parts


def as_changes(values: Values) -> list[str]:
    return [f"{key}={toml_value(value)}" for key, value in values.items()]


def combinations(changes: Sequence[str]) -> tuple[list[str], list[Values]]:
    """The `--set` changes that hold for every run, and each run's values for the keys that list several."""
    fixed, swept, named = [], dict[str, list[object]](), set()
    for change in changes:
        key, _, text = (part.strip() for part in change.partition("="))
        if key in named:
            raise InputError(f"--set names {key} twice. List its values once, with commas between them.")
        named.add(key)
        if len(parts := _split(text)) == 1:
            fixed.append(change)
            continue
        for part in parts:
            if not part.strip():
                raise InputError(f"--set {change}: a value is empty. Write the list without spaces, as in {key}=A,B.")
            (table,) = parse_changes([f"{key}={part}"]).values()
            if (value := next(iter(table.values()))) in swept.setdefault(key, []):
                raise InputError(f"--set {change}: {part} is there twice. Leave one out.")
            swept[key].append(value)
    if not swept:
        raise InputError("give a key several values, as in --set optimizer.lr=1e-3,3e-3,1e-2.")
    if (runs := math.prod(map(len, swept.values()))) > _MOST_RUNS:
        raise InputError(f"these values make {runs:,} runs, and a sweep takes {_MOST_RUNS:,}. List fewer.")
    return fixed, [dict(zip(swept, values, strict=True)) for values in product(*swept.values())]


def run_name(values: Values) -> str:
    """It follows from the values alone, so a sweep finds its runs again when its lists grow or change order."""
    text = ",".join(sorted(as_changes(values)))
    name = quote(re.sub(r'[" ]', "", text), safe="=,")
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}-{zlib.crc32(text.encode()):08x}"


def require_held_out(recipe: Recipe) -> None:
    data = recipe.data
    folders = [Path(name) for name in (data.mix or [data.path]) if name and is_shard_folder(Path(name))]
    if not (any(open_shards(folder).val.tokens for folder in folders) if folders else data.val_fraction):
        raise InputError(f"nothing is held out to rank the runs by. {_HOLD_OUT}.")


class Trial(NamedTuple):
    values: Values
    run: Run
    held_out: Ratio | None  # None if it diverged and left no model

    @classmethod
    def finished(cls, values: Values, folder: Path) -> Trial:
        run = Run(folder)
        try:
            return cls(values, run, read_versioned(run.held_out, HeldOut).ratio)
        except FileNotFoundError, msgspec.DecodeError:
            raise InputError(f"{folder} has no held-out losses to be ranked by. {_HOLD_OUT}.") from None


class Standing(NamedTuple):
    """The runs that differ in their seed alone."""

    values: Values
    trials: list[Trial]
    loss: Estimate | None = None  # None if one of them left no model
    difference: Estimate | None = None  # from the best
    paired: bool = False


def _pooled(trials: Sequence[Trial]) -> tuple[Ratio, np.ndarray]:
    """Each example's loss as a mean over the seeds, and each seed's loss."""
    ratios = [trial.held_out for trial in trials if trial.held_out]
    pooled = Ratio(np.mean([ratio.amounts for ratio in ratios], axis=0), ratios[0].counts)
    return pooled, np.array([ratio.value for ratio in ratios])


def _with_seeds(estimate: Estimate, by_seed: np.ndarray) -> Estimate:
    """The choice of held-out examples and that of the seeds both add to the error."""
    between = by_seed.std(ddof=1) / math.sqrt(len(by_seed)) if len(by_seed) > 1 else 0
    return Estimate(estimate.value, math.hypot(estimate.standard_error, between))


def _measured(values: Values, trials: list[Trial]) -> Standing:
    if not all(trial.held_out for trial in trials):
        return Standing(values, trials)
    pooled, by_seed = _pooled(trials)
    return Standing(values, trials, _with_seeds(pooled.estimate(), by_seed))


def _behind(standing: Standing, best: Standing) -> Standing:
    if not (standing.loss and best.loss):
        return standing
    (mine, my_seeds), (theirs, their_seeds) = _pooled(standing.trials), _pooled(best.trials)
    same_data = standing.trials[0].run.identity().data == best.trials[0].run.identity().data
    if same_data and np.array_equal(mine.counts, theirs.counts):
        return standing._replace(difference=_with_seeds(mine.minus(theirs), my_seeds - their_seeds), paired=True)
    error = math.hypot(standing.loss.standard_error, best.loss.standard_error)
    return standing._replace(difference=Estimate(standing.loss.value - best.loss.value, error))


def ranking(trials: Sequence[Trial]) -> list[Standing]:
    """The best first. Seeds are repeats of one setting, unless nothing else was swept."""
    groups: dict[str, tuple[Values, list[Trial]]] = {}
    for trial in trials:
        values = {key: value for key, value in trial.values.items() if key != _SEED} or trial.values
        groups.setdefault(run_name(values), (values, []))[1].append(trial)
    standings = [_measured(*group) for group in groups.values()]
    best, *others = sorted(standings, key=lambda standing: standing.loss.value if standing.loss else math.inf)
    return [best, *(_behind(other, best) for other in others)]
