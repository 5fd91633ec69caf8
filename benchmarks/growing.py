"""Train a dense model, grow it, and train both on new text; print their held-out losses and how far the experts part.

Runs are kept under the cache's `growing` folder, so the command can be stopped and run again.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.corpora import SEPARATOR, text_file
from benchmarks.harness import CACHE, GABCTL, run_command
from gabctl import formats, ops

_BYTES_PER_TOKEN = 4  # more than these vocabularies reach, so no text is seen twice


def _with_random_routers(grown: Path, path: Path) -> None:
    """Rows as a new model has them, still one for each pair."""
    stored, random = formats.read_model(grown), np.random.default_rng(0)
    shape, bound = (stored.config.experts // 2, stored.config.dim), stored.config.dim**-0.5
    names = [name for name in stored.weights if ".router." in name]
    routers = {name: np.repeat(random.uniform(-bound, bound, shape).astype("f"), 2, axis=0) for name in names}
    formats.write_safetensors(path, replace(stored, weights=stored.weights | routers))


def _parting(start: Path, run: Path) -> float:
    """The distance between two copies of a half, over the size of that half. It starts at 0."""
    before, after = (formats.read_model(model).weights for model in (start, run))
    names = [name for name in before if ".experts." in name and name.endswith("weight")]
    apart = sum(np.square(ops.to_float32(after[name][0]) - ops.to_float32(after[name][2])).sum() for name in names)
    return float(np.sqrt(apart / sum(np.square(ops.to_float32(before[name][0])).sum() for name in names)))


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.growing", description=__doc__)
    parser.add_argument("--text", default="english", help="a language of benchmarks/corpora.py")
    parser.add_argument("--dim", type=int, default=96)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--experts", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=2_000_000, help="for the parent, and again for each child")
    parser.add_argument("--models", nargs="+", default=["dense", "grown", "random-routers"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for the children")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args(arguments)
    folder = CACHE / "growing" / f"{options.text}-{options.dim}-{options.layers}-{options.experts}-{options.tokens}"
    folder.mkdir(parents=True, exist_ok=True)
    where = "--device", options.device, "--threads", options.threads

    def gabctl(*words: object) -> Any:
        return json.loads(run_command(*GABCTL, *words, "--json").stdout.splitlines()[-1])

    first, second, vocabulary = folder / "first", folder / "second", folder / "vocab.json"
    if not second.exists():
        documents = text_file(options.text).read_text().split(SEPARATOR)
        np.random.default_rng(0).shuffle(documents)
        count = int(options.tokens * _BYTES_PER_TOKEN / np.mean(list(map(len, documents))))
        for shards, own in (first, documents[0::2]), (second, documents[1::2]):
            (text := shards.with_suffix(".txt")).write_text(SEPARATOR.join(own[:count]))
            if not vocabulary.exists():
                gabctl("train-bpe", text, "-o", vocabulary, "--vocab-size", 1024)
            gabctl("shard", text, "-v", vocabulary, "-o", shards, "--val-fraction", 0.03)

    shape = {"dim": options.dim, "layers": options.layers, "heads": options.dim // 32, "hidden": 4 * options.dim}
    changes = [f"--set=model.{key}={value}" for key, value in (shape | {"experts": 0, "context": 128}).items()]
    length = f"--set=train.tokens={options.tokens}"
    starts = {name: folder / f"{name}.safetensors" for name in ("grown", "random-routers")} | {
        "dense": folder / "parent"
    }
    gabctl("pretrain", "mini", "--data", first, "-o", starts["dense"], *changes, length, *where)
    if not starts["random-routers"].exists():
        gabctl("experts", "grow", starts["dense"], starts["grown"], "--experts", options.experts, "--force", *where)
        _with_random_routers(starts["grown"], starts["random-routers"])

    print(
        "| Model | Held-out loss | From the first | Copies apart | Busiest expert at the start |\n" + "| --- " * 5 + "|"
    )
    runs = []
    for name in options.models:
        runs.append(run := folder / "-".join(["run", name, *options.set]))
        changes = [f"--set={change}" for change in options.set]
        gabctl("pretrain", "--from", starts[name], "--data", second, "-o", run, length, *changes, *where)
        score, cells = gabctl("eval", second, *(f"--model={own}" for own in dict.fromkeys([runs[0], run])), *where), []
        if name != "dense":
            load = np.array(gabctl("experts", "show", starts[name], second, *where)["load"])
            cells = [f"{_parting(starts[name], run):.0%}", f"{load.max() * options.experts:.1f}× even"]
        difference = [score.get(f"loss_difference{suffix}", 0) for suffix in ("", "_standard_error")]
        print(
            f"| {name} | {score['loss']:.3f} | {difference[0]:+.3f} ± {difference[1]:.3f} |",
            " | ".join(cells),
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
