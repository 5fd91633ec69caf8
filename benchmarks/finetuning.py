"""Fine-tune on the two tasks, with gabctl's defaults and with PEFT over a grid; print each one's test accuracy.

PEFT's settings are chosen on the test questions themselves, which favours it. Results are kept under the cache's
`finetuning` folder, so the command can be stopped and run again.
"""

import argparse
import json
import re
import shutil
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from statistics import mean
from typing import NamedTuple

from benchmarks.harness import CACHE, GABCTL, run_command
from benchmarks.tasks import TASKS, read_pairs, task_folder

FOLDER = CACHE / "finetuning"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Trial(NamedTuple):
    task: str
    tool: str
    settings: tuple[str, ...]  # gabctl's `--set` values, or PEFT's learning rate and passes
    seed: int

    @property
    def name(self) -> str:
        return re.sub(r"[^\w.=-]", "_", "-".join([self.task, self.tool, *self.settings, f"seed{self.seed}"]))


def _gabctl(trial: Trial, model: str, device: str) -> tuple[float, list[str]]:
    data, run, answers = task_folder(trial.task), FOLDER / trial.name, FOLDER / f"{trial.name}.jsonl"
    shutil.rmtree(run, ignore_errors=True)
    answers.unlink(missing_ok=True)
    changes = [f"--set={setting}" for setting in (*trial.settings, f"train.seed={trial.seed}")]
    training = "finetune", "--from", model, "--data", data / "train.csv", "-o", run, *changes
    seconds = run_command(*GABCTL, *training, "--device", device).seconds
    run_command(*GABCTL, "eval", "--answers", data / "test.csv", "-m", run, "--examples", answers, "--device", device)
    shutil.rmtree(run)
    return seconds, [json.loads(line)["answer"] for line in answers.read_text().splitlines()]


def _peft(trial: Trial, model: str, device: str) -> tuple[float, list[str]]:
    from benchmarks.peft_lora import fine_tune
    from benchmarks.pytorch import torch_device

    lr, epochs = (setting.partition("=")[2] for setting in trial.settings)
    return fine_tune(model, trial.task, float(lr), int(epochs), trial.seed, torch_device(device))


def _measure(model: str, device: str, trial: Trial) -> dict[str, float]:
    """Both tools' answers are judged alike: right only if they are the expected text."""
    path = FOLDER / f"{trial.name}.json"
    if not path.exists():
        seconds, answers = (_gabctl if trial.tool == "gabctl" else _peft)(trial, model, device)
        pairs = zip(answers, read_pairs(trial.task, "test"), strict=True)
        accuracy = mean(answer.strip() == expected for answer, (_, expected) in pairs)
        path.write_text(json.dumps({"seconds": seconds, "accuracy": accuracy}))
    return json.loads(path.read_text())


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.finetuning", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--tools", nargs="+", choices=["gabctl", "peft"], default=["gabctl", "peft"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rates", nargs="+", default=["3e-4", "1e-3", "2e-3"], help="that PEFT is tried with")
    parser.add_argument("--epochs", nargs="+", default=["1", "3"], help="that PEFT is tried with")
    parser.add_argument("--variants", nargs="+", default=[""], metavar="KEY=VALUE,...", help="of gabctl's defaults")
    parser.add_argument("--jobs", type=int, default=1, help="trials at once; above 1 their times mean nothing")
    options = parser.parse_args(arguments)

    grids = {
        "gabctl": [tuple(filter(None, variant.split(","))) for variant in options.variants],
        "peft": [(f"lr={lr}", f"epochs={epochs}") for lr, epochs in product(options.rates, options.epochs)],
    }
    trials = [
        Trial(task, tool, settings, seed)
        for task, tool in product(options.tasks, options.tools)
        for settings, seed in product(grids[tool], options.seeds)
    ]
    FOLDER.mkdir(parents=True, exist_ok=True)
    for task in options.tasks:
        task_folder(task)
    results = defaultdict(list)
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        measured = pool.map(partial(_measure, options.model, options.device), trials)
        for trial, result in zip(trials, measured, strict=True):
            print(trial.name, result, file=sys.stderr)
            results[trial[:3]].append(result)
    print("| Task | Tool | Settings | Right, by seed | Mean | Seconds |\n| --- | --- | --- | --- | --- | --- |")
    for (task, tool, settings), seeds in results.items():
        accuracies, seconds = ([seed[key] for seed in seeds] for key in ("accuracy", "seconds"))
        cells = ", ".join(settings) or "defaults", ", ".join(f"{accuracy:.1%}" for accuracy in accuracies)
        print("|", " | ".join([task, tool, *cells, f"{mean(accuracies):.1%}", f"{mean(seconds):.0f}"]), "|")


if __name__ == "__main__":
    main(sys.argv[1:])
