"""One self-contained HTML page, in which texts are coloured by expert."""

import base64
import codecs
import hashlib
import json
from itertools import pairwise
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from gabctl.experts.usage import DEAD_BELOW, Usage
from gabctl.files import write_whole
from gabctl.tokenizer import Vocabulary

_SHOWN_TOKENS = 2048  # of each text. Each takes a kilobyte for a model of 24 blocks and 8 choices


def _passages(usage: Usage, vocabulary: Vocabulary) -> list[list[str]]:
    """The text of each token. A character that is split among several belongs to the last."""
    ids, starts = usage.observation.ids[:_SHOWN_TOKENS], usage.observation.starts
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    pieces = [decoder.decode(vocabulary.tokens[token]) for token in ids]
    return [pieces[start:end] for start, end in pairwise([*starts[starts < len(ids)], len(ids)])]


def _text(usage: Usage, first: Usage, vocabulary: Vocabulary) -> dict[str, Any]:
    observation = usage.observation
    return {
        "name": usage.name,
        "tokens": len(observation.ids),
        "passages": _passages(usage, vocabulary),
        "chosen": observation.chosen[:, :_SHOWN_TOKENS].tolist(),
        "percents": np.rint(100 * observation.shares[:, :_SHOWN_TOKENS]).astype(int).tolist(),
        "load": usage.load.round(5).tolist(),
        "dead": usage.dead,
        "overloaded": usage.overloaded,
        "favourites": usage.favourites,
        "difference": usage.difference(first).round(5).tolist(),
    }


def write_page(path: Path, model: str, usages: list[Usage], block: int, vocabulary: Vocabulary) -> None:
    """It opens at `block`. The user's text is only ever in the JSON, where no `<` can end the element."""
    texts = [_text(usage, usages[0], vocabulary) for usage in usages]
    limits = {"deadBelow": DEAD_BELOW, "overloadedAbove": usages[0].overloaded_above}
    data = json.dumps({"model": model, "block": block, **limits, "texts": texts}, separators=(",", ":"))
    html, style, script = (
        Path(__file__).with_name(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = Template(html).substitute(style=style, script=script, digest=digest, data=data.replace("<", r"\u003c"))
    with write_whole(path) as file:
        file.write(page.encode())
