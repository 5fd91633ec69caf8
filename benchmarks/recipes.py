"""Train with the published recipe, a tuned AdamW and the faster recipe on real text; print the gains, draw the curves.

Every run is a `gabctl pretrain` with a whole schedule of its own, because a loss from the middle of a schedule says
little about where a shorter one ends. Finished runs are kept under the cache's `recipes` folder, so the command can be
stopped and run again.
"""

import argparse
import shutil
import sys
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import EngFormatter

from benchmarks.corpora import text_file
from benchmarks.harness import CACHE, GABCTL, run_command
from gabctl.model import ModelConfig, count_parameters
from gabctl.runs.curves import read_curves
from gabctl.runs.folder import Run
from gabctl.train.recipe import Tables, built_in, overlay, read_tables, to_recipe, to_toml
from gabctl.train.recipe.sizing import fast_tables, shape

FOLDER = CACHE / "recipes"
VOCAB, TOKENS_PER_STEP, STEPS = 4096, 2048, 300
SIZES = {"mini": shape(256, VOCAB, dense=False), "larger": shape(320, VOCAB, dense=False)}
SEEDS = 1, 2  # the search for the faster recipe used neither
RATES = {"mini": (3.75e-4, 7.5e-4, 1.5e-3), "larger": (5e-4, 1e-3, 2e-3)}  # that AdamW is tried with
SHARES = 0.1, 0.3, 0.6  # the faster recipe's lengths, as shares of the baselines'
BASELINES = {"Published recipe": "C7", "Tuned AdamW": "C0"}  # and their colours
MEASURES = "tokens", "seconds"


class Trial(NamedTuple):
    size: str
    name: str
    seed: int
    tables: Tables

    @property
    def folder(self) -> Path:
        return FOLDER / f"{self.size}-seed{self.seed}-{self.name}"

    @property
    def recipe(self) -> str:
        settings = {"seed": self.seed, "eval_every": STEPS // 4, "eval_tokens": 32_768}
        return to_toml(to_recipe(overlay({"data": {"path": str(FOLDER / "data")}, "train": settings}, self.tables)))

    @property
    def finished(self) -> bool:
        recipe = self.folder.with_name(f"{self.folder.name}.toml")
        return Run(self.folder).model.exists() and recipe.read_text("utf-8") == self.recipe

    def run(self, flags: Sequence[str]) -> None:
        recipe = self.folder.with_name(f"{self.folder.name}.toml")
        shutil.rmtree(self.folder, ignore_errors=True)
        recipe.write_text(self.recipe, "utf-8")
        run_command(*GABCTL, "pretrain", recipe, "-o", self.folder, *flags)
        shutil.rmtree(Run(self.folder).checkpoint_folder)

    def end(self, measure: str) -> tuple[float, float]:
        """The run's tokens or seconds, and its last held-out loss."""
        curve = read_curves(self.folder, measure)["val_loss"]
        return curve.x[-1], curve.y[-1]


def _fast(config: ModelConfig, share: float = 1) -> Tables:
    return fast_tables(config, round(share * STEPS) * TOKENS_PER_STEP, TOKENS_PER_STEP)


def _published(config: ModelConfig) -> Tables:
    """`gab1b` with this shape and length."""
    gab1b = read_tables(built_in()["gab1b"])
    length = {"steps": STEPS, "tokens_per_step": TOKENS_PER_STEP}
    return {"model": _fast(config)["model"], "train": length} | {key: gab1b[key] for key in ("optimizer", "routing")}


def _adamw(size: str, seed: int, lr: float) -> Trial:
    """All of the faster recipe except Muon, which makes the hardest baseline."""
    return Trial(size, f"adamw-{lr:g}", seed, overlay(_fast(SIZES[size]), {"optimizer": {"name": "adamw", "lr": lr}}))


def sweep(size: str) -> list[Trial]:
    return [_adamw(size, SEEDS[0], lr) for lr in RATES[size]]


def baselines(size: str, seed: int) -> list[Trial]:
    """The published recipe, and AdamW at the rate that did best with the first seed."""
    best = min(sweep(size), key=lambda trial: trial.end("tokens")[1])
    return [Trial(size, "published", seed, _published(SIZES[size])), best._replace(seed=seed)]


def fast_trials(size: str, seed: int) -> list[Trial]:
    return [Trial(size, f"fast-{share:g}", seed, _fast(SIZES[size], share)) for share in SHARES]


def trials() -> Iterator[Trial]:
    """In the order of running. A size's baselines appear once its sweep is finished."""
    for size in SIZES:
        yield from sweep(size)
        for seed in SEEDS:
            if all(trial.finished for trial in sweep(size)):
                yield from (trial for trial in baselines(size, seed) if trial not in sweep(size))
            yield from fast_trials(size, seed)


def gain(baseline: tuple[float, float], ends: Sequence[tuple[float, float]]) -> str:
    """How many times less it costs to end at the baseline's loss, from (cost, loss) pairs of rising cost.

    It is interpolated in log cost between two runs. Beyond the shortest or the longest it is only a bound.
    """
    cost, loss = baseline
    costs, losses = np.array(ends).T
    ratio = cost / np.exp(np.interp(-loss, -losses, np.log(costs)))
    return f"{'over ' if loss > losses[0] else 'under ' if loss < losses[-1] else ''}{ratio:.1f}×"


def table() -> Iterator[str]:
    yield "| Size | Seed | Run | Rate | Tokens | Seconds | Held-out loss | Gain in tokens | Gain in time |"
    yield "| --- " * 9 + "|"
    for trial in trials():
        (tokens, loss), (seconds, _) = map(trial.end, MEASURES)
        ours, compared = fast_trials(trial.size, trial.seed), trial in baselines(trial.size, trial.seed)
        gains = [
            gain(trial.end(measure), [other.end(measure) for other in ours]) if compared else "" for measure in MEASURES
        ]
        rate = trial.tables["optimizer"]["lr"]
        cells = (
            trial.size,
            trial.seed,
            trial.name,
            f"{rate:g}",
            f"{tokens:,.0f}",
            f"{seconds:.1f}",
            f"{loss:.3f}",
            *gains,
        )
        yield f"| {' | '.join(map(str, cells))} |"


def draw(picture: Path) -> None:
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    for (size, config), row in zip(SIZES.items(), figure.subplots(len(SIZES), 2, sharey=True), strict=True):
        for measure, axes in zip(MEASURES, row, strict=True):
            for seed, dashes in zip(SEEDS, ("-", "--"), strict=True):
                for trial, (label, colour) in zip(baselines(size, seed), BASELINES.items(), strict=True):
                    curve = read_curves(trial.folder, measure)["val_loss"]
                    axes.plot(*curve, dashes, color=colour, marker="o", markevery=[-1], label=f"{label}, seed {seed}")
                    axes.axhline(curve.y[-1], color=colour, linewidth=0.5, linestyle=":")
                ends = np.array([trial.end(measure) for trial in fast_trials(size, seed)]).T
                axes.plot(*ends, dashes, color="C3", marker="o", label=f"Faster recipe, seed {seed}")
            title = f"{size}: {count_parameters(config) / 1e6:.1f} million parameters"
            axes.set(title=title, xlabel=measure, ylabel="held-out loss", xlim=(0, None))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    lines, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(lines, labels, loc="outside upper center", ncols=2, frameon=False, title="A dot ends a whole run")
    figure.savefig(picture, dpi=90)


def make_data() -> None:
    if not (FOLDER / "data").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        text, vocabulary = text_file("english"), FOLDER / "vocab.json"
        run_command(*GABCTL, "train-bpe", text, "-o", vocabulary, "--vocab-size", VOCAB, "--force")
        run_command(*GABCTL, "shard", text, "-v", vocabulary, "-o", FOLDER / "data")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], metavar="RUN", help="patterns such as 'mini-seed1-*'")
    parser.add_argument("--threads", metavar="N", help="CPU threads; default: every core")
    parser.add_argument("-o", type=Path, default=FOLDER / "curves.png", metavar="FILE", help="where the picture goes")
    options = parser.parse_args(arguments)
    make_data()
    for trial in trials():
        if not trial.finished and any(fnmatch(trial.folder.name, pattern) for pattern in options.names):
            trial.run(["--threads", options.threads] if options.threads else [])
            print(f"{trial.folder.name}: held-out loss {trial.end('tokens')[1]:.3f}", file=sys.stderr)
    if all(trial.finished for trial in trials()):
        print(*table(), sep="\n")
        draw(options.o)
        print(f"The curves are in {options.o}.", file=sys.stderr)
    else:
        print("The table and the picture follow once every run is finished.", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
