"""What `inspect` shows of a vocabulary or a shard folder."""

import heapq
from itertools import groupby
from typing import Any

from gabctl.data.shards.folder import Document, Shards
from gabctl.tokenizer import Vocabulary

_SENTENCE = "The lighthouse keeper counted 365 ships before the winter storms arrived."
_SAMPLE_TOKENS = 160
_LISTED = 5


def _text(token: bytes) -> str:
    return token.decode(errors="backslashreplace")


def describe_vocabulary(vocabulary: Vocabulary) -> dict[str, Any]:
    tokens = vocabulary.tokens
    ids = vocabulary.encode(_SENTENCE) if not vocabulary.lacking(_SENTENCE.encode()) else None
    return {
        "type": vocabulary.kind,
        "size": vocabulary.size,
        "fingerprint": vocabulary.fingerprint,
        "markers": dict(sorted(vocabulary.markers.items(), key=lambda marker: marker[1])),
        "bytes_per_token": sum(map(len, tokens)) / len(tokens),
        "longest_tokens": [_text(token[:40]) for token in heapq.nlargest(_LISTED, tokens, key=len)],
        "sample": None if ids is None else "|".join(_text(tokens[number]) for number in ids),
    }


def _marked_sample(document: Document, vocabulary: Vocabulary) -> str:
    """The start of a row, with its scored tokens in «». A long unscored stretch is shortened, so that some show."""
    scored = [True] * len(document.ids) if document.scored is None else document.scored.tolist()
    parts: list[str] = []
    for is_scored, run in groupby(zip(document.ids.tolist(), scored, strict=True), lambda pair: pair[1]):
        ids = [number for number, _ in run]
        text = vocabulary.decode(ids[:_SAMPLE_TOKENS], continues=bool(parts)).decode(errors="replace")
        text += "…" * (len(ids) > _SAMPLE_TOKENS)
        parts.append(f"«{text}»" if is_scored else text)
    return "".join(parts[:4]) + "…" * (len(parts) > 4)


def describe_shards(shards: Shards) -> dict[str, Any]:
    manifest, train, val = shards.manifest, shards.train, shards.val
    sources = [source.path for source in manifest.sources + manifest.val_sources]
    return {
        "content": "conversations" if shards.chat else "documents",
        **manifest.counts(),
        "bytes_per_token": (train.text_bytes + val.text_bytes) / max(train.tokens + val.tokens, 1),
        "files": len(manifest.train + manifest.val),
        "vocabulary_size": shards.vocabulary.size,
        "vocabulary": shards.vocabulary.fingerprint,
        "sources": ", ".join(sources[:_LISTED]) + (f" and {len(sources) - _LISTED:,} more" * (len(sources) > _LISTED)),
        "sample": _marked_sample(train[0], shards.vocabulary) if len(train) else None,
    }
