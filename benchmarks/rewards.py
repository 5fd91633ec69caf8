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
from collections.abc import Callable, Iterable
from functools import partial
from itertools import combinations, islice
from pathlib import Path

from benchmarks import peers
from benchmarks.harness import CACHE, GABCTL, Contender, Figure, Finished, Measure, Row, run_command
from benchmarks.open_models import SMOLLM2_135M
from gabctl.demo.corpus import unseen_questions
lazy from benchmarks import trl_grpo
lazy from gabctl.train.job import Request
lazy from gabctl.train.recipe.grpo_table import GrpoSettings
lazy from gabctl.train.session import Sitting, open_session

FOLDER = CACHE / "rewards"
_TIMED_STEPS = 3
_TIMED_REPLY = 64  # the most tokens; a longer limit costs TRL more, since it pads every reply to the longest


def _written(name: str, records: Iterable[tuple[str, str]]) -> Path:
    FOLDER.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in records)
    if not (path := FOLDER / f"{name}.jsonl").exists():
        path.write_text("".join(lines))
    return path


def _largest() -> tuple[Path, Path]:
    """The training and test questions. No three numbers come twice."""
    chance = random.Random(0)
    triples = [chance.sample(triple, 3) for triple in chance.sample(list(combinations(range(10, 100), 3)), 550)]
    asked = [("Give only the largest number: {}, {}, {}".format(*triple), str(max(triple))) for triple in triples]
    return _written("largest", asked[:250]), _written("largest-test", asked[250:])


def _unseen_by_demo() -> list[Path]:
    asked = [(one.question, one.answer) for one in islice(unseen_questions(random.Random(1)), 1000)]
    return [_written("stories", asked[0::2]), _written("sums", asked[1::2])]


def _in_gabctl(steps: int) -> float:
    """The seconds of a run's first steps, by its own clock."""
    changes = f"train.from={SMOLLM2_135M.folder()}", f"data.path={_largest()[0]}", "data.val_fraction=0"
    lines, request = [], Request("grpo", "auto", [*changes, f"train.steps={steps}", f"grpo.max_tokens={_TIMED_REPLY}"])
    with tempfile.TemporaryDirectory(dir=CACHE) as run, open_session(request, Sitting(Path(run))) as session:
        session.train(lines.append)
    return lines[-1]["seconds"]


def _in_trl(continuous: bool, steps: int) -> float:
    shape = GrpoSettings(max_tokens=_TIMED_REPLY)
    return trl_grpo.training_seconds(SMOLLM2_135M.folder(), _largest()[0], shape, steps, continuous=continuous)


def _rate(seconds_of: Callable[[int], float]) -> Measure:
    """Replies a second, after a run of one step to warm up."""
    seconds_of(1)
    replies = _TIMED_STEPS * GrpoSettings().questions_per_step * GrpoSettings().group_size
    return lambda: replies / seconds_of(_TIMED_STEPS)


def rows() -> list[Row]:
    name, absent = f"TRL {peers.best_precision()}", peers.not_installed("trl")
    rivals = [
        Contender(f"{name}, {way}", partial(_rate, partial(_in_trl, continuous)), peers.PYTORCH, absent)
        for way, continuous in (("padded sampling", False), ("continuous batching", True))
    ]
    figure = Figure(f"{SMOLLM2_135M.title}: GRPO with LoRA", "replies/s", 5)
    ours = Contender("gabctl", partial(_rate, _in_gabctl))
    return [Row("grpo", [figure], ours, rivals, _largest, rounds=1, in_turn=True)]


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

    model, (train, *tests), judging = options.model, _largest(), "--match=number"
    if demo := options.demo:
        model, train, tests, judging = FOLDER / "brief", demo / "chats.jsonl", _unseen_by_demo(), "--think"
        start = "--from", demo / "runs/base", "--data", demo / "data/chat", "--set=train.steps=65"
        gabctl("finetune", demo / "chat.toml", *start, "-o", model, "--restart-if-changed")

    def report(label: str, model: object) -> None:
        for test in tests:
            result = json.loads(gabctl("eval", "--answers", test, judging, "-m", model).stdout)
            misses = [miss["answer"] for miss in result["misses"]]
            print(f"{label}, {test.stem}: {result['exact_match']:.1%} right. Some misses: {misses}", flush=True)

    report("before", model)
    for seed in options.seeds:
        settings = *options.set, f"train.seed={seed}"
        shutil.rmtree(run := FOLDER / "-".join([train.stem, *settings]), ignore_errors=True)
        done = gabctl("grpo", "--from", model, "--data", train, "-o", run, *(f"--set={one}" for one in settings))
        report(f"{run.name} in {done.seconds:.0f} s", run)


if __name__ == "__main__":
    main(sys.argv[1:])
