"""How fast `gabctl finetune` trains open models, beside PEFT and PyTorch on the same examples."""

import csv
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.harness import CACHE, GABCTL, Contender, Figure, Measure, Row, run_command
from benchmarks.open_models import GRANITE, TRAINED, OpenModel
from benchmarks.tasks import read_pairs
lazy from benchmarks import peft_lora
lazy from gabctl.runs.folder import Run

_EXAMPLES, _PASSES = 16, 3


def _pairs() -> list[list[str]]:
    return read_pairs("addresses", "train")[:_EXAMPLES]


def _in_gabctl(model: OpenModel, recipe: str) -> Measure:
    """Examples a second by the run's own metrics. The first step, which loads kernels, is the warm-up."""

    def measure() -> float:
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            data, run = Path(folder, "train.csv"), Path(folder, "run")
            with data.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([("question", "answer"), *_pairs()])
            changes = "--set", f"train.epochs={_PASSES}", "--set", "data.val_fraction=0"
            paths = "--from", model.repository, "--data", data, "-o", run
            run_command(*GABCTL, "finetune", recipe, *paths, *changes, "--device", "cpu")
            clock = [line["seconds"] for line in Run(run).metrics if line["step"]]
        return _EXAMPLES * _PASSES / len(clock) * (len(clock) - 1) / (clock[-1] - clock[0])

    return measure


def _in_pytorch(model: OpenModel, lora: bool, compiled: bool) -> Measure:
    return peft_lora.training(model, _pairs(), lora, compiled)


def _write_files(model: OpenModel) -> None:
    model.folder()
    _pairs()


def _row(model: OpenModel, lora: bool) -> Row:
    recipe, job, peer, ratio = ("lora", "with LoRA", "PEFT", 4) if lora else ("finetune", "every weight", "PyTorch", 2)
    ways = ["eager"] if model == GRANITE else ["eager", "compiled"]  # its experts' group sizes change with every batch
    rivals = [
        Contender(
            f"{peer} {peers.best_precision()} {way}",
            partial(_in_pytorch, model, lora, way == "compiled"),
            peers.PYTORCH,
        )
        for way in ways
    ]
    figure = Figure(f"{model.title}: fine-tune {job}", "examples/s", ratio)
    ours, setup = Contender("gabctl", partial(_in_gabctl, model, recipe)), partial(_write_files, model)
    return Row(f"{recipe}-{model.name}", [figure], ours, rivals, setup, rounds=3, in_turn=model == GRANITE)


def rows() -> list[Row]:
    """All of Granite's weights, with their gradients and AdamW's state, would take 21 GB."""
    return [_row(model, lora) for lora in (True, False) for model in TRAINED if lora or model != GRANITE]
