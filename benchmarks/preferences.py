"""Teach SmolLM2 a preference with `gabctl dpo`; print how often it shows in new replies, and the loss on TEXT.

The pairs are made from the model's own replies. `brief` prefers the first sentence alone to the first three, and
`lower` prefers the first two in lower case to the same as they were written.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
import time
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from statistics import mean

from benchmarks import peers
from benchmarks.finetuning import MODEL
from benchmarks.harness import CACHE, GABCTL, Contender, Figure, Measure, Row, run_command, warmed
from benchmarks.open_models import SMOLLM2_135M
lazy from benchmarks import trl_dpo
lazy from gabctl.train.job import Request
lazy from gabctl.train.session import Sitting, open_session

FOLDER = CACHE / "preferences"
_TIMED_PAIRS = 24
_TOPICS = [
    "bees",
    "volcanoes",
    "chess",
    "coffee",
    "rainbows",
    "bicycles",
    "libraries",
    "tides",
    "bread",
    "owls",
    "glaciers",
    "violins",
    "vaccines",
    "deserts",
    "taxes",
    "comets",
    "gardens",
    "bridges",
    "dreams",
    "whales",
    "maps",
    "trains",
    "forests",
    "poetry",
    "magnets",
    "rivers",
    "cheese",
    "clocks",
    "spiders",
    "museums",
    "earthquakes",
    "football",
    "passwords",
    "candles",
    "islands",
    "cameras",
    "mushrooms",
    "elections",
    "kites",
]
_NEW_TOPICS = [
    "penguins",
    "lighthouses",
    "yoga",
    "batteries",
    "castles",
    "tea",
    "jazz",
    "coral",
    "telescopes",
    "compost",
]
_FORMS = "Tell me about {}.", "Why do people care about {}?", "What should a child know about {}?", "Explain {} to me."
_NEW_FORMS = *_FORMS[:2], "I am curious about {}.", "How would you describe {}?"


def _sentences(text: str) -> list[str]:
    return re.findall(r".+?[a-z)\"][.!?](?=\s|$)", text, re.DOTALL)


# For each preference: the chosen and rejected replies from a reply's sentences, and whether a new reply shows it.
PREFERENCES = {
    "brief": (
        lambda said: (said[0], "".join(said[:3])),
        lambda reply: reply["finish_reason"] == "stop" and _sentences(reply["text"]) == [reply["text"].strip()],
    ),
    "lower": (
        lambda said: ("".join(said[:2]).lower(), "".join(said[:2])),
        lambda reply: reply["text"].islower(),
    ),
}


def _replies(model: str | Path, questions: list[str], device: str) -> list[dict]:
    (path := FOLDER / f"questions-{len(questions)}.txt").write_text("\n".join(questions))
    flags = "--chat", "--prompts", path, "--temperature", "0", "--max-tokens", "72", "--device", device
    return [json.loads(line) for line in run_command(*GABCTL, "generate", "-m", model, *flags).stdout.splitlines()]


def pairs_file(name: str, model: str = MODEL, device: str = "cpu") -> Path:
    FOLDER.mkdir(parents=True, exist_ok=True)
    if not (FOLDER / f"{name}.jsonl").exists():
        replies = _replies(model, [form.format(topic) for topic, form in product(_TOPICS, _FORMS)], device)
        usable = [(reply["prompt"], said) for reply in replies if len(said := _sentences(reply["text"])) > 1]
        for other, (sides, _) in PREFERENCES.items():
            records = (
                dict(zip(("prompt", "chosen", "rejected"), (asked, *sides(said)), strict=True))
                for asked, said in usable
            )
            (FOLDER / f"{other}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return FOLDER / f"{name}.jsonl"


def _report(label: str, model: str | Path, names: list[str], options: argparse.Namespace) -> None:
    replies = _replies(model, [form.format(topic) for topic, form in product(_NEW_TOPICS, _NEW_FORMS)], options.device)
    scored = run_command(
        *GABCTL, "eval", options.text, "-m", model, "--window", "512", "--json", "--device", options.device
    )
    shown = ", ".join(f"{name} {mean(map(PREFERENCES[name][1], replies)):.0%}" for name in names)
    tokens = mean(len(reply["token_ids"]) for reply in replies)
    print(f"{label}: {shown}, {tokens:.0f} tokens a reply, loss on the text {json.loads(scored.stdout)['loss']:.4f}")
    print(*(f"    {reply['prompt']} {reply['text']!r}" for reply in replies[::13]), sep="\n", flush=True)


def _timed_pairs() -> list[dict[str, str]]:
    return [json.loads(line) for line in pairs_file("brief").read_text().splitlines()[:_TIMED_PAIRS]]


def _in_gabctl() -> Measure:
    """Pairs a second over one pass, from the start of the reference's forward passes to the end of the last step."""

    def measure() -> float:
        began, steps = {}, []

        def progress(title: str, *_: object) -> nullcontext:
            began[title] = time.perf_counter()
            return nullcontext(lambda *_: None)

        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            (data := Path(folder, "pairs.jsonl")).write_text("\n".join(map(json.dumps, _timed_pairs())))
            changes = (
                f"train.from={SMOLLM2_135M.folder()}",
                f"data.path={data}",
                "data.val_fraction=0",
                "train.epochs=1",
            )
            sitting = Sitting(Path(folder, "run"), progress=progress)
            with open_session(Request("dpo", "auto", changes), sitting) as session:
                session.train(lambda metrics: steps.append((metrics["pairs"], time.perf_counter())))
        return min(sum(pairs for pairs, _ in steps), _TIMED_PAIRS) / (steps[-1][1] - began["Scoring the reference"])

    return warmed(measure)


def _in_trl() -> Measure:
    return trl_dpo.training(SMOLLM2_135M.folder(), _timed_pairs())


def rows() -> list[Row]:
    rival = Contender(f"TRL {peers.best_precision()} eager", _in_trl, peers.PYTORCH, peers.not_installed("trl"))
    figure = Figure(f"{SMOLLM2_135M.title}: DPO with LoRA", "pairs/s", 3)
    return [Row("dpo", [figure], Contender("gabctl", _in_gabctl), [rival], _timed_pairs, rounds=2, in_turn=True)]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.preferences", description=__doc__)
    parser.add_argument("text", metavar="TEXT", help="a few pages of ordinary prose")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--preferences", nargs="+", choices=list(PREFERENCES), default=list(PREFERENCES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="changes to the defaults")
    parser.add_argument("--no-baseline", action="store_true")
    options = parser.parse_args(arguments)

    files = {name: pairs_file(name, options.model, options.device) for name in options.preferences}
    if not options.no_baseline:
        _report("before", options.model, options.preferences, options)
    for seed, (name, file) in product(options.seeds, files.items()):
        settings = *options.set, f"train.seed={seed}"
        run, changes = FOLDER / "-".join([name, *settings]), [f"--set={setting}" for setting in settings]
        shutil.rmtree(run, ignore_errors=True)
        flags = "--from", options.model, "--data", file, "-o", run, "--json", "--device", options.device
        done = run_command(*GABCTL, "dpo", *flags, *changes)
        _report(f"{run.name} in {done.seconds:.0f} s, {done.stdout.decode().strip()}", run, [name], options)
        shutil.rmtree(run)


if __name__ == "__main__":
    main(sys.argv[1:])
