"""Raise a model with `gabctl grpo`; print its accuracy on new questions, before and after.

SmolLM2 learns to pick the largest of three numbers. With --demo, the model is the demo's mixture after a few steps of
fine-tuning, and the questions are the demo's.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
from functools import partial
from itertools import combinations
from pathlib import Path

from benchmarks import peers
from benchmarks.harness import CACHE, GABCTL, Contender, Figure, Finished, Measure, Row, run_command, warmed
from benchmarks.open_models import SMOLLM2_135M
lazy from benchmarks import trl_grpo
lazy from gabctl.train.job import Request
lazy from gabctl.train.recipe.grpo_table import GrpoSettings
lazy from gabctl.train.session import Sitting, open_session

FOLDER = CACHE / "rewards"
_TRAIN, _TEST = 250, 300
_TIMED_STEPS = 8


def _largest() -> tuple[Path, Path]:
    """The training and test questions. No three numbers come twice."""
    chance, files = random.Random(0), (FOLDER / "largest.jsonl", FOLDER / "largest-test.jsonl")
    triples = [
        chance.sample(triple, 3) for triple in chance.sample(list(combinations(range(10, 100), 3)), _TRAIN + _TEST)
    ]
    lines = [
        json.dumps({"question": "Give only the largest number: {}, {}, {}".format(*triple), "answer": str(max(triple))})
        for triple in triples
    ]
    FOLDER.mkdir(parents=True, exist_ok=True)
    for file, own in zip(files, (lines[:_TRAIN], lines[_TRAIN:]), strict=True):
        file.write_text("\n".join(own) + "\n")
    return files


def _in_gabctl() -> Measure:
    """Replies a second over the first steps of a run, by its own clock."""

    def measure() -> float:
        changes = f"train.from={SMOLLM2_135M.folder()}", f"data.path={_largest()[0]}", "data.val_fraction=0"
        lines, request = [], Request("grpo", "auto", [*changes, f"train.steps={_TIMED_STEPS}"])
        with tempfile.TemporaryDirectory(dir=CACHE) as run, open_session(request, Sitting(Path(run))) as session:
            session.train(lines.append)
        settings = session.job.recipe.grpo
        return _TIMED_STEPS * settings.questions_per_step * settings.group_size / lines[-1]["seconds"]

    return warmed(measure)


def _in_trl(**options: object) -> Measure:
    return trl_grpo.training(SMOLLM2_135M.folder(), _largest()[0], GrpoSettings(), _TIMED_STEPS, options)


def rows() -> list[Row]:
    ways = {
        "padded batches": {},
        "micro-batches of one group": {"micro_batches": 4},
        "continuous batching": {"use_transformers_continuous_batching": True},
    }
    rivals = [
        Contender(
            f"TRL {peers.best_precision()}, {way}",
            partial(_in_trl, **options),
            peers.PYTORCH,
            peers.not_installed("trl"),
        )
        for way, options in ways.items()
    ]
    figure = Figure(f"{SMOLLM2_135M.title}: GRPO with LoRA", "replies/s", 5)
    return [Row("grpo", [figure], Contender("gabctl", _in_gabctl), rivals, SMOLLM2_135M.folder, rounds=2)]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.rewards", description=__doc__)
    parser.add_argument("--model", default=SMOLLM2_135M.repository)
    parser.add_argument("--demo", type=Path, metavar="DIR", help="the folder that `gabctl demo` leaves")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="changes to the defaults")
    options = parser.parse_args(arguments)

    def gabctl(*words: object) -> Finished:
        return run_command(*GABCTL, *words, "--json", "--device", options.device)

    model, (train, test), rule = options.model, _largest(), "number"
    if demo := options.demo:
        model, train, test, rule = FOLDER / "brief", demo / "chats.jsonl", demo / "questions.jsonl", "exact"
        start = "--from", demo / "runs/base", "--data", demo / "data/chat", "--set=train.steps=65"
        gabctl("finetune", demo / "chat.toml", *start, "-o", model, "--restart-if-changed")

    def report(label: str, model: object) -> None:
        result = json.loads(gabctl("eval", "--answers", test, "--match", rule, "-m", model).stdout)
        print(
            f"{label}: {result['exact_match']:.1%} right. Misses:", *(m["answer"] for m in result["misses"]), flush=True
        )

    report("before", model)
    for seed in options.seeds:
        settings = *options.set, f"train.seed={seed}"
        shutil.rmtree(run := FOLDER / "-".join([train.stem, *settings]), ignore_errors=True)
        done = gabctl("grpo", "--from", model, "--data", train, "-o", run, *(f"--set={one}" for one in settings))
        report(f"{run.name} in {done.seconds:.0f} s", run)


if __name__ == "__main__":
    main(sys.argv[1:])
