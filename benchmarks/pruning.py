"""Prune Granite by importance and at random; print its loss on texts, or its accuracy after a fine-tune."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import corpora
from benchmarks.harness import GABCTL, run_command
from benchmarks.tasks import TASKS, task_folder
from gabctl import formats, ops, threads
from gabctl.data import Reading
from gabctl.experts.observing import observe
from gabctl.experts.passages import sample_passages
from gabctl.experts.prune import highest, hold_out, importance, keep
from gabctl.formats.reader import own_vocabulary
from gabctl.infer.scoring import score_documents, token_sizes

_TOKENS = 7680  # 12 passages to rank on and 3 to score


def _random_scores(stored: formats.StoredModel) -> np.ndarray:
    return np.random.default_rng(0).random((stored.config.layers, stored.config.experts))


def _on_text(file: formats.ModelFile, name: str) -> None:
    path = Path(name) if Path(name).is_file() else corpora.prose() if name == "prose" else corpora.text_file(name)
    ranking, held_out = hold_out(sample_passages([str(path)], Reading(), file, _TOKENS).passages)
    stored, sizes = file.stored(), token_sizes(own_vocabulary(file), markers=False)
    whole = score_documents(formats.runnable(stored), held_out, sizes).loss
    print(f"{name}, whole: {whole.value:.3f} on {whole.counts.sum():,.0f} tokens", flush=True)
    for how, scores in {"ranked": importance(observe(stored, ranking)), "random": _random_scores(stored)}.items():
        for count in file.config.experts * 3 // 4, file.config.experts // 2:
            loss = score_documents(formats.runnable(keep(stored, highest(scores, count))), held_out, sizes).loss
            print(f"{name}, {count} {how}:", "{:+.3f} ± {:.3f}".format(*loss.minus(whole)), flush=True)


def _on_task(file: formats.ModelFile, name: str, where: list[object]) -> None:
    data, half, stored = task_folder(name), file.config.experts // 2, file.stored()
    with tempfile.TemporaryDirectory() as temporary:
        ranked, random, run = (Path(temporary, own) for own in ("ranked.safetensors", "random.safetensors", "run"))
        pruning = "prune", file.files[0], ranked, "--experts", half, "--data", data / "train.csv", "--chat"
        run_command(*GABCTL, "experts", *pruning, *where)
        formats.write_safetensors(random, keep(stored, highest(_random_scores(stored), half)))
        for how, start in {"whole": file.files[0], f"{half} ranked": ranked, f"{half} random": random}.items():
            training = "--from", start, "--data", data / "train.csv", "-o", run, "--restart"
            run_command(*GABCTL, "finetune", *training, "--set=train.epochs=2", "--set=lora.rank=16", *where)
            asking = "--answers", data / "test.csv", "-m", run, "--json"
            print(
                f"{name}, {how}: {json.loads(run_command(*GABCTL, 'eval', *asking, *where).stdout)['exact_match']:.1%}"
            )


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pruning", description=__doc__)
    parser.add_argument("names", nargs="*", default=["prose", "code", "sections"], help="of texts, files or tasks")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args(arguments)
    threads.use(options.threads)
    ops.use_device(options.device)
    file = formats.open_model_file(formats.find_model(options.model))
    for name in options.names:
        if name in TASKS:
            _on_task(file, name, ["--device", options.device, "--threads", options.threads])
        else:
            _on_text(file, name)


if __name__ == "__main__":
    main(sys.argv[1:])
