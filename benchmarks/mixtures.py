"""Train a mixture of experts beside a dense model of the same active size on real text, and print who wins.

Both have the faster recipe and see the same tokens in the same order, none twice. Finished runs are kept under the
cache's `recipes` folder, so the command can be stopped and run again.
"""

import argparse
import sys
from collections.abc import Iterator
from fnmatch import fnmatch

from benchmarks.recipes import VOCAB, Trial, make_data
from gabctl.train.recipe import overlay, parse_changes
from gabctl.train.recipe.sizing import fast_tables, shape

SHORT, LONG = (600, 2048), (1500, 4096)  # steps, and the tokens in each
LENGTHS = {64: (SHORT, LONG), 128: (LONG,)}  # by hidden size
RATES = 0.5, 2  # times the recipe's learning rate, for both kinds
CHANGES = {
    "dropless": ["routing.capacity_factor=0"],
    "balanced": ["routing.balance_loss=0.1"],
    "smaller-experts": ["model.experts=16", "model.experts_per_token=4", "model.hidden=64"],
    "every-step": ["optimizer.experts_every=1"],
}


def _trial(dim: int, length: tuple[int, int], kind: str, seed: int, rate: float = 1, change: str = "") -> Trial:
    steps, tokens_per_step = length
    tables = fast_tables(shape(dim, VOCAB, dense=kind == "dense"), steps * tokens_per_step, tokens_per_step)
    tables["optimizer"]["lr"] *= rate
    tables["train"] |= {"eval_every": steps, "eval_tokens": 262_144}
    name = f"{steps}-{kind}-{change or f'lr{rate:g}'}"
    return Trial(f"dim{dim}", name, seed, overlay(tables, parse_changes(CHANGES.get(change, []))))


def trials(seed: int) -> Iterator[Trial]:
    """The pairs, then the tuning, which is done on the shortest."""
    for kind in "dense", "mixture":
        yield from (_trial(dim, length, kind, seed) for dim, lengths in LENGTHS.items() for length in lengths)
    yield from (_trial(64, SHORT, kind, seed, rate) for rate in RATES for kind in ("dense", "mixture"))
    yield from (_trial(64, SHORT, "mixture", seed, change=change) for change in CHANGES)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.mixtures", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], metavar="RUN", help="patterns such as 'dim64-*-600-*'")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--threads", default="1", metavar="N", help="CPU threads; default: 1")
    options = parser.parse_args(arguments)
    make_data()
    print("| Run | Tokens | Seconds | Held-out loss |\n| --- | --- | --- | --- |")
    for trial in trials(options.seed):
        if any(fnmatch(trial.folder.name, pattern) for pattern in options.names):
            if not trial.finished:
                trial.run(["--threads", options.threads])
            (tokens, loss), (seconds, _) = trial.end("tokens"), trial.end("seconds")
            print(f"| {trial.folder.name} | {tokens:,.0f} | {seconds:.0f} | {loss:.3f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
