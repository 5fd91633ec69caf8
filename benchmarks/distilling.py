"""Train a small student on the start of TEXT, alone and with a teacher that has read all of it; print its losses."""

import argparse
import json
import sys
from itertools import product
from pathlib import Path

from benchmarks.harness import CACHE, GABCTL, run_command

FOLDER = CACHE / "distilling"
_SHAPES = {"teacher": (128, 4, 700), "student": (64, 2, 200)}  # hidden size, blocks and steps
_TEST, _STUDENTS = 0.05, 0.15  # shares of the text: its end, which no model trains on, and its start


def _loss(role: str, name: str, device: str, *flags: object) -> float:
    dim, layers, steps = _SHAPES[role]
    shape = f"dim={dim}", f"layers={layers}", f"hidden={4 * dim}", "experts=0", "context=128"
    changes = *(f"--set=model.{key}" for key in shape), f"--set=train.steps={steps}", "--set=optimizer.lr=3e-3"
    paths = "--data", FOLDER / role, "-o", FOLDER / "runs" / name, "--restart-if-changed"
    run_command(*GABCTL, "pretrain", "mini", *paths, *changes, *flags, "--device", device)
    scored = run_command(*GABCTL, "eval", FOLDER / "test.txt", "-m", FOLDER / "runs" / name, "--json")
    return json.loads(scored.stdout)["loss"]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.distilling", description=__doc__)
    parser.add_argument("text", metavar="TEXT", type=Path, help="about a megabyte")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--shares", nargs="+", default=["alone", "default"], help="values of train.teacher_share")
    options = parser.parse_args(arguments)

    FOLDER.mkdir(parents=True, exist_ok=True)
    text, vocabulary = options.text.read_text("utf-8"), FOLDER / "vocab.json"
    cut = int(len(text) * (1 - _TEST))
    for name, part in ("teacher", text[:cut]), ("student", text[: int(len(text) * _STUDENTS)]), ("test", text[cut:]):
        (FOLDER / f"{name}.txt").write_text(part, "utf-8")
    run_command(*GABCTL, "train-bpe", FOLDER / "teacher.txt", "--vocab-size", 1024, "-o", vocabulary, "--force")
    for role in _SHAPES:
        run_command(*GABCTL, "shard", FOLDER / f"{role}.txt", "-v", vocabulary, "-o", FOLDER / role, "--force")
    print(f"teacher: {_loss('teacher', 'teacher', options.device):.4f}", flush=True)
    for seed, share in product(options.seeds, options.shares):
        flags = [f"--set=train.seed={seed}", *[f"--teacher={FOLDER / 'runs' / 'teacher'}"] * (share != "alone")]
        flags += [f"--set=train.teacher_share={share}"] * (share not in ("alone", "default"))
        print(
            f"student, seed {seed}, {share}: {_loss('student', f'{share}-{seed}', options.device, *flags):.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
