"""Two small tasks from public records, each as `train.csv` and `test.csv`.

`sections`: a Debian package's one-line description, and the section that its maintainers filed it under.
`addresses`: a company's entry in the IEEE's public list of MAC address blocks, run together, and its fields as JSON.
"""

import csv
import json
import random
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.corpora import package_texts
from benchmarks.harness import CACHE

TRAIN = TEST = 500
_SECTIONS = "admin", "games", "graphics", "mail", "math", "net", "sound", "text"
_ENTRY = re.compile(r"\(base 16\)\t+(.+)\n\t+(.+)\n\t+(.+?)  (.*?)  (.+)\n\t+([A-Z]{2})\n")


def _sections() -> list[tuple[str, str]]:
    listing = subprocess.run(["apt-cache", "dumpavail"], capture_output=True, text=True, check=True).stdout
    sources = {}  # one package from each source, since siblings share most of their description
    for paragraph in listing.strip().split("\n\n"):
        fields = dict(re.findall(r"^([\w-]+): (.*)", paragraph, re.MULTILINE))
        if fields.get("Section") in _SECTIONS:
            sources.setdefault(fields.get("Source", fields["Package"]).split()[0], fields)
    described = defaultdict(list)
    for description, section in sorted({f["Description"]: f["Section"] for f in sources.values()}.items()):
        described[section].append((description, section))
    each = (TRAIN + TEST) // len(_SECTIONS)
    return [pair for section in _SECTIONS for pair in random.Random(0).sample(described[section], each)]


def _addresses() -> list[tuple[str, str]]:
    companies = {}
    for entry in _ENTRY.findall(next(package_texts("ieee-data", "usr/share/ieee-data/oui.txt")).replace("\r", "")):
        company, _, city, _, postcode, country = parts = [" ".join(part.split()) for part in entry]
        line = " ".join(filter(None, parts))
        if company and city and postcode and line.isascii() and len(line) < 100:
            fields = {"company": company, "city": city, "postcode": postcode, "country": country}
            companies.setdefault(company.lower().split()[0], (line, json.dumps(fields)))
    return random.Random(0).sample(sorted(companies.values()), TRAIN + TEST)


TASKS = {"sections": _sections, "addresses": _addresses}


def task_folder(name: str) -> Path:
    """It is written on first use."""
    folder = CACHE / "tasks" / name
    if not (folder / "test.csv").exists():
        pairs = TASKS[name]()
        random.Random(0).shuffle(pairs)
        folder.mkdir(parents=True, exist_ok=True)
        for split, rows in ("train", pairs[:TRAIN]), ("test", pairs[TRAIN:]):
            with (folder / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([("question", "answer"), *rows])
    return folder


def read_pairs(name: str, split: str) -> list[list[str]]:
    with (task_folder(name) / f"{split}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))[1:]


if __name__ == "__main__":
    for task in sys.argv[1:] or TASKS:
        print(task_folder(task))
