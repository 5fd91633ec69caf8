"""Teach SmolLM2 a preference with `gabctl dpo`; print how often it shows in new replies, and the loss on TEXT.

The pairs are made from the model's own replies. `brief` prefers the first sentence alone to the first three, and
`lower` prefers the first two in lower case to the same as they were written.
"""

import argparse
import json
import re
import shutil
import sys
from itertools import product
from pathlib import Path
from statistics import mean

from benchmarks.finetuning import MODEL
from benchmarks.harness import CACHE, GABCTL, run_command

FOLDER = CACHE / "preferences"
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
